// How threads, and then blocks, add up their sums. The order is fixed, so the bits are too.
#pragma once

#include "gpu/params.cuh"

namespace bn::gpu {

// A block's place in the launch. It is worked out where it is needed, since registers are scarce.
struct Post {
  int segment, first_tile, rank;

  BN_DEVICE explicit Post(const Params& p) {
    // A second launch starts where the first ended, on the data that is still in L2.
    const uint32_t block = p.sums ? blockIdx.x : gridDim.x - 1 - blockIdx.x;
    const uint32_t team = p.by_team(block);
    rank = block - team * p.team, segment = p.by_teams(team), first_tile = team - segment * p.teams;
  }
};

// `lanes` adjacent threads add up each channel of a tile, and the first of them owns it.
struct Seat {
  int channel, c, lane;  // the channel within the tile, and within the tensor
  bool present, owns;

  BN_DEVICE Seat(const Params& p, int tile) {
    channel = p.by_lanes(uint32_t(threadIdx.x)), lane = threadIdx.x & (p.lanes - 1);
    c = tile * p.group + channel;
    present = channel < p.group && c < int(p.job.channels), owns = present && lane == 0;
  }
};

// Every thread of the warp must call this. `lanes` is a power of two.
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

// In a cooperative launch, waits for every block. Otherwise the end of a launch has done that.
BN_DEVICE void meet([[maybe_unused]] const Params& p) {
  if constexpr (kGridBarrier) {
    if (p.meets) grid_barrier();
  }
}

// The partial sums of a tile, in global memory. A grid barrier or the end of a launch comes
// between `publish` and `gather`.
template <class S>
class Team {
 public:
  BN_DEVICE Team(const Params& p, int segment, int tile, const Seat& seat)
      : p_(p),
        seat_(seat),
        first_((size_t(segment) * p.tiles + tile) * p.team * p.group + seat.channel) {}

  BN_DEVICE void publish(int rank, const S& sums) const { *partial(rank) = sums; }

  BN_DEVICE S gather() const {
    S sums{};
    BN_NO_UNROLL
    for (int first = seat_.lane; seat_.present && first < p_.team; first += kAtOnce * p_.lanes) {
      S theirs[kAtOnce];
      BN_UNROLL
      for (int k = 0; k < kAtOnce; ++k) {
        const int rank = first + k * p_.lanes;
        BN_UNROLL
        for (int i = 0; i < S::kCount; ++i) {
          theirs[k].of[i] = rank < p_.team ? load_from_team(&partial(rank)->of[i]) : 0;
        }
      }
      BN_UNROLL
      for (int k = 0; k < kAtOnce; ++k) sums += theirs[k];
    }
    return sum_over_lanes(sums, p_.lanes);
  }

 private:
  // Members whose sums a thread loads in one round trip to memory. The dispatcher counts on it.
  static constexpr int kAtOnce = 32 / sizeof(S::of[0]);

  BN_DEVICE S* partial(int rank) const {
    return in_global<S>(p_.job.workspace) + first_ + rank * p_.group;
  }

  const Params& p_;
  Seat seat_;
  size_t first_;
};

}  // namespace bn::gpu
