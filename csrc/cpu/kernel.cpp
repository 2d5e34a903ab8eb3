// The one CPU kernel: sum, meet the team, finish each channel, and write. The build compiles this
// file once per instruction set, and names it in BN_ISA, BN_ISA_ID and BN_ISA_BITS.
#include "core/channel.h"
#include "cpu/columns.h"
#include "cpu/planes.h"

namespace bn::cpu::BN_ISA {
namespace {

template <class W>
void run_task(const Stage& stage, const Share& share) {
  using T = typename W::Streams::Element;
  using R = Real<T>;
  using Totals = typename W::Totals;
  constexpr bool kBackward = W::Streams::kBackward;
  const Job job = stage.job;  // a copy, which no store through its pointers can change
  const W walk(stage.job, stage.plan, share);
  const bool records = share.rank == 0;

  R centres[W::kMostChannels];
  Totals totals[W::kMostChannels];
  for (int64_t g = 0; g < share.channels; ++g) {
    centres[g] = centre_of<T, kBackward>(job, share.c + g), totals[g] = {};
  }
  if (stage.sums) walk.sum(centres, totals);

  if (job.sums && share.team > 1) {
    const auto partials = [&](int64_t rank) {
      return static_cast<Totals*>(job.workspace) + rank * job.channels + share.c;
    };
    if (!stage.finishes) {
      for (int64_t g = 0; g < share.channels; ++g) partials(share.rank)[g] = totals[g];
      return;
    }
    for (int64_t rank = 0; rank < share.team; ++rank) {
      for (int64_t g = 0; g < share.channels; ++g) totals[g] += partials(rank)[g];
    }
  }

  Line<R> lines[W::kMostChannels];
  for (int64_t g = 0, c = share.c; g < share.channels; ++g, ++c) {
    const auto channel = Channel<T, double, kBackward>::load(job, c, centres[g], records);
    const Line<R> line = channel.finish(job, c, totals[g], records);
    lines[g] = {plain_nan<T>(line.centre), plain_nan<T>(line.slope), plain_nan<T>(line.offset),
                plain_nan<T>(line.gain)};
  }
  if (job.writes) walk.write(lines);
}

using Task = void (*)(const Stage&, const Share&);

template <class S>
Task task_for_streams(Walk walk) {
  return walk == Walk::kPlanes ? run_task<Planes<S>> : run_task<Columns<S>>;
}

template <class T>
Task task_for(const Job& job, Walk walk) {
  if (job.backward) {
    const bool general = job.relu || job.grad_residual || job.mode == Mode::kFixed;
    return general ? task_for_streams<Streams<T, true, true>>(walk)
                   : task_for_streams<Streams<T, true, false>>(walk);
  }
  return job.relu || job.other ? task_for_streams<Streams<T, false, true>>(walk)
                               : task_for_streams<Streams<T, false, false>>(walk);
}

}  // namespace

void run_tasks(const Stage& stage, int64_t first, int64_t last) {
  constexpr decltype(&task_for<float>) kByElement[] = {task_for<float>, task_for<Half>,
                                                       task_for<BFloat16>, task_for<double>};
  const Job& job = stage.job;
  const Plan& plan = stage.plan;
  const Task task = kByElement[int(job.element)](job, plan.walk);
  const int64_t tiles = ceil_div(job.channels, plan.group);
  for (int64_t i = first; i < last; ++i) {
    // A second stage starts where the first ended, on the data that is still in cache.
    const int64_t index = job.mode != Mode::kFixed && !stage.sums ? first + last - 1 - i : i;
    const int64_t c = index % tiles * plan.group;
    task(stage, {c, lesser(plan.group, job.channels - c), index / tiles, plan.team});
  }
  if (plan.bypass) finish_stores_past_cache();
}

}  // namespace bn::cpu::BN_ISA
