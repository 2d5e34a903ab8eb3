// A call's tensors, and what summing and writing do to one vector of them.
#pragma once

#include "cpu/tile.h"

namespace bn::cpu::BN_ISA {

// Where a run starts: in elements of the tensors, in words of the activation's bits, and in bytes
// of the mask.
struct Place {
  int64_t element, word, mask_at;
};

// Runs that are handled together, so that each test is made once for all: several rows, or the
// adjacent vectors of one.
template <int Rows, bool IsAdjacent = false>
struct Block {
  Place first, apart;

  BN_INLINE int64_t element(int r) const { return first.element + r * apart.element; }
  BN_INLINE int64_t word(int r) const { return first.word + r * apart.word; }
  BN_INLINE int64_t mask_at(int r) const { return first.mask_at + r * apart.mask_at; }
};

// Whether nothing passes back where the activation has stopped a value, as with the ReLU.
BN_INLINE bool stops_gradient(int activation) {
  return PiecewiseLinear::with(
      activation, [](auto f) BN_LAMBDA { return std::is_base_of_v<Relu, decltype(f)>; });
}

enum class Epilogue {
  kPlain,    // with no activation and no residual, and in a backward not in eval
  kRelu,     // the same with a ReLU
  kGeneral,  // tests at run time for those, and takes any piecewise-linear activation
  kMasked,   // the same, with padding
};

template <class T, bool Backward, Epilogue Kind>
class Streams {
  static constexpr bool kTests = Kind >= Epilogue::kGeneral;

 public:
  using Element = T;
  using R = Real<T>;
  using V = Vector<R>;
  static constexpr bool kBackward = Backward, kIsSmooth = false, kMasks = Kind == Epilogue::kMasked;
  // Portable code has no store that bypasses the cache.
  static constexpr bool kCanBypass = sizeof(T) < 8 && kBytes > 16;
  static constexpr int kSums = Sums<V, Backward>::kCount;
  static constexpr int kVectorsPerLine = 64 / (kLanes<R> * sizeof(T));

  BN_INLINE Streams(const Job& job, const uint8_t* mask)
      : x_(static_cast<const T*>(job.x)),
        other_(static_cast<const T*>(job.other)),
        out_(static_cast<T*>(job.out)),
        grad_residual_(static_cast<T*>(job.grad_residual)),
        bits_(reinterpret_cast<BitsWord<R>*>(job.activation_bits)),
        mask_(mask),
        slope_(broadcast(negative_slope_of<R>(job))),
        activation_(job.activation),
        fixed_(job.mode == Mode::kFixed),
        masks_residual_(job.masks_residual) {}

  // The rows take the chains of sums in turn.
  template <int N, bool IsAdjacent, class Span, int Chains>
  BN_INLINE void sum(Block<N, IsAdjacent> block, Span span, V centre,
                     Sums<V, Backward> (&sums)[Chains]) const {
    V d[N], g[N];
    get(x_, block, span, d);
    BN_EACH(r, N) d[r] -= centre;
    if constexpr (Backward) read_gradients(block, span, g);
    const MaskBytes<N> mask_bytes = mask_bytes_of(block, span);
    mask_bytes.clear(d);
    if constexpr (Backward) mask_bytes.clear(g);
    BN_EACH(r, N) {
      const V counted = span.unseen(d[r]);
      sums[r % Chains].include(counted, Backward ? span.unseen(g[r]) : counted);
    }
  }

  template <int N, bool IsAdjacent, class Span>
  BN_INLINE void write(Block<N, IsAdjacent> block, Span span, const ScaleShift<V>& scaling) const {
    V x[N], y[N];
    const MaskBytes<N> mask_bytes = mask_bytes_of(block, span);
    if constexpr (Backward) {
      read_gradients(block, span, y);
      if (kTests && grad_residual_) {
        if (masks_residual_) mask_bytes.clear(y);
        put(grad_residual_, block, span, y);
      }
      if (kTests && !out_) return;
      if (kTests && fixed_) {  // an infinite x must not reach grad_input
        BN_EACH(r, N) y[r] *= scaling.grad_scale;
      } else {
        get(x_, block, span, x);
        BN_EACH(r, N) y[r] = scaling.backward(x[r] - scaling.centre, y[r]);
      }
      mask_bytes.clear(y);
    } else {
      get(x_, block, span, x);
      BN_EACH(r, N) y[r] = scaling.forward(x[r]);
      mask_bytes.clear(y);
      if (kTests && other_) {
        get(other_, block, span, x);
        if (masks_residual_) mask_bytes.clear(x);
        BN_EACH(r, N) y[r] += x[r];
      }
      if constexpr (Kind != Epilogue::kPlain) {
        if (!kTests || activation_) activate(block, span, y);
      }
    }
    put(out_, block, span, y);
  }

