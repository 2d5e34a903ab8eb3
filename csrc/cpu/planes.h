// The planes pattern, for NCHW: vectors run along H*W. A tile has several channels when planes are
// small, so that each sample contributes one long run of memory.
#pragma once

#include "cpu/smooth.h"
#include "cpu/streams.h"

namespace bn::cpu::BN_ISA {

template <class S>
class Planes {
 public:
  using R = typename S::R;
  using V = typename S::V;

  Planes(const Job& job, const Plan& plan, const Task& task)
      : job_(job),
        task_(task),
        bypass_(plan.bypass),
        pieces_(ceil_div(job.inner, kPiece)),
        words_(ceil_div(job.inner, kLanes<R>)) {}

  void sum(Tile<R>& tile) const {
    Row<R>* const runs = tile.spare;
    if constexpr (S::kIsSmooth) {
      const S streams(job_, job_.mask, Pattern::kPlanes, keeps_gradients(job_), false,
                      {tile.centres.of, tile.pre_activations.scale.of,
                       tile.pre_activations.shift.of, nullptr, nullptr, runs});
      sum_pieces(tile, taken_by(streams));
    } else {
      const S streams(job_, job_.mask);
      if constexpr (!S::kBackward && !S::kMasks) {
        const bool shares_centres = job_.group_channels > 1 && !job_.input_bias.data;
        if (shares_centres && is_one_run()) return sum_whole_groups(streams, tile);
      }
      sum_pieces(tile, [&](int64_t g, Place place, int64_t length, int64_t ahead) BN_LAMBDA {
        const auto sums = sum_piece(streams, place, length, ahead, broadcast(tile.centres.of[g]));
        const int64_t at = g * kLanes<R>;
        BN_EACH(i, S::kSums) store(runs[i].of + at, load(runs[i].of + at) + sums.of[i]);
      });
    }
  }

  void write(Tile<R>& tile) const {
    if constexpr (S::kIsSmooth) {
      const auto as_it_is = [](const Row<R>& values, int) BN_LAMBDA { return values.of; };
      const S streams(job_, job_.mask, Pattern::kPlanes, true, bypass_,
                      values_to_write<S::kPass>(job_, tile, as_it_is));
      write_pieces(taken_by(streams));
    } else {
      const ScaleShift<Row<R>>& scalings = tile.scalings;
      const S streams(job_, job_.mask);
      write_pieces([&](int64_t g, Place place, int64_t length, int64_t ahead) BN_LAMBDA {
        const ScaleShift<V> scaling{
            broadcast(scalings.centre.of[g]), broadcast(scalings.scale.of[g]),
            broadcast(scalings.shift.of[g]), broadcast(scalings.grad_scale.of[g])};
        write_piece(streams, place, length, ahead, scaling);
      });
    }
  }

 private:
  static constexpr int64_t kElementBytes = sizeof(typename S::Element);
  static constexpr int64_t kRun = 64;  // pieces that are added up before moving to float64
  static constexpr int kUnroll = 64 / (kLanes<R> * kElementBytes);  // vectors in a cache line
  // How far ahead to prefetch: within a plane, and along a tile that is one run of memory.
  static constexpr int64_t kAhead = 2048 / kElementBytes, kFarAhead = 2 * kAhead;
  static constexpr int64_t kMostFetched = (4 << 20) / kElementBytes;  // that would stay in cache

  // Whether the task's part of the tensor has no gaps, as in instance norm and group norm.
  BN_INLINE bool is_one_run() const { return job_.outer == 1 && task_.splits == 1; }
  // A smaller tensor is likely in cache, where fetching far ahead only takes other threads' lines.
  BN_INLINE bool is_large() const { return job_.elements() * kElementBytes >= 1 << 20; }
  BN_INLINE int64_t rows() const { return job_.outer * pieces_; }

  static BN_INLINE auto taken_by(const S& streams) {
    return [&](int64_t g, Place place, int64_t length, int64_t ahead)
               BN_LAMBDA { streams.take_plane(place.element, place.mask_at, length, g, ahead); };
  }

