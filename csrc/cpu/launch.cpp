#include "cpu/launch.h"

#include <sys/mman.h>

#include "core/job.h"
#include "cpu/plan.h"

namespace bn::cpu {
namespace {

using Body = void (*)(int64_t begin, int64_t end, void* context);
int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, Body, void* context) = nullptr;

#ifdef __x86_64__
constexpr decltype(&portable::run_tasks) kByIsa[] = {portable::run_tasks, avx2::run_tasks,
                                                     avx512::run_tasks};
#else
constexpr decltype(&portable::run_tasks) kByIsa[] = {portable::run_tasks};
#endif

void check_plan(const Job& job, const Setup& setup) {
  const Plan& plan = setup.plan;
  require(within(int64_t(setup.isa), 0, best_isa()), "plan: this processor lacks the instructions");
  require(within(int64_t(plan.walk), 0, 1), "plan: unknown walk");
  require(within(plan.workers, 1, 4096) && within(plan.team, 1, 4096),
          "plan: workers or team out of range");
  require(within(plan.group, 1, job.channels) && within(plan.fold, 1, kMostColumns),
          "plan: group or fold out of range");
  const int64_t lanes = vector_bytes(setup.isa) / real_size_of(job.element);
  int64_t words = job.outer * job.channels * ceil_div(job.inner, lanes);
  if (plan.walk == Walk::kPlanes) {
    require(plan.group <= kMostPlanes && plan.fold == 1, "plan: too many planes in a tile");
  } else {
    require(plan.group * job.inner <= kMostColumns / plan.fold, "plan: too many columns in a tile");
    require(plan.group == job.channels || (plan.fold == 1 && plan.group * job.inner % lanes == 0),
            "plan: a tile must be a whole row, or whole vectors of an unfolded one");
    words = ceil_div(job.outer, plan.fold) * ceil_div(job.channels * job.inner * plan.fold, lanes);
  }
  const int64_t unit = plan.walk == Walk::kPlanes ? job.inner : plan.group * job.inner;
  require(!plan.bypass || (job.element == Element::kFloat32 && unit % 16 == 0 &&
                           job.channels * job.inner % 16 == 0 && is_aligned(job.out, 64) &&
                           is_aligned(job.grad_residual, 64)),
          "plan: only whole cache lines of float32 can bypass the cache");
  require(!job.mask || job.mask_bytes >= words * ceil_div(lanes, 8), "plan: the mask is too small");
  const int64_t partials = plan.team * job.channels * (job.backward ? 3 : 2) * sizeof(double);
  require(!job.sums || plan.team == 1 || (job.workspace && job.workspace_bytes >= partials),
          "plan: the workspace is too small");
}

// A large output is usually fresh from the kernel, and faulting it in by 4 KB pages would take
// longer than computing it. This is only advice, so its failure is of no consequence.
void advise_huge_pages(void* tensor, int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHuge = 2 << 20;
  if (!tensor || bytes < int64_t(2 * kHuge)) return;
  const uintptr_t start = reinterpret_cast<uintptr_t>(tensor);
  const uintptr_t first = (start + kHuge - 1) / kHuge * kHuge,
                  last = (start + bytes) / kHuge * kHuge;
  madvise(reinterpret_cast<void*>(first), last - first, MADV_HUGEPAGE);
#endif
}

void run_stage(const Stage& stage, Isa isa) {
  struct Region {
    const Stage& stage;
    Isa isa;
    int64_t tasks, workers;
  };
  const int64_t tasks = ceil_div(stage.job.channels, stage.plan.group) * stage.plan.team;
  Region region{stage, isa, tasks, lesser(tasks, stage.plan.workers)};
  const Body body = [](int64_t begin, int64_t end, void* context) {
    const Region& r = *static_cast<Region*>(context);
    kByIsa[int(r.isa)](r.stage, r.tasks * begin / r.workers, r.tasks * end / r.workers);
  };
  if (region.workers == 1) return body(0, 1, &region);
  require(parallel_for && parallel_for(0, region.workers, 1, body, &region) == 0,
          "torch's thread pool failed");
}

}  // namespace

int best_isa() {
#ifdef __x86_64__
  if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma")) return 0;
  const bool wide = __builtin_cpu_supports("avx512f") && __builtin_cpu_supports("avx512bw") &&
                    __builtin_cpu_supports("avx512dq") && __builtin_cpu_supports("avx512vl");
  return wide ? 2 : 1;
#else
  return 0;
#endif
}

void use_thread_pool(uintptr_t address) {
  parallel_for = reinterpret_cast<decltype(parallel_for)>(address);
}

void run(std::string_view packed_setup, std::string_view packed_call) {
  const Setup setup = unpack<Setup>(packed_setup);
  const Job job = make_job(setup.shape, unpack<Call>(packed_call));
  check_plan(job, setup);
  if (setup.huge_pages && job.writes) {
    const int64_t bytes = job.outer * job.channels * job.inner * size_of(job.element);
    advise_huge_pages(job.out, bytes);
    advise_huge_pages(job.grad_residual, bytes);
  }
  const bool meets = job.sums && setup.plan.team > 1;
  if (meets) run_stage({job, setup.plan, true, false}, setup.isa);
  run_stage({job, setup.plan, job.sums && !meets, true}, setup.isa);
  if (job.batches) ++*job.batches;
}

}  // namespace bn::cpu
