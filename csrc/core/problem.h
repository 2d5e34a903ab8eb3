// What a call asks for, in the same terms on every back end.
#pragma once

#include <cstdint>
#include <type_traits>

// Always inlined: the CPU kernels are compiled once per instruction set, and the linker must never
// be given two versions of one function to choose from. gpu/vendor.cuh adds __host__ __device__.
#ifndef BN_INLINE
#define BN_INLINE inline __attribute__((always_inline))
#endif
#define BN_LAMBDA __attribute__((always_inline))
#ifndef BN_UNROLL
#define BN_UNROLL _Pragma("GCC unroll 16")
#define BN_NO_UNROLL _Pragma("GCC unroll 1")
#endif

namespace bn {

enum class Element { kFloat32, kFloat16, kBFloat16, kFloat64 };

// Where a channel's statistics come from.
enum class Mode {
  kBatch,      // this tensor
  kFixed,      // the running buffers: eval
  kLocalSums,  // SyncBatchNorm, before its collective: sum, and fill `exchange`
  kMerge,      // SyncBatchNorm, after its collective: merge `exchange`, and write
};

// The type that sums and saved statistics have, for tensors of T.
template <class T>
using Real = std::conditional_t<std::is_same_v<T, double>, double, float>;

// A truth value in a kernel's argument. AMD cards fetch a single byte as they would a tensor's
// element, and wait for it.
using Flag = int32_t;

// A dense tensor, as [segments, outer, channels, inner]. One segment of NCHW is [N, C, H*W], and of
// channels-last [N*H*W, C, 1]. Each segment has statistics of its own.
struct Shape {
  int64_t outer, channels, inner;
  Element element;
  int64_t segments, extra;  // the last segment's `outer` is longer by `extra`
  int64_t group_channels;   // adjacent channels that share statistics: 1, but in group norm

  BN_INLINE int64_t all_rows() const { return segments * outer + extra; }
  BN_INLINE int64_t elements() const { return all_rows() * channels * inner; }
  BN_INLINE int64_t positions() const { return all_rows() * inner; }
  // The element that channel 0 has there.
  BN_INLINE int64_t element_at(int64_t position) const {
    return position / inner * channels * inner + position % inner;
  }
};

// One value per channel, in float32 or in the input's type. Absent if `data` is null.
struct PerChannel {
  void* data;
  int64_t stride;
  Flag is_float32;
  int64_t segment_stride;  // 0 unless each segment has a row of its own
};

// The tensors and settings of one call. An output whose pointer is null is not computed.
//
// Saved statistics have the shape [segments, channels], in which a group's channels repeat its mean
// and variance. The weight, the bias and their gradients may have that shape too, and so may the
// running statistics of Mode::kFixed. Such a call can so rebuild an earlier output from that
// output's saved statistics.
struct Call {
  Mode mode;
  Flag backward;
  int32_t activation;   // its number in core/activations.h
  float rounded_slope;  // so that a GPU converts nothing in its loops
  double negative_slope;
  const void* x;
  const void* other;         // the residual in a forward, grad_output in a backward
  void* out;                 // the output, or grad_input
  uint8_t* activation_bits;  // which elements passed; each pattern has its own layout
  void* workspace;
  double* exchange;  // one record for each process
  int64_t processes, process, record_length;
  void* stream;
  void* invstd;  // of Real; the forward writes it and the backward reads it
  PerChannel weight;
  // Added to x before anything else. Only a call without running statistics may have a row of it
  // for each segment. core/channel.h explains why no loop has to add it.
  PerChannel input_bias;

  // Forward only.
  PerChannel bias, running_mean, running_var;
  void* variance;    // unbiased, of Real
  void* statistics;  // three rows of Real: the mean, the scale and the shift
  int64_t* batches;
  Flag cumulative;  // the buffers average all batches; `batches`, if given, sets the momentum
  double momentum, eps;

  // Backward only.
  void *mean, *shift;  // saved rows; the shift only for a smooth activation
  PerChannel grad_weight, grad_bias;
  void* grad_input_bias;  // of Real, with a row for each segment
  void* grad_residual;
  Flag accumulate;

  // Only for a padding mask. Padded positions are left out of the sums, and normalise to zero.
  // Every activation maps zero to zero. So a padded output is the activation of the residual, or
  // zero if the mask applies to the residual too.
  Flag masks_residual;
  const uint8_t* mask;  // [outer, inner], and not zero where a position is real
  void* mask_workspace;
};

// Whether it has a summing pass.
BN_INLINE bool needs_sums(const Call& call) {
  if (call.mode == Mode::kFixed) {
    return call.grad_weight.data || call.grad_bias.data || call.grad_input_bias;
  }
  return call.mode != Mode::kMerge;
}

// A record, as bnkernels/_fallback/records.py describes it: a header, then each channel's values.
enum Header { kValues, kStamp, kHeader };
constexpr int kExchanged = 4;

BN_INLINE double* record_of(const Call& call, int64_t process) {
  return call.exchange + process * call.record_length;
}

// Whether all the records to be merged come from the same kind of call.
BN_INLINE bool is_in_step(const Call& call) {
  if (call.mode != Mode::kMerge) return true;
  bool alike = true;
  BN_NO_UNROLL
  for (int process = 1; process < call.processes; ++process) {
    alike &= record_of(call, process)[kStamp] == call.exchange[kStamp];
  }
  return alike;
}

constexpr int kSamples = 5;

// The position, among `count` values, of one of the samples that the pivot is the median of. The
// fractions are irrational, so that the samples do not line up with an image's border, corner or
// stripes.
BN_INLINE int64_t rank_of_sample(int sample, double count) {
  const double place = sample == 0   ? 0.1180339887
                       : sample == 1 ? 0.2928932188
                       : sample == 2 ? 0.5235987756
                       : sample == 3 ? 0.7320508076
                                     : 0.9159655942;
  return int64_t(place * count);
}

// How many values one channel, or one group, has in one segment, and the factors that follow from
// that.
struct Count {
  double values, inverse;
  double unbias;    // n / (n - 1), or 0 if there are too few values for a variance
  double fraction;  // of the channel's values in all segments
};

BN_INLINE Count count_for(double count, double fraction = 1) {
  return {count, count > 1 ? 1 / count : 1, count > 1 ? count / (count - 1) : 0, fraction};
}

// Whether a call with a mask must count its real positions, and choose the samples among them.
BN_INLINE bool needs_count(const Call& call) {
  return call.mode == Mode::kBatch || call.mode == Mode::kLocalSums;
}

// A checked call, with what follows from it.
struct Job : Shape, Call {
  bool sums, writes;
  Count count, last_count;
  int64_t pitch;                          // between two rows of the statistics
  double largest_mean, largest_variance;  // that each running buffer's type can hold
  int64_t samples[kSamples];              // offsets of the pivot's samples, within the first group

  BN_INLINE Count count_of(int64_t segment) const {
    return segment + 1 == segments ? last_count : count;
  }
};

BN_INLINE constexpr int64_t size_of(Element element) {
  return element == Element::kFloat64 ? 8 : element == Element::kFloat32 ? 4 : 2;
}

BN_INLINE constexpr int64_t real_size_of(Element element) {
  return element == Element::kFloat64 ? 8 : 4;
}

BN_INLINE constexpr int64_t ceil_div(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class N>
BN_INLINE constexpr N lesser(N a, N b) {
  return b < a ? b : a;
}

template <class N>
BN_INLINE constexpr N greater(N a, N b) {
  return a < b ? b : a;
}

}  // namespace bn
