#include "cpu/launch.h"

#include <sys/mman.h>

#include "core/job.h"
#include "core/segments.h"
#include "cpu/plan.h"

namespace bn::cpu {
namespace {

using Body = void (*)(int64_t begin, int64_t end, void* context);
int32_t (*parallel_for)(int64_t begin, int64_t end, int64_t grain, Body, void* context) = nullptr;
bool asks_for_huge_pages = false;

#ifdef __x86_64__
constexpr decltype(&portable::run_tasks) kByIsa[] = {portable::run_tasks, avx2::run_tasks,
                                                     avx512::run_tasks};
constexpr decltype(&portable::pool) kPoolByIsa[] = {portable::pool, avx2::pool, avx512::pool};
#else
constexpr decltype(&portable::run_tasks) kByIsa[] = {portable::run_tasks};
constexpr decltype(&portable::pool) kPoolByIsa[] = {portable::pool};
#endif

void check_plan(const Shape& shape, const Plan& plan, Isa isa, bool only_writes) {
  require(within(int64_t(isa), 0, best_isa()), "plan: this processor lacks the instructions");
  require(within(int64_t(plan.walk), 0, 1), "plan: unknown walk");
  require(within(plan.workers, 1, 4096) && within(plan.team, 1, 4096),
          "plan: workers or team out of range");
  require(within(plan.group, 1, shape.channels) && within(plan.fold, 1, kMostColumns),
          "plan: group or fold out of range");
  const int64_t lanes = vector_bytes(isa) / real_size_of(shape.element);
  const int64_t row = shape.channels * shape.inner, width = plan.group * shape.inner;
  if (plan.walk == Walk::kPlanes) {
    require(plan.group <= (only_writes ? kMostColumns : kMostPlanes) && plan.fold == 1,
            "plan: too many planes in a tile");
  } else {
    require(width <= kMostColumns / plan.fold, "plan: too many columns in a tile");
    require(width == row || (plan.fold == 1 && width % lanes == 0),
            "plan: a tile must be a whole row, or whole vectors of an unfolded one");
  }
  const int64_t unit = plan.walk == Walk::kPlanes ? shape.inner : width;
  const int64_t line = 64 / size_of(shape.element);
  require(
      !plan.bypass || (shape.element != Element::kFloat64 && unit % line == 0 && row % line == 0),
      "plan: only whole cache lines can bypass the cache, and no float64");
}

// That the walk addresses in a segment of `outer` rows.
int64_t bytes_of_bits_in(int64_t outer, const Shape& shape, const Plan& plan, Isa isa) {
  const int64_t lanes = vector_bytes(isa) / real_size_of(shape.element);
  const int64_t row = shape.channels * shape.inner;
  const int64_t words = plan.walk == Walk::kPlanes
                            ? outer * shape.channels * ceil_div(shape.inner, lanes)
                            : ceil_div(outer, plan.fold) * ceil_div(row * plan.fold, lanes);
  return words * ceil_div(lanes, 8);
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

// Counts the real positions, and takes the pivot's samples from among them.
void survey_mask(Job& job) {
  constexpr int64_t kChunk = 240;  // so that a byte holds its count, and the loop is whole vectors
  const int64_t positions = job.positions(), chunked = positions / kChunk * kChunk;
  const auto real_in_chunk = [&](int64_t at) {
    uint8_t count = 0;
    for (int i = 0; i < kChunk; ++i) count += job.mask[at + i] != 0;
    return count;
  };
  int64_t count = 0;
  for (int64_t at = 0; at < chunked; at += kChunk) count += real_in_chunk(at);
  for (int64_t at = chunked; at < positions; ++at) count += job.mask[at] != 0;
  job.tally = tally_for(double(count));
  if (job.backward) return;
  for (int64_t i = 0, start = 0, before = 0; i < kSamples; ++i) {
    const int64_t rank = rank_of_sample(int(i), job.tally.count);
    for (int64_t own; start < chunked && before + (own = real_in_chunk(start)) <= rank;) {
      before += own, start += kChunk;
    }
    int64_t at = lesser(start, positions - 1);
    for (int64_t seen = before; at + 1 < positions && (seen += job.mask[at] != 0) <= rank;) ++at;
    job.samples[i] = job.element_at(at);
  }
}

void* scratch_of_thread() {
  struct alignas(64) Scratch {
    char bytes[kScratchBytes];
  };
  thread_local const std::unique_ptr<Scratch> scratch(new Scratch());
  return scratch.get();
}

void run_stage(const Stage& stage, Isa isa) {
  struct Region {
    const Stage& stage;
    Isa isa;
    int64_t tasks, workers;
  };
  const int64_t tasks =
      stage.plan.team * stage.job.segments * ceil_div(stage.job.channels, stage.plan.group);
  Region region{stage, isa, tasks, lesser(tasks, stage.plan.workers)};
  const Body body = [](int64_t begin, int64_t end, void* context) {
    const Region& r = *static_cast<Region*>(context);
    kByIsa[int(r.isa)](r.stage, r.tasks * begin / r.workers, r.tasks * end / r.workers,
                       scratch_of_thread());
  };
  if (region.workers == 1) return body(0, 1, &region);
  require(parallel_for && parallel_for(0, region.workers, 1, body, &region) == 0,
          "torch's thread pool failed");
}

class PreparedForCpu final : public Prepared {
 public:
  PreparedForCpu(const Request& request, const Fields& fields)
      : shape_(request.shape),
        isa_(Isa(request.device)),
        plan_{Walk(fields.choice("walk", {"planes", "columns"})),
              fields.number("workers"),
              fields.number("team"),
              fields.number("group"),
              fields.number("fold"),
              fields.number("bypass")} {
    check_plan(shape_, plan_, isa_, request.only_writes), team = plan_.team;
    bits_apart_ = bytes_of_bits_in(shape_.outer, shape_, plan_, isa_);
    bytes_of_bits = (shape_.segments - 1) * bits_apart_ +
                    bytes_of_bits_in(shape_.outer + shape_.extra, shape_, plan_, isa_);
    const bool sums_squares =
        request.other_activation && !request.two_sloped && size_of(shape_.element) == 2;
    const int64_t sums = request.backward ? 3 + sums_squares : 2;
    sums_apart_ = team > 1 ? team * shape_.channels * sums * sizeof(double) : 0;
    workspace_bytes = bytes_of_parts(shape_, request.backward) + shape_.segments * sums_apart_;
  }

  void run(const Call& call) const override {
    Job whole = make_job(shape_, call);
    if (whole.mask && needs_count(whole)) survey_mask(whole);
    const Job job = before_pooling(whole);
    Plan plan = plan_;
    plan.bypass = plan.bypass && is_aligned(job.out, 64) && is_aligned(job.grad_residual, 64);
    if (asks_for_huge_pages && job.writes) {
      const int64_t bytes = job.elements() * size_of(job.element);
      advise_huge_pages(job.out, bytes);
      advise_huge_pages(job.grad_residual, bytes);
    }
    const bool meets = job.sums && team > 1;
    if (meets) run_stage({job, plan, true, false, bits_apart_, sums_apart_}, isa_);
    run_stage({job, plan, job.sums && !meets, true, bits_apart_, sums_apart_}, isa_);
    if (is_pooled(whole)) kPoolByIsa[int(isa_)](whole);
    if (job.batches && is_in_step(job)) ++*job.batches;
  }

 private:
  Shape shape_;
  Isa isa_;
  Plan plan_;
  int64_t bits_apart_, sums_apart_;  // bytes, from one segment to the next
};

std::shared_ptr<const Prepared> prepare(const Request& request, const Fields& plan) {
  return std::make_shared<PreparedForCpu>(request, plan);
}

}  // namespace

const Backend backend{kInterface, 1, prepare};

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

void use_huge_pages(bool asks) { asks_for_huge_pages = asks; }

}  // namespace bn::cpu
