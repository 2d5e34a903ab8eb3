// Compiled once per instruction set, like kernel.cpp, and with the scheduling that interleaves the
// vectors of one turn.
#include "cpu/smooth.h"

namespace bn::cpu::BN_ISA {
namespace {

template <class T>
using Together = Vector<Real<T>>[kTogether];

template <class T>
using MaskBytes = Flags<Real<T>>[kTogether];

// The cache lines that one turn uses up, and so prefetches.
template <class T>
constexpr int kLinesInTurn = ceil_div(kTogether * kLanes<Real<T>> * sizeof(T), 64);

// The next two say where the vectors of the turn at `at` lie. At the end of a stretch they are
// moved back to end with it, so some of their elements do not count: an earlier vector had them, or
// they are a buffer's padding. Both write their first vector last, since that one counts in an
// overlap.

// Two pairs of vectors, side by side.
template <class T>
class InPlane {
  using R = Real<T>;
  static constexpr int64_t kPair = 2 * kLanes<R>;

 public:
  static constexpr int64_t kStep = 2 * kPair;
  static constexpr bool kIsPlane = true;

  BN_INLINE InPlane(const Stretch& stretch, int64_t at)
      : stretch_(stretch),
        at_(at),
        pairs_{lesser(at, stretch.width - kPair), lesser(at + kPair, stretch.width - kPair)} {}

  BN_INLINE Vector<R> of_column(const R* values) const {
    return broadcast(values[stretch_.channel]);
  }

  BN_INLINE void read(const T* tensor, Together<T>& values) const {
    BN_EACH(i, 2) load_pair(tensor + pairs_[i], values + 2 * i);
  }

  BN_INLINE void read_mask(const uint8_t* mask, MaskBytes<T>& mask_bytes) const {
    BN_EACH(i, 2) load_mask_of_pair<T>(mask + pairs_[i], mask_bytes + 2 * i);
  }

  template <bool Bypasses>
  BN_INLINE void write(T* tensor, const Together<T>& values) const {
    BN_EACH(i, 2) store_pair<Bypasses>(tensor + pairs_[1 - i], values + 2 * (1 - i));
  }

  BN_INLINE int64_t cache_line(int u) const { return at_ + u * 64 / sizeof(T); }
  BN_INLINE bool is_partial() const { return at_ + kStep > stretch_.counted; }

  BN_INLINE Flags<R> counts(int r) const {
    const Flags<R> places = places_in_pair<T>(r % 2) + int(pairs_[r / 2]);
    return (places >= int(at_ + r / 2 * kPair)) & (places < int(stretch_.counted));
  }

 private:
  const Stretch& stretch_;
  int64_t at_, pairs_[2];
};

// One vector in each row. A missing row repeats the last.
template <class T>
class InRows {
  using R = Real<T>;

 public:
  static constexpr int64_t kStep = kLanes<R>;
  static constexpr bool kIsPlane = false;

  BN_INLINE InRows(const Stretch& stretch, int64_t at)
      : stretch_(stretch), at_(at), column_(lesser(at, stretch.width - kStep)) {}

  BN_INLINE int64_t column() const { return column_; }
  BN_INLINE Vector<R> of_column(const R* values) const { return load(values + column_); }

  BN_INLINE void read(const T* tensor, Together<T>& values) const {
    BN_EACH(r, kTogether) values[r] = load(tensor + element(r));
  }

  BN_INLINE void read_mask(const uint8_t* mask, MaskBytes<T>& mask_bytes) const {
    BN_EACH(r, kTogether) mask_bytes[r] = load_mask<R>(mask + column_ + r * kMaskRowBytes);
  }

  template <bool Bypasses>
  BN_INLINE void write(T* tensor, const Together<T>& values) const {
    BN_EACH(i, kTogether) {
      const int r = kTogether - 1 - i;
      store<Bypasses>(tensor + element(r), values[r]);
    }
  }

  // The rows are prefetched in rotation.
  BN_INLINE int64_t cache_line(int u) const {
    return at_ + (uint64_t(at_) / kStep * kLinesInTurn<T> + u) % kTogether * stretch_.apart;
  }
  BN_INLINE bool is_partial() const {
    return at_ + kStep > stretch_.counted || stretch_.rows < kTogether;
  }

  BN_INLINE Flags<R> counts(int r) const {
    const Flags<R> places = lane_numbers<R>() + int(column_);
    return (places >= int(at_)) & (places < int(r < stretch_.rows ? stretch_.counted : 0));
  }

 private:
  BN_INLINE int64_t element(int r) const {
    return column_ + lesser<int64_t>(r, stretch_.rows - 1) * stretch_.apart;
  }

  const Stretch& stretch_;
  int64_t at_, column_;
};

template <class Turn, class V>
BN_INLINE void clear_uncounted(const Turn& turn, V (&values)[kTogether]) {
  if (__builtin_expect(!turn.is_partial(), true)) return;
  BN_EACH(r, kTogether) values[r] = V(decltype(turn.counts(r))(values[r]) & turn.counts(r));
}

// A call's tensors, from the start of a stretch.
template <class T, bool Masks>
struct Tensors {
  const T *x, *other;
  T* out;
  const uint8_t* mask;
  bool bypass;

