// What the spatial_reduction variant adds to channel_parallel on the CPU. Each of a tile's tasks
// has summed only its own split of the rows. It publishes those partial sums in the workspace,
// which is laid out as [split, sum, channel]. In the next parallel region, every task gathers them
// all.
#pragma once

#include "cpu/tile.h"

namespace bn::cpu::BN_ISA {

BN_INLINE double* partial_sums_of(const Job& job, const Task& task, int64_t split, int sum,
                                  int sums) {
  return static_cast<double*>(job.workspace) + (split * sums + sum) * job.channels + task.c;
}

inline void publish_partial_sums(const Job& job, const Task& task, Row<double>* totals, int sums) {
  for (int i = 0; i < sums; ++i) {
    __builtin_memcpy(partial_sums_of(job, task, task.split, i, sums), totals[i].of,
                     task.channels * sizeof(double));
  }
}

// All tasks add in the same order, so they get the same bits.
inline void gather_partial_sums(const Job& job, const Task& task, Row<double>* totals, int sums) {
  for (int i = 0; i < sums; ++i) {
    for (int64_t g = 0; g < task.channels; g += kPacked) {
      const Packed at{g, int(lesser<int64_t>(kPacked, task.channels - g))};
      Pack<double> sum = load_at(partial_sums_of(job, task, 0, i, sums), at);
      for (int64_t split = 1; split < task.splits; ++split) {
        sum = sum + load_at(partial_sums_of(job, task, split, i, sums), at);
      }
      store_at(totals[i].of, {g, kPacked}, sum);
    }
  }
}

}  // namespace bn::cpu::BN_ISA
