// What happens to each element. V is a scalar on the GPU and a SIMD vector on the CPU.
#pragma once

#include "core/problem.h"

namespace bn {

// With d = x - centre and g = grad_output: the sums of d and d*d, or of d, g*d and g.
// The backward's sum of d measures what rounding the saved mean lost.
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

// Both directions write a linear function of x, and the backward's adds a multiple of g.
template <class V>
struct Line {
  V centre, slope, offset, gain;

  BN_INLINE V forward(V x) const { return slope * (x - centre) + offset; }
  BN_INLINE V backward(V x, V g) const { return gain * g + forward(x); }
};

// A result at or below this does not pass the ReLU: it is stored as zero. NaN passes, as in
// torch.relu, and with no ReLU everything does, because no value is at or below NaN.
template <class T>
BN_INLINE Real<T> relu_threshold(bool relu) {
  if (!relu) return __builtin_nanf("");
  if constexpr (std::is_class_v<T>) {
    return T::kRoundsToZero;
  } else {
    return 0;
  }
}

constexpr float kHalfRoundsToZero = 0x1p-25f, kBFloat16RoundsToZero = 0x1p-134f;

// Rounds the bits of a float that is not NaN to the nearest bfloat16, left in the upper half.
template <class Bits>
BN_INLINE Bits round_to_bfloat16(Bits bits) {
  return bits + 0x7fff + (bits >> 16 & 1);
}

}  // namespace bn
