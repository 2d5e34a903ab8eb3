// The SIMD type, over the compiler's vector extensions. This is the only file with intrinsics, and
// it uses them only where the extensions compile badly: 2-byte elements, lane masks, roots,
// and stores that bypass the cache.
#pragma once

#ifdef __AVX2__
// GCC 12 warns about the deliberately undefined values in its own header.
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wuninitialized"
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <immintrin.h>
#pragma GCC diagnostic pop
#endif

#include "core/elementwise.h"
#include "cpu/plan.h"

namespace bn::cpu::BN_ISA {

// A loop that is always unrolled.
#define BN_EACH(i, count) BN_UNROLL for (int i = 0; i < (count); ++i)

constexpr int kBytes = vector_bytes(Isa::BN_ISA_ID);

template <class E, int Lanes>
struct VectorOf {
  typedef E Type __attribute__((vector_size(sizeof(E) * Lanes)));
};

template <class R>
constexpr int kLanes = kBytes / sizeof(R);
template <class R>
using Vector = typename VectorOf<R, kLanes<R>>::Type;
template <class R>
using Flags = decltype(Vector<R>{} < Vector<R>{});  // all ones or all zeros in each lane
using Words = VectorOf<uint32_t, kLanes<float>>::Type;
using Shorts = VectorOf<uint16_t, kLanes<float>>::Type;

template <class To>
BN_INLINE To load_as(const void* from) {
  To to;
  __builtin_memcpy(&to, from, sizeof to);
  return to;
}

template <class R>
BN_INLINE Vector<R> broadcast(R value) {
  return value - Vector<R>{};
}

BN_INLINE Words widen(Shorts shorts) {
#if BN_ISA_BITS == 512
  return Words(_mm512_cvtepu16_epi32(__m256i(shorts)));
#elif BN_ISA_BITS == 256
  return Words(_mm256_cvtepu16_epi32(__m128i(shorts)));
#else
  return __builtin_convertvector(shorts, Words);
#endif
}

BN_INLINE Words as_upper_halves(Shorts shorts) {
#if BN_ISA_BITS == 256
  // Loading fills both halves of a register at no cost, so one shuffle within each does the rest.
  const __m256i order = _mm256_setr_epi32(0x01008080, 0x03028080, 0x05048080, 0x07068080,
                                          0x09088080, 0x0b0a8080, 0x0d0c8080, 0x0f0e8080);
  return Words(_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(__m128i(shorts)), order));
#else
  return widen(shorts) << 16;
#endif
}

BN_INLINE Shorts upper_halves(Words words) {
#if BN_ISA_BITS == 512
  using Halves = VectorOf<uint16_t, 32>::Type;
  constexpr Halves kOdd = {1, 3, 5, 7, 9, 11, 13, 15, 17, 19, 21, 23, 25, 27, 29, 31};
  return Shorts(_mm512_castsi512_si256(_mm512_permutexvar_epi16(__m512i(kOdd), __m512i(words))));
#elif BN_ISA_BITS == 256
  const __m256i order = _mm256_set1_epi64x(0x0f0e0b0a07060302);
  const __m256i picked = _mm256_shuffle_epi8(__m256i(words), order);
  return Shorts(
      _mm_blend_epi32(_mm256_castsi256_si128(picked), _mm256_extracti128_si256(picked, 1), 12));
#else
  return __builtin_convertvector(words >> 16, Shorts);
#endif
}

#if BN_ISA_BITS == 512
// Whether the processor can round these to bfloat16 by itself. It would flush a subnormal to zero.
BN_INLINE bool rounds_itself(Vector<float> first, Vector<float> second) {
  constexpr int kSubnormal = 0x20;
  return __builtin_cpu_supports("avx512bf16") &&
         _kortestz_mask16_u8(_mm512_fpclass_ps_mask(first, kSubnormal),
                             _mm512_fpclass_ps_mask(second, kSubnormal));
}
#endif

BN_INLINE Shorts to_bfloat16s(Vector<float> values) {
#if BN_ISA_BITS == 512
  if (Shorts shorts; rounds_itself(values, values)) {
    asm volatile("vcvtneps2bf16 %1, %0" : "=v"(shorts) : "v"(values));
    return shorts;
  }
#endif
  return upper_halves(round_to_bfloat16(Words(values)));
}