  BN_INLINE Tensors(const SmoothCall<Real<T>>& call, const Stretch& stretch)
      : x(static_cast<const T*>(call.x) + stretch.first),
        other(call.other ? static_cast<const T*>(call.other) + stretch.first : nullptr),
        out(call.out ? static_cast<T*>(call.out) + stretch.first : nullptr),
        mask(call.mask ? call.mask + stretch.mask_at : nullptr),
        bypass(std::is_same_v<T, float> && call.bypass) {}

  template <class Turn>
  BN_INLINE void prefetch(const Turn& turn, int64_t ahead) const {
    BN_EACH(u, kLinesInTurn<T>) __builtin_prefetch(address_of(x, turn.cache_line(u) + ahead));
    if (other) {
      BN_EACH(u, kLinesInTurn<T>) __builtin_prefetch(address_of(other, turn.cache_line(u) + ahead));
    }
    if (out && !bypass) {
      BN_EACH(u, kLinesInTurn<T>)
        __builtin_prefetch(address_of(out, turn.cache_line(u) + ahead), 1);
    }
  }

  template <class Turn, class... Values>
  BN_INLINE void clear_padding_in(const Turn& turn, Values&... values) const {
    if constexpr (Masks) {
      MaskBytes<T> mask_bytes;
      turn.read_mask(mask, mask_bytes);
      (clear_padding(values, mask_bytes), ...);
    }
  }

