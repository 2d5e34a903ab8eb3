// Loads a channel's parameters from global memory. A thread stalls at the first use of a loaded
// value, even if it only converts it. So `fetch` issues all the loads, and `channel` uses them
// later.
#pragma once

#include "gpu/vector.cuh"

#include "core/channel.h"

namespace bn::gpu {

// A channel's place in a row of the statistics.
BN_DEVICE int64_t place_of(const Job& job, int segment, int c) {
  return segment * job.channels + c;
}

// One value of a PerChannel. Each type has a register of its own, since a second load into the same
// register would wait for the first.
template <class T>
class Stored {
 public:
  BN_DEVICE void fetch(const PerChannel& from, int segment, int c) {
    const int64_t at = segment * from.segment_stride + c * from.stride;
    if (from.data && is_float32(from)) float32_ = static_cast<const float*>(from.data)[at];
    if (from.data && !is_float32(from)) own_.fetch(static_cast<const T*>(from.data) + at);
  }

  BN_DEVICE Real<T> value(const PerChannel& from, Real<T> if_absent = 0) const {
    return !from.data ? if_absent : is_float32(from) ? float32_ : own_.value();
  }

 private:
  static BN_DEVICE bool is_float32(const PerChannel& from) {
    return std::is_same_v<T, float> || from.is_float32;
  }

  float float32_ = 0;
  Unconverted<T> own_;
};

template <class T, bool Backward>
class Fetched;

template <class T>
class Fetched<T, false> {
 public:
  // With a mask, the pivot's samples have been `gathered`, as [kSamples, channels]. In group norm
  // they are counted from the `leader`, which is the first channel of the group. Otherwise that is
  // `c`.
  template <bool Masks>
  BN_DEVICE void fetch(const Job& job, const void* gathered, int segment, int c, int leader,
                       bool stores) {
    if (job.sums) {
      const T* x =
          static_cast<const T*>(job.x) + (segment * job.outer * job.channels + leader) * job.inner;
      BN_UNROLL
      for (int i = 0; i < kSamples; ++i) {
        samples_[i].fetch(Masks ? in_global<const T>(gathered) + c + i * job.channels
                                : x + job.samples[i]);
      }
    }
    weight_.fetch(job.weight, segment, c);
    bias_.fetch(job.bias, segment, c);
    input_bias_.fetch(job.input_bias, segment, c);
    leaders_bias_.fetch(job.input_bias, segment, leader);
    if (stores || job.mode == Mode::kFixed) {
      running_mean_.fetch(job.running_mean, segment, c);
      running_var_.fetch(job.running_var, segment, c);
    }
  }

  BN_DEVICE Channel<T, Real<T>, false> channel(const Job& job) const {
    Real<T> samples[kSamples];
    BN_UNROLL
    for (int i = 0; i < kSamples; ++i) samples[i] = samples_[i].value();
    const Real<T> running_mean = running_mean_.value(job.running_mean);
    const Real<T> own = input_bias_.value(job.input_bias),
                  leaders = leaders_bias_.value(job.input_bias);
    return {job.mode == Mode::kFixed ? running_mean - own : median(samples) + (leaders - own),
            weight_.value(job.weight, 1), bias_.value(job.bias), running_mean,
            running_var_.value(job.running_var)};
  }

 private:
  Unconverted<T> samples_[kSamples];
  Stored<T> weight_, bias_, running_mean_, running_var_, input_bias_, leaders_bias_;
};

template <class T>
class Fetched<T, true> {
 public:
  template <bool Masks>
  BN_DEVICE void fetch(const Job& job, const void*, int segment, int c, int leader, bool) {
    leaders_mean_ = static_cast<const Real<T>*>(job.mean)[place_of(job, segment, leader)];
    mean_ = static_cast<const Real<T>*>(job.mean)[place_of(job, segment, c)];
    invstd_ = static_cast<const Real<T>*>(job.invstd)[place_of(job, segment, c)];
    weight_.fetch(job.weight, segment, c);
  }

  BN_DEVICE Channel<T, Real<T>, true> channel(const Job& job) const {
    return {centre_in_group(mean_, leaders_mean_, invstd_), weight_.value(job.weight, 1), invstd_};
  }

  // Only a smooth activation's backward needs the forward's shift.
  BN_DEVICE void fetch_shift(const Job& job, int segment, int c) {
    if (job.shift) shift_ = static_cast<const Real<T>*>(job.shift)[place_of(job, segment, c)];
  }

  BN_DEVICE PreActivation<Real<T>> pre_activation(const Channel<T, Real<T>, true>& channel) const {
    return pre_activation_of(channel.centre, mean_, invstd_, channel.weight, shift_);
  }

 private:
  Real<T> mean_ = 0, leaders_mean_ = 0, invstd_ = 0, shift_ = 0;
  Stored<T> weight_;
};

}  // namespace bn::gpu
