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

// The rows that the columns walk takes at once, and the vectors in a turn of a smooth loop.
constexpr int kTogether = 4;

template <class R>
struct Tile {
  Row<R> centres;
  Row<double> totals[4];  // as in Sums, and then one of smooth.h's
  Line<Row<R>> lines;
  Ramp<Row<R>> ramps;
  Row<R> spare[7];                // for the walk
  Row<uint8_t> marks[kTogether];  // the columns walk's mask, with a byte for each column
};
constexpr int64_t kMarksApart = sizeof(Row<uint8_t>);
static_assert(sizeof(Tile<double>) <= kScratchBytes);

// A task's share of a tile: channels [c, c + channels), and its rank within the team.
struct Share {
  int64_t c, channels, rank, team;

  BN_INLINE int64_t begin(int64_t rows) const { return rows * rank / team; }
  BN_INLINE int64_t end(int64_t rows) const { return rows * (rank + 1) / team; }
};

// Finds what each channel's sums are taken about.
template <class T, bool Backward>
void find_centres(const Job& job, const Share& share, Real<T>* centres) {
  using R = Real<T>;
  if constexpr (Backward) {
    const R* mean = static_cast<const R*>(job.mean) + share.c;
    const R* invstd = static_cast<const R*>(job.invstd) + share.c;
    for_each_vector<R>(share.channels, [&](auto span) BN_LAMBDA {
      store(centres + span.at, rounded_mean<R>(span.read(mean), span.read(invstd)));
    });
  } else if (!job.sums) {  // only eval's is used
    for (int64_t g = 0; g < share.channels; g += kPacked) {
      const Packed at{share.c + g, int(lesser<int64_t>(kPacked, share.channels - g))};
      store_at(centres, {g, kPacked}, read<T>(job.running_mean, at));
    }
  } else if (job.tally.count == 0) {  // it is all padding
    __builtin_memset(centres, 0, share.channels * sizeof(R));
  } else if (const T* x = static_cast<const T*>(job.x) + share.c * job.inner; job.inner == 1) {
    for_each_vector<R>(share.channels, [&](auto span) BN_LAMBDA {
      Vector<R> samples[kSamples];
      BN_UNROLL
      for (int i = 0; i < kSamples; ++i) samples[i] = span.read(x + job.samples[i]);
      store(centres + span.at, median(samples));
    });
  } else {
    for (int64_t g = 0; g < share.channels; ++g, x += job.inner) {
      R samples[kSamples];
      BN_UNROLL
      for (int i = 0; i < kSamples; ++i) samples[i] = R(x[job.samples[i]]);
      centres[g] = median(samples);
    }
  }
}

// For the sake of BFloat16::pack.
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
void find_ramps(const Job& job, const Share& share, Tile<Real<T>>& tile) {
  for (int64_t g = 0; g < share.channels; g += kPacked) {
    const Packed c{share.c + g, int(lesser<int64_t>(kPacked, share.channels - g))}, at{g, kPacked};
    const auto saved = [&](const void* row)
                           BN_LAMBDA { return load_at(static_cast<const Real<T>*>(row), c); };
    const auto ramp = ramp_of(load_at(tile.centres.of, at), saved(job.mean), saved(job.invstd),
                              read<T>(job.weight, c, 1), saved(job.offset));
    store_at(tile.ramps.gain.of, at, ramp.gain), store_at(tile.ramps.shift.of, at, ramp.shift);
  }
  make_nans_plain<T>({&tile.centres, &tile.ramps.gain, &tile.ramps.shift}, share.channels);
}

// From the totals of the channels at `c` in the tensor, and at `g` in the tile, to their lines.
template <class T, class Wide, bool Backward, class Index>
BN_INLINE void finish_at(const Job& job, Index c, Index g, bool records, Tile<Real<T>>& tile) {
  Sums<Wide, Backward> sums{};
  if (job.sums) {
    BN_UNROLL
    for (int i = 0; i < sums.kCount; ++i) sums.of[i] = load_at(tile.totals[i].of, g);
  }
  const auto centre = load_at(tile.centres.of, g);
  const auto line = Channel<T, Wide, Backward>::load(job, c, centre, records)
                        .finish(job, job.tally, c, sums, records);
  store_at(tile.lines.centre.of, g, line.centre), store_at(tile.lines.slope.of, g, line.slope);
  store_at(tile.lines.offset.of, g, line.offset);
  if (Backward) store_at(tile.lines.gain.of, g, line.gain);
}

template <class T, bool Backward>
void finish_channels(const Job& shared_job, const Share& share, Tile<Real<T>>& tile) {
  const Job job = shared_job;  // a copy, which no store through its pointers can change
  const bool records = share.rank == 0;
  if (job.exchange) {
    for (int64_t g = 0; g < share.channels; ++g) {
      finish_at<T, double, Backward>(job, share.c + g, g, records, tile);
    }
  } else {
    for (int64_t g = 0; g < share.channels; g += kPacked) {
      const Packed c{share.c + g, int(lesser<int64_t>(kPacked, share.channels - g))};
      finish_at<T, Pack<double>, Backward>(job, c, {g, kPacked}, records, tile);
    }
  }
  auto& [centre, slope, offset, gain] = tile.lines;
  make_nans_plain<T>({&centre, &slope, &offset, &gain}, share.channels);
}

}  // namespace bn::cpu::BN_ISA