  template <int N>
  static BN_INLINE Block<N, true> adjacent(Place place) {
    return {place, {kLanes<R>, 1, kLanes<R>}};
  }

  // `add` adds one piece to its channel's sums, which are vectors in the first rows of tile.spare.
  template <class Add>
  BN_INLINE void sum_pieces(Tile<R>& tile, Add add) const {
    const int64_t end = task_.end(rows());
    for (int64_t begin = task_.begin(rows()); begin < end; begin += kRun) {
      for (int64_t g = 0; g < task_.channels; ++g) {
        BN_EACH(i, S::kSums) store(tile.spare[i].of + g * kLanes<R>, V{});
      }
      for_pieces(begin, lesser(end, begin + kRun), add);
      for (int64_t g = 0; g < task_.channels; ++g) {
        BN_EACH(i, S::kSums)
          tile.totals[i].of[g] += sum_of_lanes<R>(load(tile.spare[i].of + g * kLanes<R>));
      }
    }
  }

  // A forward needs only its groups' sums, so it takes each group as one long plane. They go to the
  // first of the group's channels.
  void sum_whole_groups(const S& streams, Tile<R>& tile) const {
    for_each_group(job_, task_, [&](int64_t first, int64_t last) BN_LAMBDA {
      const int64_t g = greater<int64_t>(first, 0),
                    end = (task_.c + lesser(last, task_.channels)) * job_.inner;
      for (int64_t at = (task_.c + g) * job_.inner; at < end; at += kPiece) {
        const auto sums = sum_piece(streams, {at, 0, 0}, lesser(kPiece, end - at), kFarAhead,
                                    broadcast(tile.centres.of[g]));
        BN_EACH(i, S::kSums) tile.totals[i].of[g] += sum_of_lanes<R>(sums.of[i]);
      }
    });
  }

  template <class Visit>
  BN_INLINE void write_pieces(Visit visit) const {
    // A smooth forward is bound by arithmetic, so it has time to fetch the next tile meanwhile.
    const int64_t run = task_.channels * job_.inner;
    const bool fetches_next = S::kIsSmooth && !S::kBackward && job_.sums && is_one_run() &&
                              is_large() && run <= kMostFetched;
    if (!job_.sums || fetches_next) {
      return for_pieces_in_memory_order(visit, fetches_next ? run : kAhead);
    }
    const int64_t row_bytes = task_.channels * lesser(job_.inner, kPiece) * kElementBytes;
    for_chunks_backwards(task_.begin(rows()), task_.end(rows()), ceil_div(kChunkBytes, row_bytes),
                         [&](int64_t begin, int64_t end)
                             BN_LAMBDA { for_pieces(begin, end, visit); });
  }

  // `ahead` is the distance to prefetch at. Near the end of a sample it points into the next one,
  // and after the last into the next tile. A single sample is taken in the order of memory.
  template <class Visit>
  BN_INLINE void for_pieces(int64_t begin, int64_t end, Visit visit) const {
    const int64_t inner = job_.inner, channels = job_.channels, tile_channels = task_.channels;
    const int64_t run = tile_channels * inner;
    const int64_t reach = job_.outer == 1 && is_large() ? kFarAhead : lesser(kAhead, run);
    if (job_.outer == 1 && pieces_ > 1) {
      for (int64_t g = 0, plane = task_.c; g < tile_channels; ++g, ++plane) {
        for (int64_t start = begin * kPiece; start < end * kPiece; start += kPiece) {
          visit(g, Place{plane * inner + start, plane * words_ + start / kLanes<R>, start},
                lesser(kPiece, inner - start), reach);
        }
      }
      return;
    }
    for (int64_t row = begin, n = begin / pieces_, piece = begin % pieces_; row < end; ++row) {
      const int64_t start = piece * kPiece, length = lesser(kPiece, inner - start);
      const int64_t plane = n * channels + task_.c;
      const int64_t gap = (n + 1 < job_.outer ? channels - tile_channels : -n * channels) * inner;
      Place place{plane * inner + start, plane * words_ + start / kLanes<R>, n * inner + start};
      for (int64_t g = 0; g < tile_channels; ++g, place.element += inner, place.word += words_) {
        const bool wraps = g * inner + start + length / 2 + kAhead >= run;
        visit(g, place, length, reach + (wraps ? gap : 0));
      }
      if (++piece == pieces_) {
        piece = 0;
        ++n;
      }
    }
  }

