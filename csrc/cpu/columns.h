// The columns walk: the tensor is a matrix [outer, channels * inner], and a task keeps one sum or
// one line per column of its tile while it runs down the rows.
#pragma once

#include "cpu/staged_streams.h"

namespace bn::cpu::BN_ISA {

template <class S>
class Columns {
 public:
  using R = typename S::R;
  using V = typename S::V;
  using Run = Sums<V, S::kBackward>;

  Columns(const Job& job, const Plan& plan, const Share& share)
      : job_(job),
        share_(share),
        bypass_(plan.bypass),
        rows_(job.outer / plan.fold),
        pitch_(job.channels * job.inner * plan.fold),
        words_(ceil_div(pitch_, kLanes<R>)),
        width_(share.channels * job.inner * plan.fold),
        leftover_(share.rank + 1 == share.team ? job.outer % plan.fold * job.channels * job.inner
                                               : 0) {}

  void sum(Tile<R>& tile) const {
    const S streams(job_);
    const R* const centre = spread(tile.centres, tile.spare[3]);
    const R* const gain = S::kNeedsRamps ? spread(tile.ramps.gain, tile.spare[4]) : nullptr;
    const R* const shift = S::kNeedsRamps ? spread(tile.ramps.shift, tile.spare[5]) : nullptr;
    Row<R>* const runs = tile.spare;
    const int64_t ahead = prefetch_distance();
    const auto add_to_runs = [&](int64_t at, const Run& sums) BN_LAMBDA {
      BN_UNROLL
      for (int i = 0; i < Run::kCount; ++i)
        store(runs[i].of + at, load(runs[i].of + at) + sums.of[i]);
    };
    const auto add = [&](auto block) BN_LAMBDA {
      if constexpr (S::kNeedsRamps) {
        return streams.sum_block(
            block, ahead, tile.staged, [&](int64_t at) BN_LAMBDA { return load(centre + at); },
            [&](int64_t at) BN_LAMBDA { return Ramp<V>{load(gain + at), load(shift + at)}; },
            add_to_runs);
      }
      for_each_vector<R>(block.width, [&](auto span) BN_LAMBDA {
        Run sums{};
        const V about = load(centre + span.at);
        BN_UNROLL
        for (int r = 0; r < decltype(block)::kRows; ++r) {
          streams.prefetch(block.row(r).element + span.at + ahead, false);
          streams.sum(block.row(r), span, about, sums);
        }
        add_to_runs(span.at, sums);
      });
    };
    const int64_t last = share_.end(rows_);
    int64_t begin = share_.begin(rows_);
    do {
      const int64_t end = lesser(last, begin + kRun);
      for (int i = 0; i < Run::kCount; ++i) {
        __builtin_memset(runs[i].of, 0, (width_ + kLanes<R>)*sizeof(R));
      }
      for_blocks(begin, end, end == last, add);
      for (int i = 0; i < Run::kCount; ++i) collect(runs[i].of, tile.totals[i].of);
      begin = end;
    } while (begin < last);
  }

  void write(Tile<R>& tile) const {
    const S streams(job_);
    const R* const centre = spread(tile.lines.centre, tile.spare[0]);
    const R* const slope = spread(tile.lines.slope, tile.spare[1]);
    const R* const offset = spread(tile.lines.offset, tile.spare[2]);
    const R* const gain = S::kBackward ? spread(tile.lines.gain, tile.spare[3]) : nullptr;
    const R* const shift = S::kNeedsRamps ? spread(tile.ramps.shift, tile.spare[4]) : nullptr;
    const auto line_at = [&](int64_t at) BN_LAMBDA {
      return Line<V>{load(centre + at), load(slope + at), load(offset + at),
                     S::kBackward ? load(gain + at) : V{}};
    };
    const int64_t ahead = prefetch_distance();
    const auto put = [&](auto block) BN_LAMBDA {
      if constexpr (S::kStages && decltype(block)::kRows > 1) {
        __builtin_unreachable();
      } else if constexpr (S::kStages) {
        const auto shift_at = [&](int64_t at) BN_LAMBDA { return load(shift + at); };
        return streams.write_block(block, ahead, bypass_, tile.staged, line_at, shift_at);
      } else if constexpr (S::kCanBypass) {
        if (bypass_) return put_past_cache(streams, block, ahead, line_at);
      }
      for_each_vector<R>(block.width, [&](auto span) BN_LAMBDA {
        const Line<V> line = line_at(span.at);
        BN_UNROLL
        for (int r = 0; r < decltype(block)::kRows; ++r) {
          streams.prefetch(block.row(r).element + span.at + ahead, true);
          streams.write(block.row(r), span, line);
        }
      });
    };
    // Wide rows start at like offsets within their pages, where stores past the cache collide.
    // Staging four rows at once would cut each into stretches too short to stream.
    const bool singly = S::kStages || (bypass_ && pitch_ * kElementBytes >= 2048);
    // Odd, like kRun, so that a block's rows fall in different cache sets.
    const int64_t chunk = kBlock * (ceil_div(kChunkBytes, width_ * kElementBytes) | 1);
    for_chunks_backwards(share_.begin(rows_), share_.end(rows_), chunk,
                         [&](int64_t begin, int64_t end)
                             BN_LAMBDA { for_blocks(begin, end, end == rows_, put, singly); });
  }

