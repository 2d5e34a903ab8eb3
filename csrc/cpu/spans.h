// Covers a run of elements with vectors, without touching anything outside it.
#pragma once

#include "cpu/elements.h"

namespace bn::cpu::BN_ISA {

// One word per vector says which of its elements the activation stopped.
template <class R>
using BitsWord = std::conditional_t<(kLanes<R> > 8), uint16_t, uint8_t>;

// A vector that lies wholly inside the run, `at` elements from its start.
template <class R>
struct Whole {
  static constexpr bool kBypasses = false;
  int64_t at, word;

  template <class T>
  BN_INLINE Vector<R> read(const T* run) const {
    return load(run + at);
  }
  template <class T>
  BN_INLINE void write(T* run, Vector<R> values) const {
    store(run + at, values);
  }
  BN_INLINE Flags<R> read_mask(const uint8_t* run) const { return load_mask<R>(run + at); }
  BN_INLINE Vector<R> unseen(Vector<R> values) const { return values; }
  BN_INLINE unsigned read_bits(const BitsWord<R>* words) const { return words[word]; }
  // Volatile, or the compiler spends longer on joining adjacent words than it saves in stores.
  BN_INLINE void write_bits(volatile BitsWord<R>* words, unsigned bits) const {
    words[word] = bits;
  }
};

// The same, for an output too large to stay in cache.
struct PastCache : Whole<float> {
  static constexpr bool kBypasses = true;

  template <class T>
  BN_INLINE void write(T* run, Vector<float> values) const {
    store<true>(run + at, values);
  }
};

// The run's last vector, moved back so that it ends with the run. Its first `seen` lanes were in
// the vector before: sums leave them out, and writing them again changes nothing.
template <class R>
struct Overlap : Whole<R> {
  int seen;

  BN_INLINE Vector<R> unseen(Vector<R> values) const {
    return Vector<R>(Flags<R>(values) & (lane_numbers<R>() >= seen));
  }
};

// The same, for a run that another plan may cut elsewhere: each element's bit has one place.
template <class R>
struct OverlapInRow : Overlap<R> {
  using Overlap<R>::seen;

  BN_INLINE unsigned read_bits(const BitsWord<R>* words) const {
    return words[this->word] << seen | words[this->word - 1] >> (kLanes<R> - seen);
  }
  BN_INLINE void write_bits(BitsWord<R>* words, unsigned bits) const {
    words[this->word] = bits >> seen;
  }
};

// A run that is shorter than one vector goes through a buffer.
template <class R>
struct Short : Whole<R> {
  int count;

  template <class T>
  __attribute__((noinline)) Vector<R> read(const T* run) const {
    alignas(kBytes) unsigned char buffer[kBytes] = {};
    __builtin_memcpy(buffer, run, count * sizeof(T));
    return load(reinterpret_cast<const T*>(buffer));
  }
  template <class T>
  __attribute__((noinline)) void write(T* run, Vector<R> values) const {
    alignas(kBytes) unsigned char buffer[kBytes];
    store(reinterpret_cast<T*>(buffer), values);
    __builtin_memcpy(static_cast<void*>(run), buffer, count * sizeof(T));
  }
  __attribute__((noinline)) Flags<R> read_mask(const uint8_t* run) const {
    uint8_t buffer[kLanes<R>] = {};
    __builtin_memcpy(buffer, run, count);
    return load_mask<R>(buffer);
  }
  BN_INLINE Vector<R> unseen(Vector<R> values) const {
    return Vector<R>(Flags<R>(values) & (lane_numbers<R>() < count));
  }
};

// Visits the run's vectors from number `first` on.
template <class R, class Last = OverlapInRow<R>, class Visit>
BN_INLINE void for_each_vector(int64_t length, Visit visit, int64_t first = 0) {
  constexpr uint64_t kSize = kLanes<R>;
  const int64_t whole = length / kSize, rest = length % kSize;
  for (int64_t i = first; i < whole; ++i) visit(Whole<R>{i * int64_t(kSize), i});
  if (rest == 0) return;
  if (whole > 0) {
    visit(Last{Overlap<R>{{length - int64_t(kSize), whole}, int(kSize - rest)}});
  } else {
    visit(Short<R>{{0, 0}, int(rest)});
  }
}

}  // namespace bn::cpu::BN_ISA
