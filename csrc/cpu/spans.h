// Covers a run of elements with vectors, without touching anything outside it.
#pragma once

#include "cpu/elements.h"

namespace bn::cpu::BN_ISA {

// One word per vector says which of its elements the activation passed.
template <class R>
using BitsWord = std::conditional_t<(kLanes<R> > 8), uint16_t, uint8_t>;

// A vector that lies wholly inside the run, `at` elements from its start.
template <class R>
struct Whole {
  int64_t at, word;

  template <class T>
  BN_INLINE Vector<R> read(const T* run) const {
    return load(run + at);
  }
  template <class T>
  BN_INLINE void write(T* run, Vector<R> values) const {
    store(run + at, values);
  }
  BN_INLINE Vector<R> unseen(Vector<R> values) const { return values; }
  BN_INLINE unsigned read_bits(const BitsWord<R>* words) const { return words[word]; }
  BN_INLINE void write_bits(BitsWord<R>* words, unsigned bits) const { words[word] = bits; }
};

// The same, for an output too large to stay in cache. Only float32 gained from this.
struct PastCache : Whole<float> {
  BN_INLINE void write(float* run, Vector<float> values) const {
    store_past_cache(run + at, values);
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
  BN_INLINE Vector<R> unseen(Vector<R> values) const {
    return Vector<R>(Flags<R>(values) & (lane_numbers<R>() < count));
  }
};

// Visits the run's vectors from number `first` on, and before number `end`.
template <class R, class Visit>
BN_INLINE void for_each_vector(int64_t length, Visit visit, int64_t first = 0,
                               int64_t end = INT64_MAX) {
  constexpr uint64_t kSize = kLanes<R>;
  const int64_t whole = length / kSize, rest = length % kSize;
  for (int64_t i = first; i < lesser(whole, end); ++i) visit(Whole<R>{i * int64_t(kSize), i});
  if (rest == 0 || end <= whole) return;
  if (whole > 0) {
    visit(Overlap<R>{{length - int64_t(kSize), whole}, int(kSize - rest)});
  } else {
    visit(Short<R>{{0, 0}, int(rest)});
  }
}

}  // namespace bn::cpu::BN_ISA
