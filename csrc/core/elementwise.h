// What happens to each element. V is a scalar on the GPU and a SIMD vector on the CPU.
#pragma once

#include "core/activations.h"

namespace bn {

// A channel's sums, with d = x - centre, and g as the gradient before any activation. The forward
// has Σd and Σd². The backward has Σd, Σg*d and Σg, where Σd gives the true mean, of which only a
// rounded copy was saved.
template <class V, bool Backward>
struct Sums {
  static constexpr int kCount = Backward ? 3 : 2;
  V of[kCount];

  BN_INLINE void include(V d, V g) {
    of[0] += d;
    if constexpr (Backward) {
      of[1] += g * d;
      of[2] += g;
    } else {
      of[1] += d * d;
    }
  }

  BN_INLINE void operator+=(const Sums& other) {
    BN_UNROLL
    for (int i = 0; i < kCount; ++i) of[i] += other.of[i];
  }
};

// What the writing pass applies to every element of a channel. Both directions write a linear
// function of d = x - centre, and the backward adds a multiple of g.
template <class V>
struct ScaleShift {
  V centre, scale, shift, grad_scale;

  BN_INLINE V forward(V x) const { return scale * (x - centre) + shift; }
  BN_INLINE V backward(V d, V g) const { return grad_scale * g + (scale * d + shift); }
};

// Gives the value that the forward applied the activation to, from the backward's d. The backward
// of a smooth activation needs that value for its derivative.
template <class V>
struct PreActivation {
  V scale, shift;

  BN_INLINE V at(V d) const { return scale * d + shift; }
};

// Rounds the bits of a float that is not NaN to the nearest bfloat16, left in the upper half.
template <class Bits>
BN_INLINE Bits round_to_bfloat16(Bits bits) {
  return bits + 0x7fff + (bits >> 16 & 1);
}

}  // namespace bn
