// The arithmetic that is done once for each channel, between the summing pass and the writing pass.
// It turns the channel's sums into its statistics, its parameters' gradients, and the scale and
// shift that the writing pass applies.
//
// The sums are of d = x - centre, where the centre is near the mean, so that they do not cancel.
// With n values in the channel, and g as the gradient of y,
// which is grad_output after it has passed back through any activation:
//
//   forward     mean = centre + Σd / n           variance = Σd² / n - (Σd / n)²
//               invstd = 1 / √(variance + eps)   y = weight * invstd * (x - mean) + bias
//
//   backward    x̂ = (x - mean) * invstd          grad_bias = Σg     grad_weight = Σ g * x̂
//               grad_input = weight * invstd * (g - grad_bias / n - x̂ * grad_weight / n)
//
// In group norm n counts a whole group, whose channels share one centre, so their sums just add up.
// Each channel still has its own weight, which the backward puts inside the group's sums:
//
//               grad_input = invstd * (weight * g - Σ weight * g / n - x̂ * Σ weight * g * x̂ / n)
//
// A call may have an input bias b, such as that of the convolution before it, and then normalises
// x + b. Since (x + b) - centre = x - (centre - b), each channel takes its b off its centre, and
// the loops never see it. The saved mean lacks b in the same way, so a backward or a rebuild needs
// no b. What leaves the call has it added again: the running mean, and a record for other
// processes.
#pragma once

#include <cmath>

#include "core/elementwise.h"

