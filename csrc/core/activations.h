// One functor for each activation, with the name that bnkernels/_activations.py gives it. z is the
// value before the activation and g the gradient after it, as scalars or as SIMD vectors.
//
// At the kinks, and for NaN and infinities, each gives what torch 2.16 does on the CPU. Each must
// map zero to zero, since padding is zeroed before the activation.
#pragma once

#include "core/maths.h"

namespace bn {

// A piecewise-linear activation either passes z on unchanged, or "stops" it: clamps it or scales
// it. The forward saves which of the two happened, as one bit for each element. torch decides after
// rounding z to the tensor's type T, so these limits allow for that rounding.

constexpr float kHalfRoundsToZero = 0x1p-25f, kBFloat16RoundsToZero = 0x1p-134f;
constexpr float kHalfRoundsToSix = 6 - 0x1p-9f, kBFloat16RoundsToSix = 6 - 0x1p-6f;

template <class T, bool IsRounded = std::is_class_v<T>>
struct Rounding {
  static constexpr float kToZero = 0, kToSix = 6;
};

template <class T>
struct Rounding<T, true> {
  static constexpr float kToZero = T::kRoundsToZero, kToSix = T::kRoundsToSix;
};

struct Relu {
  static constexpr const char* kName = "relu";
  template <class T, class V>
  static BN_INLINE auto stops(V z) {
    return z <= all<V>(Rounding<T>::kToZero);
  }
  template <class V>
  static BN_INLINE V stopped_value(V, V) {
    return V{};
  }
  template <class V>
  static BN_INLINE V stopped_gradient(V, V) {
    return V{};
  }
};

struct Relu6 : Relu {
  static constexpr const char* kName = "relu6";
  template <class T, class V>
  static BN_INLINE auto stops(V z) {
    return !((z > all<V>(Rounding<T>::kToZero)) & (z < all<V>(Rounding<T>::kToSix)));
  }
  template <class V>
  static BN_INLINE V stopped_value(V z, V) {
    return clamped(z, 0, 6);
  }
};

struct LeakyRelu {
  static constexpr const char* kName = "leaky_relu";
  template <class T, class V>
  static BN_INLINE auto stops(V z) {
    return !(z > all<V>(Rounding<T>::kToZero));
  }
  template <class V>
  static BN_INLINE V stopped_value(V z, V slope) {
    return z * slope;
  }
  template <class V>
  static BN_INLINE V stopped_gradient(V g, V slope) {
    return g * slope;
  }
};

// A smooth activation saves nothing for each element: its backward works z out again from the
// input. With `Rough`, its value is only as accurate as a 2-byte output needs. Its gradient is
// always accurate, because that goes into float32 sums.

struct Hardswish {
  static constexpr const char* kName = "hardswish";
  template <bool Rough = false, class V>
  static BN_INLINE V value(V z) {
    return z * (clamped(z + 3, 0, 6) * all<V>(1.0 / 6));
  }
  template <bool Rough = false, class V>
  static BN_INLINE V gradient(V z, V g) {
    return z <= -3 ? V{} : z >= 3 ? g : g * polynomial(z, 0.5, 1.0 / 3);
  }
};

struct Silu {
  static constexpr const char* kName = "silu";
  template <bool Rough = false, class V>
  static BN_INLINE V value(V z) {
    return times_sigmoid_from<Rough>(z, z * all<V>(-kLog2E));
  }
  template <bool Rough = false, class V>
  static BN_INLINE V gradient(V z, V g) {
    const V s = sigmoid_from(z * all<V>(-kLog2E));
    return g * s * (1 + z * (1 - s));
  }
};

// z times the normal distribution's mass below it. Both formulas are for -|z|, and are reflected.
struct Gelu {
  static constexpr const char* kName = "gelu";
  // The constant is log2(√2π).
  template <bool Rough = false, class V>
  static BN_INLINE V density(V z) {
    return power_of_two<Rough>(z * all<V>(-kLog2E / 2) * z - all<V>(1.3257480647361594));
  }
  template <bool Rough = false, class V>
  static BN_INLINE V value(V z) {
    const V tail = density<Rough>(z) * mills_ratio<Rough>(magnitude(z));
    return z * (z < 0 ? tail : 1 - tail);
  }
  template <bool Rough = false, class V>
  static BN_INLINE V gradient(V z, V g) {
    const V below = g * density(z) * mills_ratio_less_size<Rough>(magnitude(z));
    return z < 0 ? below : g - below;
  }
};

// (1 + tanh(u)) / 2 is the sigmoid of 2u, which here is kLinear * z + kCubic * z³.
struct GeluTanh {
  static constexpr const char* kName = "gelu_tanh";
  static constexpr double kLinear = 1.5957691216057307, kCubic = 0.044715 * kLinear;
  template <class V>
  static BN_INLINE V exponent(V z) {
    return z * polynomial(z * z, -kLinear * kLog2E, -kCubic * kLog2E);
  }
  template <bool Rough = false, class V>
  static BN_INLINE V value(V z) {
    return times_sigmoid_from<Rough>(z, exponent(z));
  }
  // Long before z² reaches its limit, s is 0 or 1. Without one it would overflow, and give NaN.
  template <bool Rough = false, class V>
  static BN_INLINE V gradient(V z, V g) {
    const V s = sigmoid_from(exponent(z)), square = lesser(z * z, limit<V>(1000));
    return g * (s + (s - s * s) * z * polynomial(square, kLinear, 3 * kCubic));
  }
};

// With e = exp(z) and n = e * (e + 2), tanh(softplus(z)) is n / (n + 2).
struct Mish {
  static constexpr const char* kName = "mish";
  // It stops growing where that ratio has long been 1, and n is still finite.
  template <bool Rough = false, class V>
  static BN_INLINE V exponential(V z) {
    return power_of_two<Rough>(lesser(z * all<V>(kLog2E), limit<V>(kIsDouble<V> ? 300 : 40)));
  }
  template <bool Rough = false, class V>
  static BN_INLINE V value(V z) {
    const V e = exponential<Rough>(z), n = e * (e + 2);
    return z * (n * reciprocal(n + 2));
  }
  // Nothing is subtracted, so the negative tail keeps its digits. For a large z, r * r is 0.
  template <bool Rough = false, class V>
  static BN_INLINE V gradient(V z, V g) {
    const V e = exponential(z), m = e * e + e, n = m + e, r = reciprocal(n + 2);
    return g * (n * r + z * (4 * m * (r * r)));
  }
};

// Activations are numbered from 1, through both families. 0 is none.
template <int First, class... Members>
struct Family {
  static constexpr int kFirst = First, kEnd = First + sizeof...(Members);

