// The CPU kernel, for both directions and both variants. A task sums its share of a tile, works out
// each channel's scale and shift (core/channel.h, which has the formulas), and writes. The build
// compiles this file once for each instruction set, which it names in BN_ISA, BN_ISA_ID and
// BN_ISA_BITS.
#include "core/segments.h"
#include "cpu/columns.h"
#include "cpu/groups.h"
#include "cpu/planes.h"
#include "cpu/spatial_reduction.h"

namespace bn::cpu::BN_ISA {
namespace {

template <template <class> class Loops, class S>
void run_task(const Phase& phase, const Job& job, const Task& task, void* scratch) {
  using T = typename S::Element;
  constexpr bool kBackward = S::kBackward;
  // A forward sums alike with every epilogue, so that is compiled once, and once more for masks.
  using Summed = std::conditional_t<kBackward, S, Streams<T, false, Epilogue::kPlain>>;
  using SummedWithMask = std::conditional_t<kBackward, S, Streams<T, false, Epilogue::kMasked>>;
  auto& tile = *static_cast<Tile<Real<T>>*>(scratch);

  find_centres<T, kBackward>(job, task, tile.centres.of);
  if (job.input_bias.data) move_centres<T, kBackward>(job, task, tile.centres.of);
  if constexpr (S::kIsSmooth && kBackward) find_pre_activations<T>(job, task, tile);
  if (phase.sums) {
    for (int i = 0; i < Summed::kSums; ++i) {
      __builtin_memset(tile.totals[i].of, 0, (task.channels + kLanes<float>)*sizeof(double));
    }
    if (job.mask && !kBackward) {
      Loops<SummedWithMask>(job, phase.plan, task).sum(tile);
    } else {
      Loops<Summed>(job, phase.plan, task).sum(tile);
    }
  }
  // A call in two phases has partial sums: the spatial_reduction, or groups that cross tiles.
  if (job.sums && phase.sums != phase.finishes) {
    (phase.finishes ? gather_partial_sums : publish_partial_sums)(job, task, tile.totals,
                                                                  Summed::kSums);
  }
  if (!phase.finishes) return;
  if (job.group_channels > 1) sum_groups<T, kBackward>(job, task, tile, Summed::kSums);
  finish_channels<T, kBackward>(job, task, tile);
  if constexpr (S::kIsSmooth && kBackward) {
    if (keeps_gradients(job)) {
      if (job.mode == Mode::kFixed)
        return;  // in eval the summing pass has written the whole gradient
      if (sizeof(T) > 2 || !loses_digits(job, task, tile)) {
        return Loops<SmoothStreams<T, Pass::kFinish>>(job, phase.plan, task).write(tile);
      }
    }
  }
  if (job.writes) Loops<S>(job, phase.plan, task).write(tile);
}

using TaskFunction = void (*)(const Phase&, const Job&, const Task&, void* scratch);

template <class S>
TaskFunction task_for_streams(Pattern pattern) {
  return pattern == Pattern::kPlanes ? run_task<Planes, S> : run_task<Columns, S>;
}

template <class T, bool Backward>
TaskFunction task_in_direction(const Job& job, Pattern pattern) {
  constexpr Pass kPass = Backward ? Pass::kBackward : Pass::kForward;
  if (Smooth::has(job.activation)) return task_for_streams<SmoothStreams<T, kPass>>(pattern);
  if (job.mask) return task_for_streams<Streams<T, Backward, Epilogue::kMasked>>(pattern);
  // Each epilogue adds to the build, and float64 gains little from the quicker ones.
  if constexpr (sizeof(T) < 8) {
    const bool tests = Backward ? job.grad_residual || job.mode == Mode::kFixed : bool(job.other);
    const bool is_plain = !tests && !job.activation;
    const bool as_relu = Backward ? job.activation_bits && stops_gradient(job.activation)
                                  : job.activation == kReluNumber;
    if (is_plain) return task_for_streams<Streams<T, Backward, Epilogue::kPlain>>(pattern);
    if (!tests && as_relu) return task_for_streams<Streams<T, Backward, Epilogue::kRelu>>(pattern);
  }
  return task_for_streams<Streams<T, Backward, Epilogue::kGeneral>>(pattern);
}

template <class T>
TaskFunction task_for(const Job& job, Pattern pattern) {
  return (job.backward ? task_in_direction<T, true> : task_in_direction<T, false>)(job, pattern);
}

// Points a copy of the phase's job at one of its segments, which the loops take for a whole tensor.
void enter_segment(const Phase& phase, int64_t segment, Job& job) {
  job = phase.job;
  const auto advance = [&](auto*& pointer, int64_t bytes) {
    using Pointer = std::remove_reference_t<decltype(pointer)>;
    if (pointer) pointer = Pointer(uintptr_t(pointer) + segment * bytes);
  };
  const int64_t size = size_of(job.element), bytes = job.outer * job.channels * job.inner * size;
  advance(job.x, bytes);
  advance(job.other, bytes);
  advance(job.out, bytes);
  advance(job.grad_residual, bytes);
  advance(job.activation_bits, phase.bytes_of_bits);
  advance(job.workspace, phase.bytes_of_sums);
  for (void** row :
       {&job.invstd, &job.variance, &job.statistics, &job.mean, &job.shift, &job.grad_input_bias}) {
    advance(*row, job.channels * real_size_of(job.element));
  }
  for (PerChannel* values : {&job.weight, &job.bias, &job.running_mean, &job.running_var,
                             &job.grad_weight, &job.grad_bias, &job.input_bias}) {
    advance(values->data, values->segment_stride * (values->is_float32 ? 4 : size));
  }
  if (segment + 1 == job.segments) {
    job.outer += job.extra;
    job.count = job.last_count;
  }
}

template <class T>
void reduce_segments_as(const Job& job) {
  for (int64_t c = 0; c < job.channels; c += kPacked) {
    const int count = int(lesser<int64_t>(kPacked, job.channels - c));
    Sums<Pack<double>, false> totals{};
    for (int64_t segment = 0; segment < job.segments; ++segment) {
      add_parts<T>(job, segment, Packed{segment * job.channels + c, count}, totals);
    }
    finish_reduction<T>(job, Packed{c, count}, totals);
  }
}

}  // namespace

void reduce_segments(const Job& job) {
  constexpr decltype(&reduce_segments) kByElement[] = {
      reduce_segments_as<float>, reduce_segments_as<Half>, reduce_segments_as<BFloat16>,
      reduce_segments_as<double>};
  kByElement[int(job.element)](job);
}

void run_tasks(const Phase& phase, int64_t first, int64_t last, void* scratch) {
  constexpr decltype(&task_for<float>) kByElement[] = {task_for<float>, task_for<Half>,
                                                       task_for<BFloat16>, task_for<double>};
  const Job& job = phase.job;
  const Plan& plan = phase.plan;
  const TaskFunction run = kByElement[int(job.element)](job, plan.pattern);
  const int64_t tiles = ceil_div(job.channels, plan.tile_channels);
  static_cast<LastCutGroup*>(scratch)->cut_group = nullptr;
  Job own;
  for (int64_t i = first, entered = -1; i < last; ++i) {
    // A second phase starts where the first ended, on the data that is still in cache.
    const int64_t index = job.mode != Mode::kFixed && !phase.sums ? first + last - 1 - i : i;
    Task task{index % tiles * plan.tile_channels, 0, index / tiles, plan.splits};
    task.channels = lesser(plan.tile_channels, job.channels - task.c);
    if (job.segments > 1) {
      const int64_t segment = task.split % job.segments;
      if (segment != entered) enter_segment(phase, entered = segment, own);
      task.split /= job.segments;
    }
    run(phase, job.segments > 1 ? own : job, task, scratch);
  }
  if (plan.bypass) finish_stores_past_cache();
}

}  // namespace bn::cpu::BN_ISA