namespace bn {

template <class T>
BN_INLINE Real<T> read(const PerChannel& values, int64_t c, Real<T> if_absent = 0) {
  if (!values.data) return if_absent;
  if (values.is_float32) return static_cast<const float*>(values.data)[c * values.stride];
  return Real<T>(static_cast<const T*>(values.data)[c * values.stride]);
}

template <class T>
BN_INLINE void write(const PerChannel& values, int64_t c, Real<T> value) {
  if (!values.data) return;
  if (values.is_float32) {
    static_cast<float*>(values.data)[c * values.stride] = float(value);
  } else {
    static_cast<T*>(values.data)[c * values.stride] = T(value);
  }
}

template <class R>
BN_INLINE R load_at(const R* array, int64_t c) {
  return array[c];
}

template <class R>
BN_INLINE void store_at(R* array, int64_t c, R value) {
  array[c] = value;
}

// NaN stays.
template <class R>
BN_INLINE R at_least_zero(R value) {
  return greater<R>(value, 0);
}

template <class R>
BN_INLINE bool is_finite(R value) {
  return (value < R(INFINITY)) & (-value < R(INFINITY));
}

// NaN stays.
template <class R>
BN_INLINE R at_most_in_size(R value, double limit) {
  return lesser(greater(value, R(-limit)), R(limit));
}

template <class R>
BN_INLINE R chosen(bool is_first, R first, R second) {
  return is_first ? first : second;
}

BN_INLINE float inverse_root(float value) { return 1 / sqrtf(value); }
BN_INLINE double inverse_root(double value) { return 1 / sqrt(value); }

// The forward's centre is the median of five scattered elements of the channel, called its pivot.
// That is close enough to the mean for the sums not to cancel, and two outliers cannot move it.
template <class R>
BN_INLINE R median(const R (&s)[kSamples]) {
  const R a = greater(lesser(s[0], s[1]), lesser(s[2], s[3]));
  const R b = lesser(greater(s[0], s[1]), greater(s[2], s[3]));
  return greater(lesser(a, b), lesser(greater(a, b), s[4]));
}

// The backward's centre is the mean, rounded to about a thousandth of a standard deviation. Without
// that rounding, the mean's low bits would be in every d, and would round the same way in every
// add. That error would grow as n, in sums that grow only as √n. `finish` makes up for the
// rounding.
template <class R, class V>
BN_INLINE V rounded_mean(V mean, V invstd) {
  const V large = R(sizeof(R) == 8 ? 0x1p42 : 0x1p13) / invstd;
  return large < R(1e30) ? (mean + large) - large : mean;
}

// A group's sums need one centre for all its channels. Their saved means differ by their input
// biases, so each takes the first channel's centre, moved by as much.
template <class R>
BN_INLINE R centre_in_group(R mean, R first_mean, R invstd) {
  return rounded_mean<R>(first_mean, invstd) + (mean - first_mean);
}

// Its scale has the same bits as the backward's `grad_scale`, which the writing pass uses in its
// place. So both passes find an element on the same side of a kink in the activation.
template <class V>
BN_INLINE PreActivation<V> pre_activation_of(V centre, V mean, V invstd, V weight, V shift) {
  const V scale = weight * invstd;
  return {scale, shift + scale * (centre - mean)};
}

BN_INLINE double* exchanged(const Job& job, int64_t process, int64_t c) {
  return record_of(job, process) + kHeader + kExchanged * c;
}

// Fills this process's record for one channel.
BN_INLINE void publish(const Job& job, const Count& count, int64_t c,
                       const double (&values)[kExchanged]) {
  if (c == 0) job.exchange[kValues] = count.values;
  BN_UNROLL
  for (int i = 0; i < kExchanged; ++i) exchanged(job, 0, c)[i] = values[i];
}

// Wide is the type in which a channel's sums arrive: a float, a double, or on the CPU a SIMD pack
// of several channels' doubles.
template <class R, class Wide>
struct Precisions {
  using Rounded = R;    // what is stored
  using Scalar = Wide;  // what all channels share
};

// Moves a channel's running statistics towards a batch's mean and unbiased variance.
template <class T, class Index, class R, class Wide>
BN_INLINE void move_running(const Job& job, Index c, R old_mean, R old_variance, Wide mean,
                            Wide variance) {
  using Scalar = typename Precisions<Real<T>, Wide>::Scalar;
  const bool reads_counter = job.cumulative && job.batches;
  const Scalar f = reads_counter ? 1 / Scalar(*job.batches + 1) : Scalar(job.momentum);
  // An infinity or a NaN would never leave the buffers again, so such a batch is left out. But a
  // cumulative average counts it all the same, and would be biased: that becomes NaN.
  const auto is_usable = is_finite(R(mean)) & is_finite(R(variance));
  const auto update = [&](const PerChannel& buffer, R old, Wide value, double largest) BN_LAMBDA {
    const R moved = R((1 - f) * Wide(old) + f * value), otherwise = job.cumulative ? R(NAN) : old;
    write<T>(buffer, c, chosen(is_usable, at_most_in_size(moved, largest), otherwise));
  };
  update(job.running_mean, old_mean, mean, job.largest_mean);
  update(job.running_var, old_variance, variance, job.largest_variance);
}

// Stores a parameter's gradient. Overwriting never reads the buffer, so what it held does no harm.
template <class T, class Index, class Wide>
BN_INLINE void deliver(const Job& job, const PerChannel& to, Index c, Wide value) {
  using R = typename Precisions<Real<T>, Wide>::Rounded;
  write<T>(to, c, R(job.accumulate ? read<T>(to, c) + value : value));
}

// What one channel adds to its group's sums.
template <class Wide, bool Backward>
BN_INLINE Sums<Wide, Backward> part_of_group(Sums<Wide, Backward> own, Wide weight) {
  if constexpr (Backward) {
    own.of[1] *= weight;
    own.of[2] *= weight;
  }
  return own;
}

// The sums that a channel's statistics come from: its own, or in group norm its group's.
template <class S>
struct SharedSums {
  S sums;
  bool of_group;
};

// One channel's parameters, and the formulas that use them. `load` is separate from `finish`, so
// that a GPU can fetch the parameters while it sums.
//
// In the spatial reduction, every split of a tile calls `finish`, since each needs the scale and
// shift. Only the first `stores` the statistics or the gradients. `Index` is a channel's number, or
// on the CPU a pack of channels. A synchronised call always takes single channels.
template <class T, class Wide, bool Backward>
struct Channel;

template <class T, class Wide>
struct Channel<T, Wide, false> {
  using R = typename Precisions<Real<T>, Wide>::Rounded;
  using Scalar = typename Precisions<Real<T>, Wide>::Scalar;
  R centre, weight, bias, running_mean, running_var;

