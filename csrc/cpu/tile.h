// What a task keeps for each channel of its tile, as one array for each quantity.
#pragma once

#include <initializer_list>

#include "cpu/pack.h"
#include "cpu/spans.h"

namespace bn::cpu::BN_ISA {

// The padding takes a last partial vector, and keeps arrays from sharing cache sets.
template <class E>
struct alignas(64) Row {
  E of[kMostColumns + 80];
};

// The rows that the columns pattern takes at once, and the vectors in a turn of a smooth loop.
constexpr int kTogether = 4;

// The last group that reached beyond its tile, and its sums. It is known by its place in the
// workspace, and forgotten when a thread starts on a phase.
struct LastCutGroup {
  const double* cut_group;
  double of_cut_group[3];
};

template <class R>
struct Tile : LastCutGroup {
  Row<R> centres;
  Row<double> totals[4];  // as in Sums, and then one of smooth.h's
  ScaleShift<Row<R>> scalings;
  PreActivation<Row<R>> pre_activations;
  Row<R> spare[7];                     // for the access pattern
  Row<uint8_t> mask_bytes[kTogether];  // for the columns pattern: a byte for each column
  Row<double> group_totals[3];         // in group norm: for each channel, the sums of its group
};
constexpr int64_t kMaskRowBytes = sizeof(Row<uint8_t>);
static_assert(sizeof(Tile<double>) <= kScratchBytes);

// The work of one task: one of the `splits` parts of the rows of channels [c, c + channels).
struct Task {
  int64_t c, channels, split, splits;

