// The loops for smooth activations. They are compiled apart from the access patterns, once for each
// type and activation. Each turn of a loop takes four vectors, since a single one would wait on its
// own long chain of operations.
#pragma once

#include "cpu/tile.h"

namespace bn::cpu::BN_ISA {

enum class Pass {
  kForward,
  kBackward,  // sums, writes or both
  kFinish,    // completes the gradients that a summing pass has left in the output
};

// In a 2-byte type, a backward also sums the gradient's squares: see `loses_digits`.
template <class T>
constexpr int kSmoothSums = sizeof(T) == 2 ? 4 : 3;

// What the loops know of each column, or in the planes pattern of each channel.
template <class R>
struct ColumnValues {
  // The value before the activation, or what completes a gradient, is scale * (x - centre) + shift.
  const R *centre, *scale, *shift;
  // A backward writes `scale` times the gradient before the activation. If these two are given, it
  // adds x_scale * (x - centre) + x_shift.
  const R *x_scale, *x_shift;
  Row<R>* sums;  // if given, a backward adds to them; a plane has a whole vector in each
};

// The memory that one call of a loop covers: up to kTogether rows, or a piece of one plane. All
// sizes are in elements.
struct Stretch {
  int64_t first, width;
  int64_t counted;      // of that width, in the sums
  int64_t rows, apart;  // 1 and 0 for a plane
  int64_t channel;      // of a plane, within its tile
  int64_t ahead;        // the distance to prefetch at
  int64_t mask_at;      // its start in the call's mask, whose rows are kMaskRowBytes
};

template <class R>
struct SmoothCall {
  const void *x, *other;
  void* out;            // null if a backward only sums
  const uint8_t* mask;  // or null
  bool masks_residual, bypass;
  ColumnValues<R> columns;
};

template <class R>
using SmoothLoop = void (*)(const SmoothCall<R>&, const Stretch&);

template <class T, Pass Kind>
SmoothLoop<Real<T>> smooth_loop(int activation, Pattern pattern, bool masks);

// For a stretch that is narrower than two vectors, with elements of this size.
template <class R>
void through_buffers(SmoothLoop<R> loop, SmoothCall<R> call, const Stretch& stretch, int64_t size);

// Whether a backward's summing pass also writes its gradients, so that the second pass need not
// evaluate the activation again. That beats even writing once, past the cache. A lone value's
// gradient would only be taken away again.
BN_INLINE bool keeps_gradients(const Job& job) {
  return job.sums && job.writes && job.count.values > 1;
}

// `spread` takes one of the tile's rows and a number of its own, and gives that row's columns.
template <Pass Kind, class R, class Spread>
BN_INLINE ColumnValues<R> values_to_write(const Job& job, const Tile<R>& tile, Spread spread) {
  const R* const centre = spread(tile.scalings.centre, 0);
  const R *const scale = spread(tile.scalings.scale, 1), *const shift =
                                                             spread(tile.scalings.shift, 2);
  if (Kind != Pass::kBackward) return {centre, scale, shift, nullptr, nullptr, nullptr};
  return {centre,
          spread(tile.scalings.grad_scale, 3),
          spread(tile.pre_activations.shift, 4),
          job.mode == Mode::kFixed ? nullptr : scale,
          shift,
          nullptr};
}

// What an access pattern uses in place of Streams for a smooth activation. It hands each stretch to
// the right loop.
template <class T, Pass Kind>
class SmoothStreams {
 public:
  using Element = T;
  using R = Real<T>;
  using V = Vector<R>;
  static constexpr bool kBackward = Kind != Pass::kForward, kIsSmooth = true;
  static constexpr Pass kPass = Kind;
  static constexpr int kSums = kSmoothSums<T>;

  BN_INLINE SmoothStreams(const Job& job, const uint8_t* mask, Pattern pattern, bool writes,
                          bool bypass, const ColumnValues<R>& columns)
      : call_{job.x,
              job.other,
              writes ? job.out : nullptr,
              job.mask ? mask : nullptr,
              bool(job.masks_residual),
              bypass,
              columns},
        loop_(smooth_loop<T, Kind>(job.activation, pattern, job.mask)) {}

  BN_INLINE void take_plane(int64_t first, int64_t mask_at, int64_t width, int64_t channel,
                            int64_t ahead) const {
    take({first, width, width, 1, 0, channel, ahead, mask_at});
  }

  BN_INLINE void take_rows(int64_t first, int64_t width, int64_t rows, int64_t apart,
                           int64_t ahead) const {
    take({first, width, width, rows, apart, 0, ahead, 0});
  }

 private:
  BN_INLINE void take(const Stretch& stretch) const {
    if (stretch.width < 2 * kLanes<R>) return through_buffers(loop_, call_, stretch, sizeof(T));
    loop_(call_, stretch);
  }

  SmoothCall<R> call_;
  SmoothLoop<R> loop_;
};

// The gradients that the summing pass left in the output were rounded to the tensor's type. That
// rounding would show if the second pass cancelled most of them, as when a channel's gradients are
// nearly constant. This says whether it would cancel over half of the sum of squares of some
// channel, or of some group. That cannot be told for a group that crosses tiles.
template <class R>
bool loses_digits(const Job& job, const Task& task, const Tile<R>& tile) {
  bool loses = false;
  for_each_group(job, task, [&](int64_t first, int64_t end) BN_LAMBDA {
    if (first < 0 || end > task.channels) return void(loses = true);
    double squares = 0;
    for (int64_t g = first; g < end; ++g) {
      const double grad_scale = tile.scalings.grad_scale.of[g];
      squares += grad_scale * grad_scale * tile.totals[3].of[g];
    }
    const double invstd = static_cast<const R*>(job.invstd)[task.c + first];
    const double scale = tile.scalings.scale.of[first],
                 shift = tile.scalings.shift.of[first] * invstd;
    loses |= job.count.values * (shift * shift + scale * scale) > 0.5 * invstd * invstd * squares;
  });
  return loses;
}

}  // namespace bn::cpu::BN_ISA
