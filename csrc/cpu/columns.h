// The columns pattern, for channels-last and for small planes. The tensor is a matrix [outer,
// channels * inner]. A task runs down the rows, and keeps the sums, or the scale and shift, of each
// column of its tile.
#pragma once

#include "cpu/smooth.h"
#include "cpu/streams.h"

namespace bn::cpu::BN_ISA {

template <class S>
class Columns {
 public:
  using R = typename S::R;
  using V = typename S::V;

  Columns(const Job& job, const Plan& plan, const Task& task)
      : job_(job),
        task_(task),
        bypass_(plan.bypass),
        merged_rows_(plan.merged_rows),
        rows_(job.outer / plan.merged_rows),
        pitch_(job.channels * job.inner * plan.merged_rows),
        words_(ceil_div(pitch_, kLanes<R>)),
        width_(task.channels * job.inner * plan.merged_rows),
        leftover_(task.split + 1 == task.splits
                      ? job.outer % plan.merged_rows * job.channels * job.inner
                      : 0) {}

  void sum(Tile<R>& tile) const {
    const R* const centre = spread(tile.centres, tile.spare[4]);
    Row<R>* const runs = tile.spare;
    if constexpr (S::kIsSmooth) {
      const S streams(job_, tile.mask_bytes->of, Pattern::kColumns, keeps_gradients(job_), false,
                      {centre, spread(tile.pre_activations.scale, tile.spare[5]),
                       spread(tile.pre_activations.shift, tile.spare[6]), nullptr, nullptr, runs});
      for_runs(tile, [&](int64_t begin, int64_t end)
                         BN_LAMBDA { for_stretches(tile, streams, begin, end); });
    } else {
      const S streams(job_, tile.mask_bytes->of);
      const Ahead ahead = how_to_prefetch();
      const auto add = [&](auto block, int64_t width) BN_LAMBDA {
        for_vectors(block, width, [&](auto span) BN_LAMBDA {
          Sums<V, S::kBackward> sums[1] = {};
          prefetch(streams, block, span, ahead, false);
          streams.sum(block, span, load(centre + span.at), sums);
          BN_EACH(i, S::kSums)
            store(runs[i].of + span.at, load(runs[i].of + span.at) + sums[0].of[i]);
        });
      };
      for_runs(tile,
               [&](int64_t begin, int64_t end) BN_LAMBDA { for_blocks(tile, begin, end, add); });
    }
  }

  void write(Tile<R>& tile) const {
    if constexpr (S::kIsSmooth) {
      const auto columns = [&](const Row<R>& values, int i)
                               BN_LAMBDA { return spread(values, tile.spare[i]); };
      const S streams(job_, tile.mask_bytes->of, Pattern::kColumns, true, bypass_,
                      values_to_write<S::kPass>(job_, tile, columns));
      for_chunks([&](int64_t begin, int64_t end)
                     BN_LAMBDA { for_stretches(tile, streams, begin, end); });
    } else {
      const S streams(job_, tile.mask_bytes->of);
      const R* const centre = spread(tile.scalings.centre, tile.spare[0]);
      const R* const scale = spread(tile.scalings.scale, tile.spare[1]);
      const R* const shift = spread(tile.scalings.shift, tile.spare[2]);
      const R* const grad_scale =
          S::kBackward ? spread(tile.scalings.grad_scale, tile.spare[3]) : nullptr;
      const auto scaling_at = [&](int64_t at) BN_LAMBDA {
        return ScaleShift<V>{load(centre + at), load(scale + at), load(shift + at),
                             S::kBackward ? load(grad_scale + at) : V{}};
      };
      const Ahead ahead = how_to_prefetch();
      const auto put = [&](auto block, int64_t width) BN_LAMBDA {
        if constexpr (S::kCanBypass) {
          if (bypass_) return put_past_cache(streams, block, width, ahead.distance, scaling_at);
        }
        for_vectors(block, width, [&](auto span) BN_LAMBDA {
          prefetch(streams, block, span, ahead, true);
          streams.write(block, span, scaling_at(span.at));
        });
      };
      // Wide rows start at like offsets within their pages, where stores past the cache collide.
      const bool singly = bypass_ && pitch_ * kElementBytes >= 2048;
      for_chunks([&](int64_t begin, int64_t end)
                     BN_LAMBDA { for_blocks(tile, begin, end, put, singly); });
    }
  }