  BN_INLINE int64_t begin(int64_t rows) const { return rows * split / splits; }
  BN_INLINE int64_t end(int64_t rows) const { return rows * (split + 1) / splits; }
};

// Visits the channels [first, end) of each group that the tile has a part of. They are counted from
// the tile's start, so they may lie before it or after it.
template <class Visit>
BN_INLINE void for_each_group(const Job& job, const Task& task, Visit visit) {
  const int64_t size = job.group_channels;
  if (size == 1) {  // a loop of its own, in which the compiler knows that
    for (int64_t g = 0; g < task.channels; ++g) visit(g, g + 1);
    return;
  }
  for (int64_t first = -(task.c % size); first < task.channels; first += size)
    visit(first, first + size);
}

// Finds what each channel's sums are taken about.
template <class T, bool Backward>
void find_centres(const Job& job, const Task& task, Real<T>* centres) {
  using R = Real<T>;
  if constexpr (Backward) {
    const R* mean = static_cast<const R*>(job.mean) + task.c;
    const R* invstd = static_cast<const R*>(job.invstd) + task.c;
    for_each_vector<R>(task.channels, [&](auto span) BN_LAMBDA {
      store(centres + span.at, rounded_mean<R>(span.read(mean), span.read(invstd)));
    });
  } else if (!job.sums) {  // only eval's is used
    for (int64_t g = 0; g < task.channels; g += kPacked) {
      const Packed at{task.c + g, int(lesser<int64_t>(kPacked, task.channels - g))};
      store_at(centres, {g, kPacked}, read<T>(job.running_mean, at));
    }
  } else if (job.count.values == 0) {  // it is all padding
    __builtin_memset(centres, 0, task.channels * sizeof(R));
  } else if (const T* x = static_cast<const T*>(job.x) + task.c * job.inner;
             job.inner == 1 && job.group_channels == 1) {
    for_each_vector<R>(task.channels, [&](auto span) BN_LAMBDA {
      Vector<R> samples[kSamples];
      BN_UNROLL
      for (int i = 0; i < kSamples; ++i) samples[i] = span.read(x + job.samples[i]);
      store(centres + span.at, median(samples));
    });
  } else {
    for_each_group(job, task, [&](int64_t first, int64_t end) BN_LAMBDA {
      R samples[kSamples];
      BN_UNROLL
      for (int i = 0; i < kSamples; ++i) samples[i] = R(x[first * job.inner + job.samples[i]]);
      const R pivot = median(samples);
      for (int64_t g = greater<int64_t>(first, 0); g < lesser(end, task.channels); ++g)
        centres[g] = pivot;
    });
  }
}

// Allows for an input bias in the centres that `find_centres` has found.
template <class T, bool Backward>
void move_centres(const Job& job, const Task& task, Real<T>* centres) {
  using R = Real<T>;
  const auto bias = [&](int64_t g) BN_LAMBDA { return bn::read<T>(job.input_bias, task.c + g); };
  for_each_group(job, task, [&](int64_t first, int64_t end) BN_LAMBDA {
    for (int64_t g = greater<int64_t>(first, 0); g < lesser(end, task.channels); ++g) {
      if constexpr (Backward) {
        const R* mean = static_cast<const R*>(job.mean) + task.c;
        const R invstd = static_cast<const R*>(job.invstd)[task.c + g];
        if (end - first > 1) centres[g] = centre_in_group(mean[g], mean[first], invstd);
      } else {
        centres[g] += (job.mode == Mode::kFixed ? 0 : bias(first)) - bias(g);
      }
    }
  });
}

// Gives every NaN the one bit pattern that BFloat16::pack can round.
template <class T>
void make_nans_plain(std::initializer_list<Row<Real<T>>*> rows, int64_t channels) {
  if constexpr (std::is_same_v<T, BFloat16>) {
    for (Row<float>* row : rows) {
      for (int64_t g = 0; g < channels; g += kLanes<float>) {
        store(row->of + g, plain_nans(load(row->of + g)));
      }
    }
  }
}

template <class T>
void find_pre_activations(const Job& job, const Task& task, Tile<Real<T>>& tile) {
  for (int64_t g = 0; g < task.channels; g += kPacked) {
    const Packed c{task.c + g, int(lesser<int64_t>(kPacked, task.channels - g))}, at{g, kPacked};
    const auto saved = [&](const void* row)
                           BN_LAMBDA { return load_at(static_cast<const Real<T>*>(row), c); };
    const auto pre_activation =
        pre_activation_of(load_at(tile.centres.of, at), saved(job.mean), saved(job.invstd),
                          read<T>(job.weight, c, 1), saved(job.shift));
    store_at(tile.pre_activations.scale.of, at, pre_activation.scale);
    store_at(tile.pre_activations.shift.of, at, pre_activation.shift);
  }
  make_nans_plain<T>({&tile.centres, &tile.pre_activations.scale, &tile.pre_activations.shift},
                     task.channels);
}

// From the totals of the channels at `c` in the tensor, and at `g` in the tile, to their scales and
// shifts.
template <class T, class Wide, bool Backward, bool HasGroups = false, class Index>
BN_INLINE void finish_at(const Job& job, Index c, Index g, bool stores, Tile<Real<T>>& tile) {
  Sums<Wide, Backward> sums{}, of_group{};
  if (job.sums) {
    BN_UNROLL
    for (int i = 0; i < sums.kCount; ++i) sums.of[i] = load_at(tile.totals[i].of, g);
  }
  if constexpr (HasGroups) {
    BN_UNROLL
    for (int i = 0; i < sums.kCount; ++i) of_group.of[i] = load_at(tile.group_totals[i].of, g);
  }
  const auto centre = load_at(tile.centres.of, g);
  const auto scaling =
      Channel<T, Wide, Backward>::load(job, c, centre, stores)
          .finish(job, job.count, c, sums, {HasGroups ? of_group : sums, HasGroups}, stores);
  store_at(tile.scalings.centre.of, g, scaling.centre);
  store_at(tile.scalings.scale.of, g, scaling.scale);
  store_at(tile.scalings.shift.of, g, scaling.shift);
  if (Backward) store_at(tile.scalings.grad_scale.of, g, scaling.grad_scale);
}

template <class T, bool Backward>
void finish_channels(const Job& shared_job, const Task& task, Tile<Real<T>>& tile) {
  const Job job = shared_job;  // a copy, which no store through its pointers can change
  const bool stores = task.split == 0;
  if (job.exchange) {
    for (int64_t g = 0; g < task.channels; ++g) {
      finish_at<T, double, Backward>(job, task.c + g, g, stores, tile);
    }
  } else {
    for (int64_t g = 0; g < task.channels; g += kPacked) {
      const Packed c{task.c + g, int(lesser<int64_t>(kPacked, task.channels - g))};
      if (job.group_channels > 1) {
        finish_at<T, Pack<double>, Backward, true>(job, c, {g, kPacked}, stores, tile);
      } else {
        finish_at<T, Pack<double>, Backward>(job, c, {g, kPacked}, stores, tile);
      }
    }
  }
  auto& [centre, scale, shift, grad_scale] = tile.scalings;
  make_nans_plain<T>({&centre, &scale, &shift, &grad_scale}, task.channels);
}

}  // namespace bn::cpu::BN_ISA