// Each word gets one of `even` as its lower half, and one of `odd` as its upper.
BN_INLINE Words to_bfloat16s(Vector<float> even, Vector<float> odd) {
  const Words a = Words(even), b = Words(odd);
#if BN_ISA_BITS == 512
  if (__m512i both; rounds_itself(even, odd)) {
    asm volatile("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(even), "v"(odd));
    constexpr Words kLanesInTurn =
        Words{0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15} * 0x10001 + 0x100000;
    return Words(_mm512_permutexvar_epi16(__m512i(kLanesInTurn), both));
  }
#elif BN_ISA_BITS == 256
  using Halves = VectorOf<uint16_t, 16>::Type;
  const Halves upper = Halves(_mm256_blend_epi16(__m256i(a >> 16), __m256i(b), 0xaa));
  const __m256i lower = _mm256_blend_epi16(__m256i(a), __m256i(b << 16), 0xaa);
  // The average's top bit is the carry of round_to_bfloat16.
  return Words(upper + (Halves(_mm256_avg_epu16(lower, __m256i((upper & 1) + 0x7ffe))) >> 15));
#endif
  return round_to_bfloat16(a) >> 16 | (round_to_bfloat16(b) & 0xffff0000);
}

BN_INLINE Vector<float> from_halves(Shorts halves) {
#if BN_ISA_BITS == 512
  return _mm512_cvtph_ps(__m256i(halves));
#elif BN_ISA_BITS == 256
  return _mm256_cvtph_ps(__m128i(halves));
#else
  const Words bits = widen(halves), size = bits & 0x7fff;
  const Words subnormal = Words(Vector<float>(size + 0x3f000000) - 0.5f);
  const Words other = (size << 13) + (size < 0x7c00 ? 0x38000000u : 0x70000000u);
  return Vector<float>((size < 0x400 ? subnormal : other) | (bits & 0x8000) << 16);
#endif
}

BN_INLINE Shorts to_halves(Vector<float> values) {
#if BN_ISA_BITS == 512
  return Shorts(_mm512_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT));
#elif BN_ISA_BITS == 256
  __m128i halves = _mm256_cvtps_ph(values, _MM_FROUND_TO_NEAREST_INT);
  asm("" : "+x"(halves));  // Zen is slow at converting straight into memory
  return Shorts(halves);
#else
  const Words bits = Words(values), size = bits & 0x7fffffff;
  const Words subnormal = Words(Vector<float>(size) + 0.5f) - 0x3f000000;  // the add rounds
  const Words normal = (size - 0x38000000 + 0xfff + (size >> 13 & 1)) >> 13;
  const Words special = size > 0x7f800000 ? Words{} + 0x7e00 : Words{} + 0x7c00;
  const Words half = size < 0x38800000 ? subnormal : size < 0x47800000 ? normal : special;
  return __builtin_convertvector(half | (bits >> 16 & 0x8000), Shorts);
#endif
}

BN_INLINE Vector<double> square_roots(Vector<double> values) {
#if BN_ISA_BITS == 512
  return _mm512_sqrt_pd(values);
#elif BN_ISA_BITS == 256
  return _mm256_sqrt_pd(values);
#else
  return Vector<double>{__builtin_sqrt(values[0]), __builtin_sqrt(values[1])};
#endif
}

// The first `count` elements as a vector V, with zeros after them. Nothing beyond them is touched.
template <class V, class E>
BN_INLINE V load_first(const E* from, int count) {
  if (count * sizeof(E) == sizeof(V)) return load_as<V>(from);
#if BN_ISA_BITS == 512
  const __m512i bytes = _mm512_maskz_loadu_epi8((uint64_t(1) << count * sizeof(E)) - 1, from);
  return load_as<V>(&bytes);
#else
  V values{};
  __builtin_memcpy(&values, from, count * sizeof(E));
  return values;
#endif
}

template <class V, class E>
BN_INLINE void store_first(E* to, V values, int count) {
  if (count * sizeof(E) == sizeof(V)) return void(__builtin_memcpy(to, &values, sizeof values));
  __builtin_memcpy(to, &values, count * sizeof(E));
}

// The sum of the lanes, as a tree in double precision.
template <class R>
BN_INLINE double sum_of_lanes(Vector<R> values) {
  Vector<double> wide;
  if constexpr (sizeof(R) == 8) {
    wide = values;
  } else {
    struct Halves {
      typename VectorOf<R, kLanes<double>>::Type low, high;
    };
    const auto [low, high] = load_as<Halves>(&values);
    wide = __builtin_convertvector(low, Vector<double>) +
           __builtin_convertvector(high, Vector<double>);
  }
#if BN_ISA_BITS == 512
  return _mm512_reduce_add_pd(wide);
#elif BN_ISA_BITS == 256
  return (wide[0] + wide[2]) + (wide[1] + wide[3]);
#else
  return wide[0] + wide[1];
#endif
}

