// Several channels' values in one register, with the arithmetic that core/channel.h does on one.
// A layer with small planes would otherwise spend longer on its channels than on its elements.
#pragma once

#include "core/channel.h"
#include "cpu/elements.h"

namespace bn::cpu::BN_ISA {

constexpr int kPacked = kLanes<double>;

template <class E>
struct Pack {
  using Lanes = typename VectorOf<E, kPacked>::Type;
  Lanes of;

  Pack() = default;
  BN_INLINE Pack(Lanes lanes) : of(lanes) {}
  BN_INLINE Pack(double value) : of(E(value) - Lanes{}) {}
  template <class Other>
  BN_INLINE Pack(Pack<Other> other) : of(__builtin_convertvector(other.of, Lanes)) {}
};

// As with scalars, a float beside a double is widened. A plain number takes the pack's type.
#define BN_PACKED(op)                                                                \
  template <class A, class B>                                                        \
  BN_INLINE auto operator op(Pack<A> a, Pack<B> b) {                                 \
    using Both = Pack<std::common_type_t<A, B>>;                                     \
    return Both(Both(a).of op Both(b).of);                                           \
  }                                                                                  \
  BN_INLINE Pack<double> operator op(Pack<double> a, double b) { return a.of op b; } \
  BN_INLINE Pack<double> operator op(double a, Pack<double> b) { return a op b.of; }
BN_PACKED(+)
BN_PACKED(-)
BN_PACKED(*)
#undef BN_PACKED

BN_INLINE Pack<double> operator-(Pack<double> a) { return -a.of; }
BN_INLINE Pack<double> at_least_zero(Pack<double> a) { return greater(a.of, Pack<double>(0).of); }

template <class E>
BN_INLINE auto is_finite(Pack<E> a) {
  return (a.of < E(INFINITY)) & (-a.of < E(INFINITY));
}

template <class E>
BN_INLINE Pack<E> at_most_in_size(Pack<E> a, double limit) {
  return lesser(greater(a.of, Pack<E>(-limit).of), Pack<E>(limit).of);
}

template <class Lanes, class E>
BN_INLINE Pack<E> chosen(Lanes is_first, Pack<E> first, Pack<E> second) {
  return is_first ? first.of : second.of;
}

BN_INLINE Pack<double> inverse_root(Pack<double> a) { return 1 / square_roots(a.of); }

using bn::load_at, bn::store_at;  // for single channels

// Channels [c, c + count), of which a pack holds at most kPacked.
struct Packed {
  int64_t c;
  int count;
};

template <class E>
BN_INLINE Pack<E> load_at(const E* array, Packed at) {
  return load_first<typename Pack<E>::Lanes>(array + at.c, at.count);
}

template <class E>
BN_INLINE void store_at(E* array, Packed at, Pack<E> values) {
  store_first(array + at.c, values.of, at.count);
}

template <class T>
BN_INLINE bool is_array_of_reals(const PerChannel& values) {
  return values.stride == 1 && bool(values.is_float32) == std::is_same_v<Real<T>, float>;
}

template <class T>
__attribute__((noinline)) Pack<Real<T>> read_singly(const PerChannel& values, Packed at) {
  Pack<Real<T>> pack(0);
  for (int i = 0; i < at.count; ++i) pack.of[i] = bn::read<T>(values, at.c + i);
  return pack;
}

template <class T>
__attribute__((noinline)) void write_singly(const PerChannel& values, Packed at,
                                            Pack<Real<T>> pack) {
  for (int i = 0; i < at.count; ++i) bn::write<T>(values, at.c + i, pack.of[i]);
}

template <class T>
BN_INLINE Pack<Real<T>> read(const PerChannel& values, Packed at, Real<T> if_absent = 0) {
  if (!values.data) return if_absent;
  if (!is_array_of_reals<T>(values)) return read_singly<T>(values, at);
  return load_at(static_cast<const Real<T>*>(values.data), at);
}

template <class T>
BN_INLINE void write(const PerChannel& values, Packed at, Pack<Real<T>> pack) {
  if (!values.data) return;
  if (!is_array_of_reals<T>(values)) return write_singly<T>(values, at, pack);
  store_at(static_cast<Real<T>*>(values.data), at, pack);
}

}  // namespace bn::cpu::BN_ISA

template <class R>
struct bn::Precisions<R, bn::cpu::BN_ISA::Pack<double>> {
  using Rounded = cpu::BN_ISA::Pack<R>;
  using Scalar = double;
};
