// Where a block and a thread stand in a launch, and how a warp adds up its threads' values.
#pragma once

#include "gpu/params.cuh"

namespace bn::gpu {

// Which segment a block works on, the first of its tiles, and which split of those tiles it takes.
// This is worked out again wherever it is needed, since registers are scarce.
struct BlockCoord {
  int segment, first_tile, split;

  BN_DEVICE explicit BlockCoord(const Params& p) {
    // A second launch takes the blocks in reverse, to start on the data that is still in L2.
    const uint32_t block = p.sums ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
    const uint32_t owner = p.by_splits(block);
    split = block - owner * p.splits;
    segment = p.by_concurrent_tiles(owner);
    first_tile = owner - segment * p.concurrent_tiles;
  }
};

// A thread's part in the work for each channel. `lanes` adjacent threads add up the sums of one
// channel of the tile. The first of them `owns` the channel, and applies its formulas.
struct ThreadCoord {
  int channel, c, lane;  // the channel within the tile, and within the tensor
  bool present, owns;

  BN_DEVICE ThreadCoord(const Params& p, int tile) {
    channel = p.by_lanes(uint32_t(threadIdx.x));
    lane = threadIdx.x & (p.lanes - 1);
    c = tile * p.tile_channels + channel;
    present = channel < p.tile_channels && c < int(p.job.channels);
    owns = present && lane == 0;
  }
};

// Adds up each run of `lanes` threads, a power of two. Every thread of the warp must call this.
template <class S>
BN_DEVICE S sum_over_lanes(S sums, int lanes) {
  BN_UNROLL
  for (int distance = kLanes / 2; distance; distance /= 2) {
    if (distance >= lanes) continue;
    BN_UNROLL
    for (int i = 0; i < S::kCount; ++i) sums.of[i] += shuffle_xor(sums.of[i], distance);
  }
  return sums;
}

}  // namespace bn::gpu