  // With nothing summed, nothing is in cache, and one long run is the quickest way through memory.
  template <class Visit>
  BN_INLINE void for_pieces_in_memory_order(Visit visit, int64_t ahead) const {
    const int64_t inner = job_.inner, tile_channels = task_.channels;
    const int64_t first = task_.begin(rows() * tile_channels),
                  end = task_.end(rows() * tile_channels);
    int64_t n = first / pieces_ / tile_channels, g = first / pieces_ % tile_channels;
    for (int64_t i = first, start = first % pieces_ * kPiece; i < end; ++i) {
      const int64_t plane = n * job_.channels + task_.c + g;
      visit(g, Place{plane * inner + start, plane * words_ + start / kLanes<R>, n * inner + start},
            lesser(kPiece, inner - start), ahead);
      if ((start += kPiece) < inner) continue;
      start = 0;
      if (++g == tile_channels) {
        g = 0;
        ++n;
      }
    }
  }

  static BN_INLINE auto sum_piece(const S& streams, Place place, int64_t length, int64_t ahead,
                                  V centre) {
    // Several chains hide the latency of an add, and keep each run short.
    constexpr int kChains = kLanes<float> < 8 ? 4 : 2, kVectors = greater(kChains, kUnroll);
    static_assert(!kSplits<typename S::Element> || kVectors == kUnroll,
                  "bits must be read as written");
    Sums<V, S::kBackward> sums[kChains] = {};
    int64_t i = 0;
    for (; (i + kVectors) * kLanes<R> <= length; i += kVectors) {
      BN_EACH(u, kVectors / kUnroll)
        streams.prefetch(place.element + (i + u * kUnroll) * kLanes<R> + ahead, false);
      streams.sum(adjacent<kVectors>(place), Whole<R>{i * kLanes<R>, i}, centre, sums);
    }
    streams.prefetch(place.element + i * kLanes<R> + ahead, false);
    BN_EACH(u, kChains - 1) sums[0] += sums[u + 1];
    for_each_vector<R, Overlap<R>>(
        length, [&](auto span) BN_LAMBDA { streams.sum(Block<1>{place, {}}, span, centre, sums); },
        i);
    return sums[0];
  }

  BN_INLINE void write_piece(const S& streams, Place place, int64_t length, int64_t ahead,
                             const ScaleShift<V>& scaling) const {
    int64_t i = 0;
    if constexpr (S::kCanBypass) {
      for (; bypass_ && i * kLanes<R> < length; i += kUnroll) {
        streams.prefetch(place.element + i * kLanes<R> + ahead, false);
        streams.write(adjacent<kUnroll>(place), PastCache{{i * kLanes<R>, i}}, scaling);
      }
    }
    for (; (i + kUnroll) * kLanes<R> <= length; i += kUnroll) {
      streams.prefetch(place.element + i * kLanes<R> + ahead, true);
      streams.write(adjacent<kUnroll>(place), Whole<R>{i * kLanes<R>, i}, scaling);
    }
    streams.prefetch(place.element + i * kLanes<R> + ahead, true);
    for_each_vector<R, Overlap<R>>(
        length, [&](auto span) BN_LAMBDA { streams.write(Block<1>{place, {}}, span, scaling); }, i);
  }

  const Job& job_;
  Task task_;
  bool bypass_;
  int64_t pieces_, words_;  // per plane
};

}  // namespace bn::cpu::BN_ISA