 private:
  static constexpr int64_t kElementBytes = sizeof(typename S::Element);
  static constexpr int kBlock = kTogether;       // rows that share one load of each column's state
  static constexpr int64_t kRun = 127 * kBlock;  // rows that are summed before moving to float64

  struct Ahead {
    int64_t distance;
    int64_t skips;  // a vector whose number has any of these bits prefetches nothing
  };

  BN_INLINE Ahead how_to_prefetch() const {
    constexpr int64_t kAhead = 1024 / kElementBytes;
    if (width_ == pitch_) return {kAhead, 64 / (kLanes<R> * kElementBytes) - 1};
    return {pitch_ * ceil_div(kAhead, width_), 0};
  }

  BN_INLINE Place place_of(int64_t row) const {
    const int64_t column = task_.c * job_.inner;
    return {row * pitch_ + column, row * words_ + column / kLanes<R>, 0};
  }

  // A full block is at least one vector wide, which spares the build some code.
  template <int N, class Visit>
  static BN_INLINE void for_vectors(Block<N>, int64_t width, Visit visit) {
    for_each_vector<R>(width, [&](auto span) BN_LAMBDA {
      if constexpr (N == 1 || !std::is_same_v<decltype(span), Short<R>>) visit(span);
    });
  }

  // Asks once for each cache line. Where the tile is only a part of each row the hardware does not
  // help, and asking with every vector pays.
  template <int N>
  static BN_INLINE void prefetch(const S& streams, Block<N> block, Whole<R> span, Ahead ahead,
                                 bool writing) {
    if (S::kVectorsPerLine > 1 && span.word & ahead.skips) return;
    BN_EACH(r, N) streams.prefetch(block.element(r) + span.at + ahead.distance, writing);
  }

  // `add` adds rows [begin, end) to the columns' sums, which are the first of tile.spare.
  template <class Add>
  BN_INLINE void for_runs(Tile<R>& tile, Add add) const {
    const int64_t last = task_.end(rows_);
    int64_t begin = task_.begin(rows_);
    do {
      const int64_t end = lesser(last, begin + kRun);
      for (int i = 0; i < S::kSums; ++i) {
        __builtin_memset(tile.spare[i].of, 0, (width_ + kLanes<R>)*sizeof(R));
      }
      add(begin, end);
      for (int i = 0; i < S::kSums; ++i) collect(tile.spare[i].of, tile.totals[i].of);
      begin = end;
    } while (begin < last);
  }

  template <class Visit>
  BN_INLINE void for_chunks(Visit visit) const {
    // An odd number of blocks, like kRun, so that `for_full_blocks` takes them in one go.
    const int64_t chunk = kBlock * (ceil_div(kChunkBytes, width_ * kElementBytes) | 1);
    for_chunks_backwards(task_.begin(rows_), task_.end(rows_), chunk, visit);
  }

  // A block's rows are far apart, so that each is part of a sequential stream of its own: reading
  // four adjacent rows at once defeats the hardware prefetcher. The distance is odd, so that they
  // fall in different cache sets. Returns the first row that is left over.
  template <class Visit>
  static BN_INLINE int64_t for_full_blocks(int64_t row, int64_t end, Visit visit) {
    while (end - row >= kBlock) {
      const int64_t apart = ((end - row) / kBlock - 1) | 1;
      for (int64_t i = 0; i < apart; ++i) visit(row + i, apart);
      row += apart * kBlock;
    }
    return row;
  }

