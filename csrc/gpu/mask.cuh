// The small first launches of a call with a mask, which fill its Survey. Each block is one warp.
#pragma once

#include "gpu/team.cuh"

namespace bn::gpu {

// The position of element v of the vector that has this mark, or -1 if it is another plane's.
BN_DEVICE int64_t position_of(const Params& p, uint64_t mark, int v) {
  if (p.walk == Walk::kPlanes) return mark * p.vector + v;
  const bool is_ragged = p.walk == Walk::kRagged;
  const uint32_t start = is_ragged ? mark & (p.vector - 1) : 0;
  const uint64_t item = is_ragged ? p.by_vector(mark) : mark, row = p.by_width(item);
  const uint32_t j = uint32_t(item - row * p.width) * p.vector + v - start;
  if (is_ragged) return j < p.inner ? int64_t(row * p.inner + j) : -1;
  const uint32_t plane = p.by_inner(j);
  return (row * p.fold + p.by_group(plane)) * p.inner + (j - plane * p.inner);
}

template <class Weigh>
BN_DEVICE double weight_of(int64_t begin, int64_t end, int step, Weigh weigh) {
  int64_t weight = 0;
#pragma unroll 8
  for (int64_t i = begin; i < end; i += step) weight += weigh(i);
  return double(weight);
}

template <class Weigh>
BN_DEVICE double weight_over_lanes(int64_t begin, int64_t end, Weigh weigh) {
  const Sums<double, false> own{{weight_of(begin + threadIdx.x, end, kLanes, weigh), 0}};
  return sum_over_lanes(own, kLanes).of[0];
}

// Counting the weights from `begin`, the item that holds the unit of this rank. What came before
// that item is taken off the rank. If there is no such unit it returns `begin`.
template <class Weigh>
BN_DEVICE int64_t holder_of(double& rank, int64_t begin, int64_t end, Weigh weigh) {
  BN_NO_UNROLL
  while (end - begin > 1) {
    const int64_t each = ceil_div(end - begin, kLanes), first = begin + threadIdx.x * each;
    const double own = weight_of(first, lesser(end, first + each), 1, weigh);
    double before = 0, together = own;
    BN_UNROLL
    for (int distance = 1; distance < kLanes; distance *= 2) {
      const double other = shuffle_xor(together, distance);
      before += threadIdx.x & distance ? other : 0, together += other;
    }
    const bool holds = before <= rank && rank < before + own;
    const auto holder = sum_over_lanes(
        Sums<double, false>{{holds ? double(first - begin) : 0, holds ? before : 0}}, kLanes);
    begin += int64_t(holder.of[0]), end = lesser(end, begin + each), rank -= holder.of[1];
  }
  return begin;
}

// Lays out the marks, and counts each chunk's real positions.
__global__ void batch_norm_marks(const BN_GRID_CONSTANT Params p) {
  Survey* const survey = survey_of(p.job);
  BN_NO_UNROLL
  for (int64_t mark = blockIdx.x * kLanes + threadIdx.x; mark < p.marks;
       mark += p.chunks * kLanes) {
    unsigned bits = 0;
    BN_UNROLL
    for (int v = 0; v < 8; ++v) {
      const int64_t at = v < p.vector ? position_of(p, mark, v) : -1;
      bits |= unsigned(at >= 0 && p.job.mask[at]) << v;
    }
    marks_of(p.job)[mark] = uint8_t(bits);
  }
  if (!needs_count(p.job)) return;
  const int64_t begin = blockIdx.x * p.chunk, end = lesser(begin + p.chunk, p.job.positions());
  const double count =
      weight_over_lanes(begin, end, [&](int64_t at) { return p.job.mask[at] != 0; });
  if (threadIdx.x == 0) survey->real_in_chunk[blockIdx.x] = int64_t(count);
}

// Adds up those counts. In a forward, each block also gathers one sample of every pivot.
__global__ void batch_norm_survey(const BN_GRID_CONSTANT Params p) {
  Survey* const survey = survey_of(p.job);
  const auto real_in = [&](int64_t chunk) { return survey->real_in_chunk[chunk]; };
  const double count = weight_over_lanes(0, p.chunks, real_in);
  if (blockIdx.x == 0 && threadIdx.x == 0) survey->tally = tally_for(count);
  if (p.job.backward) return;
  double rank = double(rank_of_sample(blockIdx.x, count));
  const int64_t begin = holder_of(rank, 0, p.chunks, real_in) * p.chunk;
  const int64_t position = holder_of(rank, begin, lesser(begin + p.chunk, p.job.positions()),
                                     [&](int64_t at) { return p.job.mask[at] != 0; });
  const auto gather = [&](auto zero) BN_LAMBDA {
    using Bits = decltype(zero);
    const Bits* const from = in_global<const Bits>(p.job.x) + p.job.element_at(position);
    Bits* const to = in_global<Bits>(gathered_samples(p)) + blockIdx.x * p.job.channels;
#pragma unroll 4
    for (int64_t c = threadIdx.x; c < p.job.channels; c += kLanes) {
      to[c] = count > 0 ? from[c * p.job.inner] : zero;
    }
  };
  const int64_t size = size_of(p.job.element);
  size == 2 ? gather(uint16_t{}) : size == 4 ? gather(uint32_t{}) : gather(uint64_t{});
}

}  // namespace bn::gpu
