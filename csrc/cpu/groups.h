// What group norm adds on the CPU. The loops sum each channel by itself, as for any other norm, and
// this adds up the channels of each group.
//
// The dispatcher makes a tile of whole groups where it can. Otherwise the call runs in two parallel
// regions, as the spatial reduction does, and the sums of other tiles come from the workspace.
#pragma once

#include "cpu/spatial_reduction.h"

namespace bn::cpu::BN_ISA {

// Gives each channel of the tile its group's sums. Every task that has a part of a group adds in
// the same order, so all get the same bits. `sums` is how many each channel has in the workspace.
template <class T, bool Backward>
void sum_groups(const Job& job, const Task& task, Tile<Real<T>>& tile, int sums) {
  using S = Sums<double, Backward>;
  const auto sums_of = [&](int64_t g) BN_LAMBDA {
    S own{};
    if (0 <= g && g < task.channels) {
      BN_EACH(i, S::kCount) own.of[i] = tile.totals[i].of[g];
      return own;
    }
    for (int64_t split = 0; split < task.splits; ++split) {
      BN_EACH(i, S::kCount) own.of[i] += partial_sums_of(job, task, split, i, sums)[g];
    }
    return own;
  };
  const PerChannel weight = job.weight;
  for_each_group(job, task, [&](int64_t first, int64_t end) BN_LAMBDA {
    // A thread takes adjacent tiles, so it adds up a group that spans many of them only once.
    const bool is_cut = first < 0 || end > task.channels;
    const double* const which = is_cut ? partial_sums_of(job, task, 0, 0, sums) + first : nullptr;
    S total{};
    if (is_cut && tile.cut_group == which) {
      BN_EACH(i, S::kCount) total.of[i] = tile.of_cut_group[i];
    } else {
      for (int64_t g = first; g < end; ++g) {
        const double own_weight = Backward ? double(bn::read<T>(weight, task.c + g, 1)) : 1;
        total += part_of_group(sums_of(g), own_weight);
      }
    }
    if (is_cut) {
      tile.cut_group = which;
      BN_EACH(i, S::kCount) tile.of_cut_group[i] = total.of[i];
    }
    for (int64_t g = greater<int64_t>(first, 0); g < lesser(end, task.channels); ++g) {
      BN_EACH(i, S::kCount) tile.group_totals[i].of[g] = total.of[i];
    }
  });
}

}  // namespace bn::cpu::BN_ISA