  static BN_INLINE constexpr bool has(int number) { return kFirst <= number && number < kEnd; }

  // Calls `visit` with the functor of that number, or else with the last.
  template <class Visit>
  static BN_INLINE auto with(int number, Visit visit) {
    return from<First, Members...>(number, visit);
  }

 private:
  template <int Number, class Member, class... Rest, class Visit>
  static BN_INLINE auto from(int number, Visit visit) {
    if constexpr (sizeof...(Rest) == 0) {
      return visit(Member{});
    } else {
      if (number == Number) return visit(Member{});
      return from<Number + 1, Rest...>(number, visit);
    }
  }
};

using PiecewiseLinear = Family<1, Relu, Relu6, LeakyRelu>;
// The costliest come first, where choosing them takes the fewest tests.
using Smooth = Family<PiecewiseLinear::kEnd, Gelu, Mish, Silu, GeluTanh, Hardswish>;
constexpr int kReluNumber = PiecewiseLinear::kFirst;
// The ReLU has an epilogue of its own.
constexpr bool needs_any_epilogue(int activation) { return activation > kReluNumber; }

template <class R>
BN_INLINE R negative_slope_of(const Call& call) {
  return sizeof(R) == 8 ? R(call.negative_slope) : R(call.rounded_slope);
}

}  // namespace bn