  template <class Index>
  static BN_INLINE Channel load(const Job& job, Index c, R centre, bool stores) {
    Channel channel{centre, read<T>(job.weight, c, 1), read<T>(job.bias, c), R(0), R(0)};
    if (stores) channel.running_mean = read<T>(job.running_mean, c);
    if (stores || job.mode == Mode::kFixed) channel.running_var = read<T>(job.running_var, c);
    return channel;
  }

  template <class Index>
  BN_INLINE ScaleShift<R> finish(const Job& job, const Count& count, Index c, Sums<Wide, false>,
                                 SharedSums<Sums<Wide, false>> shared, bool stores) const {
    const Sums<Wide, false> sums = shared.sums;
    Moments m{centre, Wide(0), running_var, 1};
    if (job.mode == Mode::kBatch || job.mode == Mode::kLocalSums) {
      m.delta = sums.of[0] * Scalar(count.inverse);
      m.variance = at_least_zero(sums.of[1] * Scalar(count.inverse) - m.delta * m.delta);
      m.unbias = Scalar(count.unbias);
    }
    if constexpr (std::is_integral_v<Index>) {
      if (job.mode == Mode::kMerge) m = merge(job, c);
      if (job.mode == Mode::kLocalSums) {
        const double base = m.base + double(read<T>(job.input_bias, c));
        if (stores) publish(job, count, c, {base, m.delta, m.variance * count.values, 0});
        return {};
      }
    }
    const R mean = R(m.base + m.delta);
    const Wide invstd = inverse_root(m.variance + Scalar(job.eps)), scale = weight * invstd;
    if (stores) record(job, c, R(invstd), m);
    const Wide lost = (m.base - mean) + m.delta;
    const R shift = job.mode == Mode::kFixed ? bias : R(bias - lost * scale);
    if (Real<T>* const saved = static_cast<Real<T>*>(job.statistics); stores && saved) {
      store_at(saved, c, mean);
      store_at(saved + job.pitch, c, R(scale));
      store_at(saved + 2 * job.pitch, c, shift);
    }
    return {mean, R(scale), shift, R(0)};
  }

 private:
  // The mean is base + delta. `unbias` is 0 if the buffers are to stay as they are.
  struct Moments {
    Wide base, delta, variance;
    Scalar unbias;
  };

  // Chan's update of (count, mean, M2), in process order, so that every process gets the same bits.
  static BN_INLINE Moments merge(const Job& job, int64_t c) {
    if (!is_in_step(job)) return {Wide(NAN), 0, 0, 0};
    double count = 0, base = 0, delta = 0, m2 = 0;
    BN_NO_UNROLL
    for (int process = 0; process < job.processes; ++process) {
      const double values = record_of(job, process)[kValues], *theirs = exchanged(job, process, c);
      if (values == 0) continue;
      if (count == 0) base = theirs[0];
      const double gap = (theirs[0] - base) + (theirs[1] - delta);
      const double step = gap * values / (count + values);
      m2 += theirs[2] + gap * step * count;
      delta += step;
      count += values;
    }
    base -= read<T>(job.input_bias, c);
    const Wide rounded = Wide(base + delta), n = Wide(count);
    return {rounded, Wide((base - rounded) + delta), Wide(m2) / greater<Wide>(n, 1),
            n > 1 ? n / (n - 1) : 0};
  }

  template <class Index>
  BN_INLINE void record(const Job& job, Index c, R invstd, const Moments& m) const {
    if (job.invstd) store_at(static_cast<Real<T>*>(job.invstd), c, invstd);
    const Wide variance = m.variance * m.unbias;
    if (job.variance) store_at(static_cast<Real<T>*>(job.variance), c, R(variance));
    if (job.mode == Mode::kFixed || m.unbias == 0 || !job.running_mean.data) return;
    const Wide mean = m.base + m.delta + Wide(read<T>(job.input_bias, c));
    move_running<T>(job, c, running_mean, running_var, mean, variance);
  }
};

template <class T, class Wide>
struct Channel<T, Wide, true> {
  using R = typename Precisions<Real<T>, Wide>::Rounded;
  using Scalar = typename Precisions<Real<T>, Wide>::Scalar;
  R centre, weight, invstd;

