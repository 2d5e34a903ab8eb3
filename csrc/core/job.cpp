#include "core/job.h"

#include <cfloat>

namespace bn {
namespace {

// `count` items of `size` bytes, `step` bytes apart.
struct Region {
  const char* name;
  int64_t start, step, size, count;
  bool written;

  int64_t end() const { return start + step * (count - 1) + size; }
};

bool overlap(const Region& a, const Region& b) {
  if (!a.start || !b.start || a.end() <= b.start || b.end() <= a.start) return false;
  if (a.step != b.step || a.step == 0) return true;
  const int64_t gap = ((b.start - a.start) % a.step + a.step) % a.step;  // they may interleave
  return gap < a.size || gap + b.size > a.step;
}

// Only the buffers that a user supplies can overlap: every other output is freshly allocated.
void refuse_overlap(const Job& job) {
  const auto dense = [](const char* name, const void* data, int64_t bytes, bool written = false) {
    return Region{name, reinterpret_cast<int64_t>(data), 0, bytes, 1, written};
  };
  const auto strided = [&](const char* name, const PerChannel& values, bool written) {
    const int64_t size = values.is_float32 ? 4 : size_of(job.element);
    if (values.segment_stride) {
      const int64_t last =
          (job.segments - 1) * values.segment_stride + (job.channels - 1) * values.stride;
      return dense(name, values.data, (last + 1) * size, written);
    }
    const int64_t start = reinterpret_cast<int64_t>(values.data);
    return Region{name, start, values.stride * size, size, job.channels, written};
  };
  const int64_t bytes = job.elements() * size_of(job.element);
  const bool updates = job.mode != Mode::kFixed;
  const Region regions[] = {
      strided("running_mean", job.running_mean, updates),
      strided("running_var", job.running_var, updates),
      dense("num_batches_tracked", job.batches, 8, true),
      strided("grad_weight", job.grad_weight, true),
      strided("grad_bias", job.grad_bias, true),
      strided("weight", job.weight, false),
      strided("bias", job.bias, false),
      strided("the convolution's bias", job.input_bias, false),
      dense("input", job.x, bytes),
      dense(job.backward ? "grad_output" : "residual", job.other, bytes),
      dense("mask", job.mask, job.positions()),
      dense("mean", job.mean, job.pitch * real_size_of(job.element)),
      dense("invstd", job.invstd, job.pitch * real_size_of(job.element)),
  };
  for (const Region& a : regions) {
    if (!a.written || !a.start) continue;
    for (const Region& b : regions) {
      if (&a == &b ? a.step == 0 && a.count > 1 : overlap(a, b)) {
        throw std::runtime_error(std::string(a.name) + " is written to, but shares memory with " +
                                 (&a == &b ? "itself" : b.name) + ": clone() it first");
      }
    }
  }
}

double largest_in(const PerChannel& buffer, Element element) {
  if (buffer.is_float32) return FLT_MAX;
  if (element == Element::kFloat16) return 0x1.ffcp15;
  return element == Element::kBFloat16 ? 0x1.fep127 : DBL_MAX;
}

Count count_of(const Shape& shape, int64_t outer) {
  return count_for(double(outer * shape.inner * shape.group_channels),
                   double(outer) / shape.all_rows());
}

}  // namespace

Job make_job(const Shape& shape, const Call& call) {
  Job job{shape, call, false, false, {}, {}, shape.segments * shape.channels, 0, 0, {}};
  job.writes = job.mode != Mode::kLocalSums && (job.out || job.grad_residual);
  job.sums = needs_sums(job);
  require(!job.exchange || within(job.process, 0, job.processes - 1), "no such process");
  require(!job.exchange || job.segments == 1, "segments cannot be synchronised");
  require(!job.mask || job.segments == 1, "segments cannot have a mask");
  require(
      job.group_channels == 1 || (job.mode == Mode::kBatch && !job.mask && !job.running_mean.data),
      "groups cannot have a mask or running statistics, or be synchronised");
  refuse_overlap(job);

  job.count = count_of(job, job.outer);
  job.last_count = job.extra ? count_of(job, job.outer + job.extra) : job.count;
  job.largest_mean = largest_in(job.running_mean, job.element);
  job.largest_variance = largest_in(job.running_var, job.element);
  // Channels with an input bias cannot be compared, so all samples are then of the group's first.
  const double sampled_channels = job.input_bias.data ? 1 : double(job.group_channels);
  for (int i = 0; i < kSamples; ++i) {
    job.samples[i] = job.element_at(rank_of_sample(i, double(job.outer * job.inner))) +
                     rank_of_sample(i, sampled_channels) * job.inner;
  }
  return job;
}

}  // namespace bn
