// Loads and stores of each element type, as vectors of its Real.
#pragma once

#include "cpu/simd.h"

namespace bn::cpu::BN_ISA {

struct Half {
  static constexpr float kRoundsToZero = kHalfRoundsToZero, kRoundsToSix = kHalfRoundsToSix;
  static BN_INLINE Vector<float> unpack(Shorts shorts) { return from_halves(shorts); }
  static BN_INLINE Shorts pack(Vector<float> values) { return to_halves(values); }

  uint16_t bits;
  BN_INLINE explicit Half(float value) : bits(pack(Vector<float>{value})[0]) {}
  BN_INLINE explicit operator float() const { return unpack(Shorts{bits})[0]; }
};

// `pack` has no test for NaN. It is right for any NaN whose lower half is zero: one that was loaded
// as bfloat16, made by arithmetic, or passed through `plain_nans`.
struct BFloat16 {
  static constexpr float kRoundsToZero = kBFloat16RoundsToZero, kRoundsToSix = kBFloat16RoundsToSix;
  static BN_INLINE Vector<float> unpack(Shorts shorts) {
    return Vector<float>(as_upper_halves(shorts));
  }
  static BN_INLINE Shorts pack(Vector<float> values) { return to_bfloat16s(values); }

  uint16_t bits;
  BN_INLINE explicit BFloat16(float value)
      : bits(value != value ? 0x7fc0 : round_to_bfloat16(load_as<uint32_t>(&value)) >> 16) {}
  BN_INLINE explicit operator float() const {
    const uint32_t word = uint32_t(bits) << 16;
    return load_as<float>(&word);
  }
};

BN_INLINE Vector<float> plain_nans(Vector<float> values) {
  return values == values ? values : broadcast(__builtin_nanf(""));
}

template <class T>
BN_INLINE Vector<Real<T>> load(const T* from) {
  if constexpr (sizeof(T) == 2) {
    return T::unpack(load_as<Shorts>(from));
  } else {
    return load_as<Vector<T>>(from);
  }
}

template <bool Bypasses = false, class T>
BN_INLINE void store(T* to, Vector<Real<T>> values) {
  if constexpr (sizeof(T) == 2) {
    store_as<Bypasses>(to, T::pack(values));
  } else {
    store_as<Bypasses>(to, values);
  }
}

// Two vectors' worth of adjacent elements, for code to which their order is nothing. bfloat16 is
// split into its even and its odd ones, so that a whole register is converted with no shuffle.
template <class T>
constexpr bool kSplits = std::is_same_v<T, BFloat16>;

template <class T>
BN_INLINE void load_pair(const T* from, Vector<Real<T>>* pair) {
  if constexpr (kSplits<T>) {
    const Words words = load_as<Words>(from);
    pair[0] = Vector<float>(words << 16);
    pair[1] = Vector<float>(words & 0xffff0000);
  } else {
    pair[0] = load(from);
    pair[1] = load(from + kLanes<Real<T>>);
  }
}

template <bool Bypasses, class T>
BN_INLINE void store_pair(T* to, const Vector<Real<T>>* pair) {
  if constexpr (kSplits<T>) {
    store_as<Bypasses>(to, to_bfloat16s(pair[0], pair[1]));
  } else {
    store<Bypasses>(to, pair[0]);
    store<Bypasses>(to + kLanes<Real<T>>, pair[1]);
  }
}

template <class T>
BN_INLINE void load_mask_of_pair(const uint8_t* mask, Flags<Real<T>>* pair) {
  using R = Real<T>;
  if constexpr (kSplits<T>) {
    const Words words = widen(load_as<Shorts>(mask));
    pair[0] = Flags<R>(words & 0xff);
    pair[1] = Flags<R>(words & 0xff00);
  } else {
    pair[0] = load_mask<R>(mask);
    pair[1] = load_mask<R>(mask + kLanes<R>);
  }
}

// Which of those elements each lane of one of the two vectors holds.
template <class T>
BN_INLINE Flags<Real<T>> places_in_pair(int vector) {
  const Flags<Real<T>> lanes = lane_numbers<Real<T>>();
  return kSplits<T> ? 2 * lanes + vector : lanes + vector * kLanes<Real<T>>;
}

// For a prefetch, which may lie outside the tensor.
template <class T>
BN_INLINE const void* address_of(const T* tensor, int64_t element) {
  return reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(tensor) + element * sizeof(T));
}

}  // namespace bn::cpu::BN_ISA