  template <class Index>
  static BN_INLINE Channel load(const Job& job, Index c, R centre, bool) {
    return {centre, read<T>(job.weight, c, 1), load_at(static_cast<Real<T>*>(job.invstd), c)};
  }

  template <class Index>
  BN_INLINE ScaleShift<R> finish(const Job& job, const Count& count, Index c, Sums<Wide, true> own,
                                 SharedSums<Sums<Wide, true>> shared, bool stores) const {
    Sums<Wide, true> all = shared.sums;
    Scalar inverse_count = Scalar(count.inverse);
    if constexpr (std::is_integral_v<Index>) {
      if (job.mode == Mode::kLocalSums) {
        if (stores) publish(job, count, c, {own.of[0], own.of[1], own.of[2], with_bias(job, c)});
        return {};
      }
      if (job.mode == Mode::kMerge) inverse_count = merge(job, c, own, all);
    }
    const bool fixed = job.mode == Mode::kFixed;
    const Wide lost =  // the mean minus `centre`
        fixed ? Wide(load_at(static_cast<Real<T>*>(job.mean), c) - centre)
              : all.of[0] * inverse_count;
    // A channel with a single value has gradients of exactly zero. Computing them would leave
    // rounding errors, so the factor is set to zero.
    const Wide factor = Wide(invstd) * Scalar(fixed || inverse_count != 1);
    if (stores) {
      deliver<T>(job, job.grad_weight, c, (own.of[1] - lost * own.of[2]) * factor);
      deliver<T>(job, job.grad_bias, c, own.of[2]);
    }
    const Wide grad_scale = weight * factor;
    Real<T>* const of_input_bias = stores ? static_cast<Real<T>*>(job.grad_input_bias) : nullptr;
    if (fixed) {
      if (of_input_bias) store_at(of_input_bias, c, R(grad_scale * own.of[2]));
      return {job.shift ? centre : R(0), R(0), R(0), R(grad_scale)};
    }
    // A group's sums have the weights in them already.
    const Wide sums_scale = shared.of_group ? factor : grad_scale;
    const Wide scale =
        -sums_scale * (((all.of[1] - lost * all.of[2]) * inverse_count * invstd) * invstd);
    const Wide shift = -sums_scale * all.of[2] * inverse_count - scale * lost;
    if (of_input_bias) {
      // That is Σ grad_input, which is exactly zero if the channel has its mean to itself.
      const bool merges = job.mode == Mode::kMerge;
      const Scalar values =
          merges ? Scalar(record_of(job, job.process)[kValues]) : Scalar(job.outer * job.inner);
      const Wide total = grad_scale * own.of[2] + scale * own.of[0] + shift * values;
      store_at(of_input_bias, c, merges || shared.of_group ? R(total) : R(0));
    }
    return {centre, R(scale), R(shift), R(grad_scale)};
  }

 private:
  BN_INLINE double with_bias(const Job& job, int64_t c) const {
    return double(centre) + read<T>(job.input_bias, c);
  }

  // Fetches this process's sums and everyone's, and returns the inverse of everyone's count.
  // Devices round differently, so another process may have summed about another centre.
  BN_INLINE Wide merge(const Job& job, int64_t c, Sums<Wide, true>& own,
                       Sums<Wide, true>& all) const {
    const double own_centre = with_bias(job, c);
    double count = 0, d = 0, gd = 0, g = 0;
    BN_NO_UNROLL
    for (int process = 0; process < job.processes; ++process) {
      const double values = record_of(job, process)[kValues], *theirs = exchanged(job, process, c);
      const double gap = theirs[3] - own_centre;
      count += values;
      d += theirs[0] + gap * values;
      gd += theirs[1] + gap * theirs[2];
      g += theirs[2];
    }
    const double* const mine = exchanged(job, job.process, c);
    own = {{Wide(mine[0]), Wide(mine[1]), Wide(mine[2])}};
    all = {{Wide(d), Wide(gd), Wide(g)}};
    return is_in_step(job) ? 1 / greater<Wide>(Wide(count), 1) : Wide(NAN);
  }
};

}  // namespace bn
