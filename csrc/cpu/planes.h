// The planes walk: vectors run along H*W. A tile has several channels when planes are small, so
// that each sample contributes one long run of memory.
#pragma once

#include "cpu/staged_streams.h"

namespace bn::cpu::BN_ISA {

template <class S>
class Planes {
 public:
  using R = typename S::R;
  using V = typename S::V;
  using Run = Sums<V, S::kBackward>;

  Planes(const Job& job, const Plan& plan, const Share& share)
      : job_(job),
        share_(share),
        bypass_(plan.bypass),
        pieces_(ceil_div(job.inner, kPiece)),
        words_(ceil_div(job.inner, kLanes<R>)) {}

  void sum(Tile<R>& tile) const {
    const S streams(job_);
    const int64_t end = share_.end(rows());
    for (int64_t begin = share_.begin(rows()); begin < end; begin += kRun) {
      Run runs[kMostPlanes];
      for (int64_t g = 0; g < share_.channels; ++g) runs[g] = {};
      for_pieces(begin, lesser(end, begin + kRun),
                 [&](int64_t g, Place place, int64_t length, int64_t ahead)
                     BN_LAMBDA { runs[g] += sum_piece(streams, place, length, ahead, tile, g); });
      for (int64_t g = 0; g < share_.channels; ++g) {
        BN_UNROLL
        for (int i = 0; i < Run::kCount; ++i)
          tile.totals[i].of[g] += sum_of_lanes<R>(runs[g].of[i]);
      }
    }
  }

  void write(Tile<R>& tile) const {
    const Line<Row<R>>& lines = tile.lines;
    const S streams(job_);
    const auto write_piece = [&](int64_t g, Place place, int64_t length, int64_t ahead) BN_LAMBDA {
      const Line<V> line{broadcast(lines.centre.of[g]), broadcast(lines.slope.of[g]),
                         broadcast(lines.offset.of[g]), broadcast(lines.gain.of[g])};
      if constexpr (S::kStages) {
        return streams.write_block(Block<1>{place, {}, length}, ahead, bypass_, tile.staged,
                                   always(line), always(broadcast(tile.ramps.shift.of[g])));
      }
      const auto visit = [&](auto span) BN_LAMBDA { streams.write(place, span, line); };
      int64_t i = 0;
      if constexpr (S::kCanBypass) {
        for (; bypass_ && i * kLanes<R> < length; i += kUnroll) {
          streams.prefetch(place.element + i * kLanes<R> + ahead, false);
          BN_UNROLL
          for (int u = 0; u < kUnroll; ++u) visit(PastCache{{(i + u) * kLanes<R>, i + u}});
        }
      }
      for (; (i + kUnroll) * kLanes<R> <= length; i += kUnroll) {
        streams.prefetch(place.element + i * kLanes<R> + ahead, true);
        BN_UNROLL
        for (int u = 0; u < kUnroll; ++u) visit(Whole<R>{(i + u) * kLanes<R>, i + u});
      }
      streams.prefetch(place.element + i * kLanes<R> + ahead, true);
      for_each_vector<R>(length, visit, i);
    };
    if (!job_.sums) return for_pieces_in_memory_order(write_piece);
    const int64_t row_bytes = share_.channels * lesser(job_.inner, kPiece) * kElementBytes;
    for_chunks_backwards(share_.begin(rows()), share_.end(rows()), ceil_div(kChunkBytes, row_bytes),
                         [&](int64_t begin, int64_t end)
                             BN_LAMBDA { for_pieces(begin, end, write_piece); });
  }

 private:
  static constexpr int64_t kElementBytes = sizeof(typename S::Element);
  static constexpr int64_t kRun = 64;  // pieces that are added up before moving to float64
  static constexpr int kUnroll = S::kVectorsPerLine;  // so that each turn prefetches one line
  static constexpr int64_t kAhead = 2048 / kElementBytes;

  BN_INLINE int64_t rows() const { return job_.outer * pieces_; }