 private:
  static constexpr int64_t kElementBytes = sizeof(typename S::Element);
  static constexpr int kBlock = 4;               // rows that share one load of each column's state
  static constexpr int64_t kRun = 127 * kBlock;  // rows that are summed before moving to float64

  BN_INLINE int64_t prefetch_distance() const {
    constexpr int64_t kAhead = 512 / kElementBytes;
    return width_ == pitch_ ? kAhead : pitch_ * ceil_div(kAhead, width_);
  }

  BN_INLINE Place place_of(int64_t row) const {
    const int64_t column = share_.c * job_.inner;
    return {row * pitch_ + column, row * words_ + column / kLanes<R>};
  }

  // A block's rows are far apart, so that each is part of a sequential stream of its own: reading
  // four adjacent rows at once defeats the hardware prefetcher.
  template <class Visit>
  BN_INLINE void for_blocks(int64_t row, int64_t end, bool with_leftover, Visit visit,
                            bool singly = false) const {
    const int64_t apart = singly ? 0 : (end - row) / kBlock;
    for (int64_t i = 0; i < apart; ++i) {
      visit(Block<kBlock>{place_of(row + i), {apart * pitch_, apart * words_}, width_});
    }
    for (row += apart * kBlock; row < end + (with_leftover && leftover_); ++row) {
      visit(Block<1>{place_of(row), {}, row < end ? width_ : leftover_});
    }
  }

  template <class B, class LineAt>
  static BN_INLINE void put_past_cache(const S& streams, B block, int64_t ahead, LineAt line_at) {
    for (int64_t i = 0; i * kLanes<R> < block.width; i += S::kVectorsPerLine) {
      Line<V> lines[S::kVectorsPerLine];
      BN_UNROLL
      for (int u = 0; u < S::kVectorsPerLine; ++u) lines[u] = line_at((i + u) * kLanes<R>);
      BN_UNROLL
      for (int r = 0; r < B::kRows; ++r) {
        streams.prefetch(block.row(r).element + i * kLanes<R> + ahead, false);
        BN_UNROLL
        for (int u = 0; u < S::kVectorsPerLine; ++u) {
          streams.write(block.row(r), PastCache{{(i + u) * kLanes<R>, i + u}}, lines[u]);
        }
      }
    }
  }

  // Gives every column its channel's value, in `row` unless the columns are the channels.
  const R* spread(const Row<R>& values, Row<R>& row) const {
    const int64_t inner = job_.inner, channels = share_.channels;
    if (width_ == channels) return values.of;
    if (inner == 1) {
      __builtin_memcpy(row.of, values.of, channels * sizeof(R));
    } else {
      for (int64_t g = 0; g < channels; ++g) {  // what overshoots, the next channel overwrites
        for (int64_t i = 0; i < inner; i += kLanes<R>) {
          store(row.of + g * inner + i, broadcast(values.of[g]));
        }
      }
    }
    for (int64_t done = channels * inner; done < width_; done *= 2) {
      __builtin_memcpy(row.of + done, row.of, lesser(done, width_ - done) * sizeof(R));
    }
    store(row.of + width_, V{});
    return row.of;
  }

  // Adds every column's sum to its channel's.
  void collect(const R* run, double* totals) const {
    const int64_t inner = job_.inner, channels = share_.channels;
    for (const R* const end = run + width_; run < end; run += channels * inner) {
      if (inner == 1) {
        for (int64_t g = 0; g < channels; g += kPacked) {
          const Packed at{g, kPacked};
          store_at(totals, at, load_at(totals, at) + load_at(run, at));
        }
        continue;
      }
      for (int64_t g = 0; g < channels; ++g) {
        V sum{};
        for (int64_t i = 0; i < inner; i += kLanes<R>) {
          const int count = int(lesser<int64_t>(kLanes<R>, inner - i));
          sum += keep_bits<R>(load(run + g * inner + i), (1u << count) - 1);
        }
        totals[g] += sum_of_lanes<R>(sum);
      }
    }
  }

  const Job& job_;
  Share share_;
  bool bypass_;
  int64_t rows_, pitch_, words_, width_;  // of merged rows
  int64_t leftover_;  // elements after the last merged row, which the team's last task takes
};

}  // namespace bn::cpu::BN_ISA
