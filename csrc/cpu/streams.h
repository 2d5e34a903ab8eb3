// A call's tensors, and what summing and writing do to one vector of them.
#pragma once

#include "cpu/tile.h"

namespace bn::cpu::BN_ISA {

// Where a run starts: in elements of the tensors, and in words of the activation's bits.
struct Place {
  int64_t element, word;
};

// Rows that are handled together.
template <int Rows>
struct Block {
  static constexpr int kRows = Rows;
  Place first, apart;
  int64_t width;

  BN_INLINE Place row(int r) const {
    return {first.element + r * apart.element, first.word + r * apart.word};
  }
};

// The form with no tests. Any other is an activation, and tests at run time whether that is wanted,
// and for a residual and eval. They are those with two slopes and, in a forward, Hardswish, which
// is too cheap to be worth staging.
struct Plain {};

template <class T, bool Backward, class Form>
class Streams {
  static constexpr bool kGeneral = !std::is_same_v<Form, Plain>;

 public:
  using Element = T;
  using R = Real<T>;
  using V = Vector<R>;
  static constexpr bool kBackward = Backward, kCanBypass = std::is_same_v<T, float>;
  static constexpr bool kStages = false, kNeedsRamps = false;
  static constexpr int kVectorsPerLine = 64 / (kLanes<R> * sizeof(T));

  BN_INLINE explicit Streams(const Job& job)
      : x_(static_cast<const T*>(job.x)),
        other_(static_cast<const T*>(job.other)),
        out_(static_cast<T*>(job.out)),
        grad_residual_(static_cast<T*>(job.grad_residual)),
        bits_(reinterpret_cast<BitsWord<R>*>(job.activation_bits)),
        slope_(broadcast(negative_slope_of<R>(job))),
        activates_(job.activation),
        fixed_(job.mode == Mode::kFixed) {}

  template <class Span>
  BN_INLINE void sum(Place place, Span span, V centre, Sums<V, Backward>& sums) const {
    const V d = span.unseen(span.read(x_ + place.element) - centre);
    if constexpr (Backward) {
      sums.include(d, span.unseen(gradient(place, span)));
    } else {
      sums.include(d, d);
    }
  }

  template <class Span>
  BN_INLINE void write(Place place, Span span, const Line<V>& line) const {
    const int64_t at = place.element;
    if constexpr (Backward) {
      const V g = gradient(place, span);
      if (kGeneral && grad_residual_) span.write(grad_residual_ + at, g);
      if (kGeneral && !out_) return;
      // In eval an infinite x must not reach grad_input.
      span.write(out_ + at, kGeneral && fixed_
                                ? line.gain * g
                                : line.backward(span.read(x_ + at) - line.centre, g));
    } else {
      V y = line.forward(span.read(x_ + at));
      if constexpr (kGeneral) {
        if (other_) y += span.read(other_ + at);
        if constexpr (std::is_same_v<Form, Hardswish>) {
          y = Form::value(y);
        } else if (activates_) {
          const Flags<R> stops = Form::template stops<T>(y);
          if (bits_) span.write_bits(bits_ + place.word, bits_unless<R>(stops));
          y = stops ? Form::stopped_value(y, slope_) : y;
        }
      }
      span.write(out_ + at, y);
    }
  }

  // Asks for the cache lines of an element that will be needed soon. It may be outside the tensor.
  BN_INLINE void prefetch(int64_t element, bool writing) const {
    const auto address = [&](const T* tensor) BN_LAMBDA {
      return reinterpret_cast<const void*>(reinterpret_cast<uintptr_t>(tensor) +
                                           element * sizeof(T));
    };
    __builtin_prefetch(address(x_));
    if (Backward || (kGeneral && writing && other_)) __builtin_prefetch(address(other_));
    if (writing && (!kGeneral || out_)) __builtin_prefetch(address(out_), 1);
  }

 protected:
  template <class Span>
  BN_INLINE V gradient(Place place, Span span) const {
    const V g = span.read(other_ + place.element);
    if constexpr (kGeneral) {
      if (!bits_) return g;
      return keep_bits<R>(g, span.read_bits(bits_ + place.word), Form::stopped_gradient(g, slope_));
    }
    return g;
  }

  const T *x_, *other_;
  T *out_, *grad_residual_;
  BitsWord<R>* bits_;
  V slope_;
  bool activates_, fixed_;
};

// Writing starts with what was summed last, which is still in cache. Within a chunk of `size` rows
// it runs forwards, as hardware prefetchers prefer. With no rows there is one empty chunk.
template <class Visit>
BN_INLINE void for_chunks_backwards(int64_t begin, int64_t end, int64_t size, Visit visit) {
  do visit(greater(begin, end - size), end);
  while ((end -= size) > begin);
}

constexpr int64_t kChunkBytes = 128 << 10;

}  // namespace bn::cpu::BN_ISA