// A store that bypasses the cache does not first read its line. It must be aligned, and pays only
// if whole lines are written at once.
template <bool Bypasses, class V>
BN_INLINE void store_as(void* to, V values) {
#if BN_ISA_BITS == 512
  if constexpr (Bypasses && sizeof(V) == 64)
    return _mm512_stream_si512(static_cast<__m512i*>(to), __m512i(values));
#endif
#if BN_ISA_BITS >= 256
  if constexpr (Bypasses && sizeof(V) == 32)
    return _mm256_stream_si256(static_cast<__m256i*>(to), __m256i(values));
  if constexpr (Bypasses && sizeof(V) == 16)
    return _mm_stream_si128(static_cast<__m128i*>(to), __m128i(values));
#endif
  __builtin_memcpy(to, &values, sizeof values);
}

// Makes such stores visible to other threads.
BN_INLINE void finish_stores_past_cache() {
#if BN_ISA_BITS > 128
  _mm_sfence();
#endif
}

template <class R>
BN_INLINE Flags<R> lane_numbers() {
  Flags<R> numbers{};
  BN_UNROLL
  for (int i = 0; i < kLanes<R>; ++i) numbers[i] = i;
  return numbers;
}

// A vector's worth of a mask's bytes. A lane is not zero where its position is real.
template <class R>
BN_INLINE Flags<R> load_mask(const uint8_t* mask) {
#if BN_ISA_BITS == 512
  if constexpr (sizeof(R) == 4) return Flags<R>(_mm512_cvtepu8_epi32(load_as<__m128i>(mask)));
#elif BN_ISA_BITS == 256
  if constexpr (sizeof(R) == 4)
    return Flags<R>(_mm256_cvtepu8_epi32(__m128i{load_as<int64_t>(mask)}));
#endif
  std::conditional_t<sizeof(R) == 4, int32_t, int64_t> bytes = 0;
  __builtin_memcpy(&bytes, mask, lesser<size_t>(kLanes<R>, sizeof bytes));
  return bytes & (Flags<R>{} + 0xff) << 8 * lane_numbers<R>();
}

template <class V, class MaskBytes, int N>
BN_INLINE void clear_padding(V (&values)[N], const MaskBytes (&mask_bytes)[N]) {
  BN_EACH(r, N) values[r] = mask_bytes[r] == 0 ? V{} : values[r];
}

// Bit i says whether lane i is set.
template <class R>
BN_INLINE unsigned bits_of(Flags<R> flags) {
#if BN_ISA_BITS == 512
  if constexpr (sizeof(R) == 4) return _mm512_movepi32_mask(__m512i(flags));
#elif BN_ISA_BITS == 256
  if constexpr (sizeof(R) == 4) return _mm256_movemask_ps(__m256(flags));
#endif
  unsigned bits = 0;
  BN_EACH(i, kLanes<R>) bits |= unsigned(flags[i] != 0) << i;
  return bits;
}

// For each value of those bits, the flags of the clear ones. Looking them up is quicker than
// spreading the bits.
template <int Lanes>
struct FlagTable {
  alignas(kBytes) int32_t of[1 << Lanes][Lanes] = {};

  constexpr FlagTable() {
    for (int i = 0; i < Lanes << Lanes; ++i)
      of[i / Lanes][i % Lanes] = ((i / Lanes >> i % Lanes) & 1) - 1;
  }
};
template <int Lanes>
constexpr FlagTable<Lanes> kIsClear;

// The lanes whose bit is set take the other value.
template <class R>
BN_INLINE Vector<R> replace_bits(Vector<R> values, unsigned bits, Vector<R> other = Vector<R>{}) {
#if BN_ISA_BITS == 512
  if constexpr (sizeof(R) == 4) return _mm512_mask_mov_ps(values, bits, other);
#else
  if constexpr (sizeof(R) == 4) {
    const Flags<R> keeps = load_as<Flags<R>>(kIsClear<kLanes<R>>.of[bits % (1 << kLanes<R>)]);
    return Vector<R>((keeps & Flags<R>(values)) | (~keeps & Flags<R>(other)));
  }
#endif
  const Flags<R> own_bit = (Flags<R>{} + 1) << lane_numbers<R>();
  return (own_bit & int(bits)) == own_bit ? other : values;
}

}  // namespace bn::cpu::BN_ISA