  template <class Turn>
  BN_INLINE void write(const Turn& turn, const Together<T>& values) const {
    bypass ? turn.template write<true>(out, values) : turn.template write<false>(out, values);
  }
};

template <class Turn, class R>
BN_INLINE PreActivation<Vector<R>> pre_activation_of(const Turn& turn,
                                                     const ColumnValues<R>& columns) {
  return {turn.of_column(columns.scale), turn.of_column(columns.shift)};
}

// Each loop takes copies of its arguments, which no store can then change.

template <class T, class Activation, class Turn, bool Masks>
void forward(const SmoothCall<Real<T>>& call, const Stretch& given) {
  const Stretch stretch = given;
  const ColumnValues<Real<T>> columns = call.columns;
  const Tensors<T, Masks> tensors(call, stretch);
  for (int64_t at = 0; at < stretch.width; at += Turn::kStep) {
    const Turn turn(stretch, at);
    tensors.prefetch(turn, stretch.ahead);
    Together<T> z, residual;
    turn.read(tensors.x, z);
    BN_EACH(r, kTogether)
      z[r] = pre_activation_of(turn, columns).at(z[r] - turn.of_column(columns.centre));
    tensors.clear_padding_in(turn, z);
    if (tensors.other) {
      turn.read(tensors.other, residual);
      if (call.masks_residual) tensors.clear_padding_in(turn, residual);
      BN_EACH(r, kTogether) z[r] += residual[r];
    }
    BN_EACH(r, kTogether) z[r] = Activation::template value<sizeof(T) == 2>(z[r]);
    tensors.write(turn, z);
  }
}

template <class T, class Activation, class Turn, bool Masks>
void backward(const SmoothCall<Real<T>>& call, const Stretch& given) {
  using V = Vector<Real<T>>;
  constexpr int kSums = kSmoothSums<T>;
  const Stretch stretch = given;
  const ColumnValues<Real<T>> columns = call.columns;
  const Tensors<T, Masks> tensors(call, stretch);
  V of_plane[kSums] = {};
  const auto add_at = [&](int64_t place, const V* sums) BN_LAMBDA {
    BN_EACH(i, kSums) store(columns.sums[i].of + place, load(columns.sums[i].of + place) + sums[i]);
  };
  for (int64_t at = 0; at < stretch.width; at += Turn::kStep) {
    const Turn turn(stretch, at);
    tensors.prefetch(turn, stretch.ahead);
    Together<T> d, g, results;
    turn.read(tensors.x, d);
    turn.read(tensors.other, g);
    BN_EACH(r, kTogether) d[r] -= turn.of_column(columns.centre);
    BN_EACH(r, kTogether) {
      g[r] = Activation::template gradient<sizeof(T) == 2>(
          pre_activation_of(turn, columns).at(d[r]), g[r]);
    }
    if (tensors.out) {
      BN_EACH(r, kTogether) results[r] = turn.of_column(columns.scale) * g[r];
      if (columns.x_scale) {
        BN_EACH(r, kTogether)
          results[r] += turn.of_column(columns.x_scale) * d[r] + turn.of_column(columns.x_shift);
      }
      tensors.clear_padding_in(turn, results);
      tensors.write(turn, results);
    }
    if (!columns.sums) continue;
    clear_uncounted(turn, d);
    clear_uncounted(turn, g);
    tensors.clear_padding_in(turn, d, g);
    V sums[] = {d[0], g[0] * d[0], g[0], g[0] * g[0]};
    BN_UNROLL
    for (int r = 1; r < kTogether; ++r) {
      sums[0] += d[r];
      sums[1] += g[r] * d[r];
      sums[2] += g[r];
      sums[3] += g[r] * g[r];
    }
    if constexpr (Turn::kIsPlane) {
      BN_EACH(i, kSums) of_plane[i] += sums[i];
    } else {
      add_at(turn.column(), sums);
    }
  }
  if (Turn::kIsPlane && columns.sums) add_at(stretch.channel * kLanes<Real<T>>, of_plane);
}

template <class T, class Turn, bool Masks>
void finish(const SmoothCall<Real<T>>& call, const Stretch& given) {
  const Stretch stretch = given;
  const ColumnValues<Real<T>> columns = call.columns;
  const Tensors<T, Masks> tensors({call.x, nullptr, call.out, call.mask, false, false, {}},
                                  stretch);
  for (int64_t at = 0; at < stretch.width; at += Turn::kStep) {
    const Turn turn(stretch, at);
    tensors.prefetch(turn, stretch.ahead);
    Together<T> rest, kept;
    turn.read(tensors.x, rest);
    turn.read(tensors.out, kept);
    BN_EACH(r, kTogether)
      rest[r] = pre_activation_of(turn, columns).at(rest[r] - turn.of_column(columns.centre));
    clear_uncounted(turn, rest);
    tensors.clear_padding_in(turn, rest);
    BN_EACH(r, kTogether) kept[r] += rest[r];
    tensors.write(turn, kept);
  }
}

template <class T, Pass Kind, class Turn, bool Masks>
SmoothLoop<Real<T>> loop_for(int activation) {
  if constexpr (Kind == Pass::kFinish) {
    return finish<T, Turn, Masks>;
  } else {
    return Smooth::with(activation, [](auto f) BN_LAMBDA -> SmoothLoop<Real<T>> {
      if constexpr (Kind == Pass::kBackward) {
        return backward<T, decltype(f), Turn, Masks>;
      } else {
        return forward<T, decltype(f), Turn, Masks>;
      }
    });
  }
}

}  // namespace

template <class T, Pass Kind>
SmoothLoop<Real<T>> smooth_loop(int activation, Pattern pattern, bool masks) {
  if (pattern == Pattern::kPlanes) {
    return (masks ? loop_for<T, Kind, InPlane<T>, true>
                  : loop_for<T, Kind, InPlane<T>, false>)(activation);
  }
  return (masks ? loop_for<T, Kind, InRows<T>, true>
                : loop_for<T, Kind, InRows<T>, false>)(activation);
}

template <class R>
void through_buffers(SmoothLoop<R> loop, SmoothCall<R> call, const Stretch& stretch, int64_t size) {
  constexpr int64_t kApart = 2 * kBytes;
  alignas(kBytes) char x[kTogether * kApart] = {}, other[sizeof x] = {}, out[sizeof x] = {};
  const int64_t bytes = stretch.width * size;
  const auto start = [&](int64_t r) { return (stretch.first + r * stretch.apart) * size; };
  const auto copy_in = [&](const void* tensor, char* buffer) {
    for (int64_t r = 0; tensor && r < stretch.rows; ++r) {
      __builtin_memcpy(buffer + r * kApart, static_cast<const char*>(tensor) + start(r), bytes);
    }
    return tensor ? buffer : nullptr;
  };
  char* const result = static_cast<char*>(call.out);
  call.bypass = false;
  call.x = copy_in(call.x, x);
  call.other = copy_in(call.other, other);
  call.out = copy_in(result, out);
  uint8_t mask_bytes[2 * kLanes<R>] = {};
  if (call.mask && stretch.apart == 0) {  // a plane's, which may end the mask. Rows have room
    __builtin_memcpy(mask_bytes, call.mask + stretch.mask_at, stretch.width);
    call.mask = mask_bytes;
  }
  loop(call, {0, 2 * kLanes<R>, stretch.width, stretch.rows, kApart / size, stretch.channel, 0, 0});
  for (int64_t r = 0; result && r < stretch.rows; ++r) {
    __builtin_memcpy(result + start(r), out + r * kApart, bytes);
  }
}

#define BN_INSTANTIATE(T)                                                           \
  template SmoothLoop<Real<T>> smooth_loop<T, Pass::kForward>(int, Pattern, bool);  \
  template SmoothLoop<Real<T>> smooth_loop<T, Pass::kBackward>(int, Pattern, bool); \
  template SmoothLoop<Real<T>> smooth_loop<T, Pass::kFinish>(int, Pattern, bool);
BN_INSTANTIATE(float)
BN_INSTANTIATE(Half)
BN_INSTANTIATE(BFloat16)
BN_INSTANTIATE(double)
template void through_buffers(SmoothLoop<float>, SmoothCall<float>, const Stretch&, int64_t);
template void through_buffers(SmoothLoop<double>, SmoothCall<double>, const Stretch&, int64_t);

}  // namespace bn::cpu::BN_ISA