  template <class Visit>
  BN_INLINE void for_blocks(Tile<R>& tile, int64_t row, int64_t end, Visit visit,
                            bool singly = false) const {
    if (!singly && width_ >= kLanes<R>) {
      row = for_full_blocks(row, end, [&](int64_t first, int64_t apart) BN_LAMBDA {
        if constexpr (S::kMasks) spread_mask(tile, first, kBlock, apart, width_);
        visit(Block<kBlock>{place_of(first), {apart * pitch_, apart * words_, kMaskRowBytes}},
              width_);
      });
    }
    for (; row < end + (end == rows_ && leftover_); ++row) {
      const int64_t width = row < end ? width_ : leftover_;
      if constexpr (S::kMasks) spread_mask(tile, row, 1, 0, width);
      visit(Block<1>{place_of(row), {}}, width);
    }
  }

  // The same for a smooth activation, whose loop also takes the last few rows together.
  BN_INLINE void for_stretches(Tile<R>& tile, const S& streams, int64_t row, int64_t end) const {
    const int64_t ahead = how_to_prefetch().distance;
    const auto take = [&](int64_t first, int64_t rows, int64_t apart, int64_t width) BN_LAMBDA {
      if (job_.mask) spread_mask(tile, first, rows, apart, width);
      streams.take_rows(place_of(first).element, width, rows, apart * pitch_, ahead);
    };
    row = for_full_blocks(row, end, [&](int64_t first, int64_t apart) BN_LAMBDA {
      take(first, kBlock, apart, width_);
    });
    if (row < end) take(row, end - row, 1, width_);
    if (end == rows_ && leftover_) take(end, 1, 1, leftover_);
  }

  template <int N, class ScalingAt>
  static BN_INLINE void put_past_cache(const S& streams, Block<N> block, int64_t width,
                                       int64_t ahead, ScalingAt scaling_at) {
    for (int64_t i = 0; i * kLanes<R> < width; i += S::kVectorsPerLine) {
      ScaleShift<V> scalings[S::kVectorsPerLine];
      BN_EACH(u, S::kVectorsPerLine) scalings[u] = scaling_at((i + u) * kLanes<R>);
      BN_EACH(r, N) {
        const Block<1> row{{block.element(r), block.word(r), block.mask_at(r)}, {}};
        streams.prefetch(block.element(r) + i * kLanes<R> + ahead, false);
        BN_EACH(u, S::kVectorsPerLine)
          streams.write(row, PastCache{{(i + u) * kLanes<R>, i + u}}, scalings[u]);
      }
    }
  }

  // Gives every column its channel's value, in `row` unless the columns are the channels.
  const R* spread(const Row<R>& values, Row<R>& row) const {
    const int64_t inner = job_.inner, channels = task_.channels;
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

  // Gives every column of these rows its position's byte of the mask, in tile.mask_bytes.
  void spread_mask(Tile<R>& tile, int64_t first, int64_t rows, int64_t apart, int64_t width) const {
    using Bytes = typename VectorOf<uint8_t, kBytes>::Type;
    const int64_t inner = job_.inner, unmerged = task_.channels * inner;
    for (int64_t r = 0; r < rows; ++r) {
      const uint8_t* from = job_.mask + (first + r * apart) * merged_rows_ * inner;
      uint8_t* const row = tile.mask_bytes[r].of;
      for (uint8_t* to = row; to < row + width; to += unmerged, from += inner) {
        if (inner == 1) {  // what overshoots, the next position overwrites
          const Bytes mask_bytes = Bytes{} + *from;
          for (int64_t i = 0; i < unmerged; i += kBytes) store_as<false>(to + i, mask_bytes);
          continue;
        }
        __builtin_memcpy(to, from, inner);
        for (int64_t done = inner; done < unmerged; done *= 2) {
          __builtin_memcpy(to + done, to, lesser(done, unmerged - done));
        }
      }
    }
  }

  // Adds every column's sum to its channel's.
  void collect(const R* run, double* totals) const {
    const int64_t inner = job_.inner, channels = task_.channels;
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
          sum += replace_bits<R>(load(run + g * inner + i), ~0u << count);
        }
        totals[g] += sum_of_lanes<R>(sum);
      }
    }
  }

  const Job& job_;
  Task task_;
  bool bypass_;
  int64_t merged_rows_;
  int64_t rows_, pitch_, words_, width_;  // of merged rows
  int64_t leftover_;  // elements after the last merged row, which the last split takes
};

}  // namespace bn::cpu::BN_ISA