  // Asks for the cache lines of an element that will be needed soon.
  BN_INLINE void prefetch(int64_t element, bool writing) const {
    __builtin_prefetch(address_of(x_, element));
    if (Backward || (kTests && writing && other_)) __builtin_prefetch(address_of(other_, element));
    if (writing && (!kTests || out_)) __builtin_prefetch(address_of(out_, element), 1);
  }

 private:
  using Activations =
      std::conditional_t<Kind == Epilogue::kRelu, Family<kReluNumber, Relu>, PiecewiseLinear>;

  // With any epilogue but the masked one, this compiles to nothing.
  template <int N>
  struct MaskBytes {
    Flags<R> of[N];

    BN_INLINE void clear(V (&values)[N]) const {
      if constexpr (kMasks) clear_padding(values, of);
    }
  };

  template <int N, bool IsAdjacent, class Span>
  BN_INLINE MaskBytes<N> mask_bytes_of(Block<N, IsAdjacent> block, Span span) const {
    MaskBytes<N> mask_bytes{};
    if constexpr (kMasks && IsAdjacent && kSplits<T>) {
      BN_EACH(i, N / 2)
        load_mask_of_pair<T>(mask_ + span.at + block.mask_at(2 * i), mask_bytes.of + 2 * i);
    } else if constexpr (kMasks) {
      BN_EACH(r, N) mask_bytes.of[r] = span.read_mask(mask_ + block.mask_at(r));
    }
    return mask_bytes;
  }

  template <int N, bool IsAdjacent, class Span>
  BN_INLINE void activate(Block<N, IsAdjacent> block, Span span, V (&y)[N]) const {
    Activations::with(activation_, [&](auto f) BN_LAMBDA {
      Flags<R> stops[N];
      BN_EACH(r, N) stops[r] = f.template stops<T>(y[r]);
      BN_EACH(r, N) y[r] = stops[r] ? f.stopped_value(y[r], slope_) : y[r];
      if (!bits_) return;
      BN_EACH(r, N) span.write_bits(bits_ + block.word(r), bits_of<R>(stops[r]));
    });
  }

  template <int N, bool IsAdjacent, class Span>
  BN_INLINE void read_gradients(Block<N, IsAdjacent> block, Span span, V (&g)[N]) const {
    get(other_, block, span, g);
    if constexpr (Kind != Epilogue::kPlain) {
      if (kTests && !bits_) return;
      const auto pass = [&](auto f) BN_LAMBDA {
        BN_EACH(r, N) {
          const unsigned bits = span.read_bits(bits_ + block.word(r));
          g[r] = replace_bits<R>(g[r], bits, f.stopped_gradient(g[r], slope_));
        }
      };
      Kind == Epilogue::kRelu || stops_gradient(activation_) ? pass(Relu{}) : pass(LeakyRelu{});
    }
  }

  template <int N, bool IsAdjacent, class Span>
  static BN_INLINE void get(const T* tensor, Block<N, IsAdjacent> block, Span span,
                            V (&values)[N]) {
    if constexpr (IsAdjacent && kSplits<T>) {
      BN_EACH(i, N / 2) load_pair(tensor + span.at + block.element(2 * i), values + 2 * i);
    } else {
      BN_EACH(r, N) values[r] = span.read(tensor + block.element(r));
    }
  }

  template <int N, bool IsAdjacent, class Span>
  static BN_INLINE void put(T* tensor, Block<N, IsAdjacent> block, Span span,
                            const V (&values)[N]) {
    if constexpr (IsAdjacent && kSplits<T>) {
      BN_EACH(i, N / 2)
        store_pair<Span::kBypasses>(tensor + span.at + block.element(2 * i), values + 2 * i);
    } else {
      BN_EACH(r, N) span.write(tensor + block.element(r), values[r]);
    }
  }

  const T *x_, *other_;
  T *out_, *grad_residual_;
  BitsWord<R>* bits_;
  const uint8_t* mask_;
  V slope_;
  int activation_;
  bool fixed_, masks_residual_;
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