  // Every column of a plane has the same.
  template <class Value>
  static BN_INLINE auto always(const Value& value) {
    return [value](int64_t) BN_LAMBDA { return value; };
  }

  // `ahead` is the distance to prefetch at. Near the end of a sample it points into the next one,
  // and after the last into the next tile.
  template <class Visit>
  BN_INLINE void for_pieces(int64_t begin, int64_t end, Visit visit) const {
    const int64_t inner = job_.inner, channels = job_.channels, group = share_.channels;
    const int64_t run = group * inner;
    for (int64_t row = begin, n = begin / pieces_, piece = begin % pieces_; row < end; ++row) {
      const int64_t start = piece * kPiece, length = lesser(kPiece, inner - start);
      const int64_t plane = n * channels + share_.c;
      const int64_t gap = (n + 1 < job_.outer ? channels - group : -n * channels) * inner;
      Place place{plane * inner + start, plane * words_ + start / kLanes<R>};
      for (int64_t g = 0; g < group; ++g, place.element += inner, place.word += words_) {
        const bool wraps = g * inner + start + length / 2 + kAhead >= run;
        visit(g, place, length, lesser(kAhead, run) + (wraps ? gap : 0));
      }
      if (++piece == pieces_) piece = 0, ++n;
    }
  }

  // With nothing summed, nothing is in cache, and one long run is the quickest way through memory.
  template <class Visit>
  BN_INLINE void for_pieces_in_memory_order(Visit visit) const {
    const int64_t inner = job_.inner, group = share_.channels;
    const int64_t first = share_.begin(rows() * group), end = share_.end(rows() * group);
    int64_t n = first / pieces_ / group, g = first / pieces_ % group;
    for (int64_t i = first, start = first % pieces_ * kPiece; i < end; ++i) {
      const int64_t plane = n * job_.channels + share_.c + g;
      visit(g, Place{plane * inner + start, plane * words_ + start / kLanes<R>},
            lesser(kPiece, inner - start), kAhead);
      if ((start += kPiece) < inner) continue;
      start = 0;
      if (++g == group) g = 0, ++n;
    }
  }

  static BN_INLINE Run sum_piece(const S& streams, Place place, int64_t length, int64_t ahead,
                                 Tile<R>& tile, int64_t g) {
    const V centre = broadcast(tile.centres.of[g]);
    if constexpr (S::kNeedsRamps) {
      const Ramp<V> ramp{broadcast(tile.ramps.gain.of[g]), broadcast(tile.ramps.shift.of[g])};
      Run run{};
      streams.sum_block(Block<1>{place, {}, length}, ahead, tile.staged, always(centre),
                        always(ramp), [&](int64_t, const Run& sums) BN_LAMBDA { run += sums; });
      return run;
    }
    // Several chains hide the latency of an add, and keep each run short.
    constexpr int kChains = kLanes<float> < 8 ? 4 : 2, kVectors = greater(kChains, kUnroll);
    Run sums[kChains] = {};
    int64_t i = 0;
    for (; (i + kVectors) * kLanes<R> <= length; i += kVectors) {
      BN_UNROLL
      for (int u = 0; u < kVectors; ++u) {
        if (u % kUnroll == 0) streams.prefetch(place.element + (i + u) * kLanes<R> + ahead, false);
        streams.sum(place, Whole<R>{(i + u) * kLanes<R>, i + u}, centre, sums[u % kChains]);
      }
    }
    streams.prefetch(place.element + i * kLanes<R> + ahead, false);
    BN_UNROLL
    for (int u = 1; u < kChains; ++u) sums[0] += sums[u];
    for_each_vector<R>(
        length, [&](auto span) BN_LAMBDA { streams.sum(place, span, centre, sums[0]); }, i);
    return sums[0];
  }

  const Job& job_;
  Share share_;
  bool bypass_;
  int64_t pieces_, words_;  // per plane
};

}  // namespace bn::cpu::BN_ISA
