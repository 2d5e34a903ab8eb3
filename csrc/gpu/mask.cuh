// The two small kernels that run before the main one when a call has a padding mask. The first
// packs the mask into bits, with one byte for each vector that the main kernel reads. The second
// counts the real positions. Both fill a MaskSummary, and each of their blocks is one warp.
#pragma once

#include "gpu/coordinates.cuh"

namespace bn::gpu {

// The position of element v of the vector that has this packed byte, or -1 if that element belongs
// to another plane.
BN_DEVICE int64_t position_of(const Params& p, uint64_t packed_at, int v) {
  if (p.pattern == Pattern::kPlanes) return packed_at * p.vector + v;
  const bool is_ragged = p.pattern == Pattern::kRagged;
  const uint32_t start = is_ragged ? packed_at & (p.vector - 1) : 0;
  const uint64_t item = is_ragged ? p.by_vector(packed_at) : packed_at, row = p.by_width(item);
  const uint32_t j = uint32_t(item - row * p.width) * p.vector + v - start;
  if (is_ragged) return j < p.inner ? int64_t(row * p.inner + j) : -1;
  const uint32_t plane = p.by_inner(j);
  return (row * p.merged_rows + p.by_tile_channels(plane)) * p.inner + (j - plane * p.inner);
}

// Bit v of a packed byte says whether element v of its vector is real.
BN_DEVICE unsigned bits_by_element(const Params& p, int64_t packed_at) {
  unsigned bits = 0;
  BN_UNROLL
  for (int v = 0; v < 8; ++v) {
    const int64_t at = v < p.vector ? position_of(p, packed_at, v) : -1;
    bits |= unsigned(at >= 0 && p.job.mask[at]) << v;
  }
  return bits;
}

// The same with less work, for channels-last rows that were merged. A position's channels are
// adjacent, and there are at least two, so a vector touches at most four positions.
BN_DEVICE unsigned bits_by_position(const Params& p, int64_t packed_at) {
  const int64_t element = packed_at * p.vector, first = p.by_tile_channels(uint64_t(element));
  unsigned bits = 0;
  BN_UNROLL
  for (int i = 0; i < 4; ++i) {
    const int v =
        int(first * p.tile_channels - element) + i * p.tile_channels;  // where that position starts
    const unsigned from_there = 0xffu << greater(lesser(v, 8), 0);
    bits = v < p.vector && p.job.mask[first + i] ? bits | from_there : bits & ~from_there;
  }
  return bits;
}

// A thread loads the mask for several bytes before it stores any, so that it waits for memory once.
template <class Bits>
BN_DEVICE void pack_mask(const Params& p, Bits bits_of) {
  constexpr int kAtOnce = 4;
  const int64_t threads = p.chunks * kLanes;
  BN_NO_UNROLL
  for (int64_t packed_at = blockIdx.x * kLanes + threadIdx.x; packed_at < p.packed_bytes;
       packed_at += kAtOnce * threads) {
    unsigned bits[kAtOnce];
    BN_UNROLL
    for (int k = 0; k < kAtOnce; ++k) {
      bits[k] = packed_at + k * threads < p.packed_bytes ? bits_of(packed_at + k * threads) : 0;
    }
    BN_UNROLL
    for (int k = 0; k < kAtOnce; ++k) {
      if (packed_at + k * threads < p.packed_bytes)
        packed_mask_of(p.job)[packed_at + k * threads] = uint8_t(bits[k]);
    }
  }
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

// A search by one warp. Each item in [begin, end) stands for `weigh(item)` real positions. Returns
// the item that holds position number `rank`, and makes `rank` relative to that item. If there is
// no such position it returns `begin`.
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
      before += threadIdx.x & distance ? other : 0;
      together += other;
    }
    const bool holds = before <= rank && rank < before + own;
    const auto holder = sum_over_lanes(
        Sums<double, false>{{holds ? double(first - begin) : 0, holds ? before : 0}}, kLanes);
    begin += int64_t(holder.of[0]);
    end = lesser(end, begin + each);
    rank -= holder.of[1];
  }
  return begin;
}

// Packs the mask, and counts the real positions in each chunk of it.
__global__ void batch_norm_pack_mask(const BN_GRID_CONSTANT Params p) {
  MaskSummary* const summary = summary_of(p.job);
  if (packs_a_byte_per_position(p)) {
    pack_mask(p, [&](int64_t packed_at) BN_LAMBDA { return p.job.mask[packed_at] ? 0xffu : 0; });
  } else if (p.pattern == Pattern::kColumns && p.inner == 1 && p.tile_channels > 1) {
    pack_mask(p, [&](int64_t packed_at) BN_LAMBDA { return bits_by_position(p, packed_at); });
  } else {
    pack_mask(p, [&](int64_t packed_at) BN_LAMBDA { return bits_by_element(p, packed_at); });
  }
  if (!needs_count(p.job)) return;
  const int64_t begin = blockIdx.x * p.chunk, end = lesser(begin + p.chunk, p.job.positions());
  const double count =
      weight_over_lanes(begin, end, [&](int64_t at) { return p.job.mask[at] != 0; });
  if (threadIdx.x == 0) summary->real_in_chunk[blockIdx.x] = int64_t(count);
}

// Adds up those counts. In a forward, each block also finds one of the pivot's samples, and gathers
// it for a share of the channels.
__global__ void batch_norm_summarise_mask(const BN_GRID_CONSTANT Params p) {
  MaskSummary* const summary = summary_of(p.job);
  const auto real_in = [&](int64_t chunk) { return summary->real_in_chunk[chunk]; };
  const double count = weight_over_lanes(0, p.chunks, real_in);
  if (blockIdx.x == 0 && threadIdx.x == 0) summary->count = count_for(count);
  if (p.job.backward) return;
  const int sample = blockIdx.x % kSamples, share = blockIdx.x / kSamples;
  double rank = double(rank_of_sample(sample, count));
  const int64_t begin = holder_of(rank, 0, p.chunks, real_in) * p.chunk;
  const int64_t position = holder_of(rank, begin, lesser(begin + p.chunk, p.job.positions()),
                                     [&](int64_t at) { return p.job.mask[at] != 0; });
  const auto gather = [&](auto zero) BN_LAMBDA {
    using Bits = decltype(zero);
    const Bits* const from = in_global<const Bits>(p.job.x) + p.job.element_at(position);
    Bits* const to = in_global<Bits>(gathered_samples(p)) + sample * p.job.channels;
    const int64_t threads = gridDim.x / kSamples * kLanes;
    BN_NO_UNROLL
    for (int64_t c = share * kLanes + threadIdx.x; c < p.job.channels; c += threads) {
      to[c] = count > 0 ? from[c * p.job.inner] : zero;
    }
  };
  const int64_t size = size_of(p.job.element);
  size == 2 ? gather(uint16_t{}) : size == 4 ? gather(uint32_t{}) : gather(uint64_t{});
}

}  // namespace bn::gpu
