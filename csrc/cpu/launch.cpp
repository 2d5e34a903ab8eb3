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
constexpr decltype(&portable::reduce_segments) kReduceSegmentsByIsa[] = {
    portable::reduce_segments, avx2::reduce_segments, avx512::reduce_segments};
#else
constexpr decltype(&portable::run_tasks) kByIsa[] = {portable::run_tasks};
constexpr decltype(&portable::reduce_segments) kReduceSegmentsByIsa[] = {portable::reduce_segments};
#endif

void check_plan(const Shape& shape, const Plan& plan, Isa isa, bool only_writes) {
  require(within(int64_t(isa), 0, best_isa()), "plan: this processor lacks the instructions");
  require(within(int64_t(plan.pattern), 0, 1), "plan: unknown pattern");
  require(within(plan.workers, 1, 4096) && within(plan.splits, 1, 4096),
          "plan: workers or splits out of range");
  require(
      within(plan.tile_channels, 1, shape.channels) && within(plan.merged_rows, 1, kMostColumns),
      "plan: tile_channels or merged_rows out of range");
  const int64_t lanes = vector_bytes(isa) / real_size_of(shape.element);
  const int64_t row = shape.channels * shape.inner, width = plan.tile_channels * shape.inner;
  if (plan.pattern == Pattern::kPlanes) {
    require(
        plan.tile_channels <= (only_writes ? kMostColumns : kMostPlanes) && plan.merged_rows == 1,
        "plan: too many planes in a tile");
  } else {
    require(width <= kMostColumns / plan.merged_rows, "plan: too many columns in a tile");
    require(width == row || (plan.merged_rows == 1 && width % lanes == 0),
            "plan: a tile must be a whole row, or whole vectors of one that is not merged");
  }
  const int64_t unit = plan.pattern == Pattern::kPlanes ? shape.inner : width;
  const int64_t cache_line = 64 / size_of(shape.element);
  require(!plan.bypass || (shape.element != Element::kFloat64 && unit % cache_line == 0 &&
                           row % cache_line == 0),
          "plan: only whole cache lines can bypass the cache, and no float64");
}

// The bytes of activation bits that the pattern addresses in a segment of `outer` rows.
int64_t bytes_of_bits_in(int64_t outer, const Shape& shape, const Plan& plan, Isa isa) {
  const int64_t lanes = vector_bytes(isa) / real_size_of(shape.element);
  const int64_t row = shape.channels * shape.inner;
  const int64_t words =
      plan.pattern == Pattern::kPlanes
          ? outer * shape.channels * ceil_div(shape.inner, lanes)
          : ceil_div(outer, plan.merged_rows) * ceil_div(row * plan.merged_rows, lanes);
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
void summarise_mask(Job& job) {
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
  job.count = count_for(double(count));
  if (job.backward) return;
  for (int64_t i = 0, start = 0, before = 0; i < kSamples; ++i) {
    const int64_t rank = rank_of_sample(int(i), job.count.values);
    for (int64_t own; start < chunked && before + (own = real_in_chunk(start)) <= rank;) {
      before += own;
      start += kChunk;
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

void run_phase(const Phase& phase, Isa isa) {
  struct Region {
    const Phase& phase;
    Isa isa;
    int64_t tasks, workers;
  };
  const int64_t tasks = phase.plan.splits * phase.job.segments *
                        ceil_div(phase.job.channels, phase.plan.tile_channels);
  Region region{phase, isa, tasks, lesser(tasks, phase.plan.workers)};
  const Body body = [](int64_t begin, int64_t end, void* context) {
    const Region& r = *static_cast<Region*>(context);
    kByIsa[int(r.isa)](r.phase, r.tasks * begin / r.workers, r.tasks * end / r.workers,
                       scratch_of_thread());
  };
  if (region.workers == 1) return body(0, 1, &region);
  require(parallel_for && parallel_for(0, region.workers, 1, body, &region) == 0,
          "torch's thread pool failed");
}

// The channel-parallel variant: one task sums a tile and writes it, in a single parallel region. A
// call with nothing to sum also runs this way, since its tasks need nothing from each other.
void run_channel_parallel(Phase phase, Isa isa) { run_phase(phase, isa); }

// The spatial reduction: several tasks share each tile. torch's thread pool has no barrier, so they
// sum in one parallel region, and add up their partial sums and write in a second. Tiles that share
// a group need each other's sums too, and so also run this way.
void run_spatial_reduction(Phase phase, Isa isa) {
  phase.finishes = false;
  run_phase(phase, isa);
  phase.sums = false;
  phase.finishes = true;
  run_phase(phase, isa);
}

class PreparedForCpu final : public Prepared {
 public:
  PreparedForCpu(const Problem& problem, Element element, int64_t device, const Fields& fields)
      : shape_(problem.shape(element)),
        isa_(Isa(device)),
        plan_{Pattern(fields.choice("pattern", {"planes", "columns"})),
              fields.number("workers"),
              fields.number("splits"),
              fields.number("tile_channels"),
              fields.number("merged_rows"),
              fields.number("bypass")} {
    check_plan(shape_, plan_, isa_, problem.only_writes);
    splits = plan_.splits;
    bits_apart_ = bytes_of_bits_in(shape_.outer, shape_, plan_, isa_);
    bytes_of_bits = (shape_.segments - 1) * bits_apart_ +
                    bytes_of_bits_in(shape_.outer + shape_.extra, shape_, plan_, isa_);
    const bool sums_squares =
        problem.other_activation && !problem.piecewise_linear && size_of(shape_.element) == 2;
    const int64_t sums = problem.backward ? 3 + sums_squares : 2;
    const bool cuts_groups = plan_.tile_channels % shape_.group_channels != 0;
    sums_apart_ = splits > 1 || cuts_groups ? splits * shape_.channels * sums * sizeof(double) : 0;
    workspace_bytes =
        bytes_of_segment_parts(shape_, problem.backward) + shape_.segments * sums_apart_;
  }

  void run(const Call& call) const override {
    Job whole = make_job(shape_, call);
    if (whole.mask && needs_count(whole)) summarise_mask(whole);
    const Job job = for_each_segment(whole);
    Plan plan = plan_;
    plan.bypass = plan.bypass && is_aligned(job.out, 64) && is_aligned(job.grad_residual, 64);
    if (asks_for_huge_pages && job.writes) {
      const int64_t bytes = job.elements() * size_of(job.element);
      advise_huge_pages(job.out, bytes);
      advise_huge_pages(job.grad_residual, bytes);
    }
    (sums_apart_ && job.sums ? run_spatial_reduction : run_channel_parallel)(
        {job, plan, job.sums, true, bits_apart_, sums_apart_}, isa_);
    if (reduces_segments(whole)) kReduceSegmentsByIsa[int(isa_)](whole);
    if (job.batches && is_in_step(job)) ++*job.batches;
  }

 private:
  Shape shape_;
  Isa isa_;
  Plan plan_;
  int64_t bits_apart_, sums_apart_;  // bytes, from one segment to the next
};

std::shared_ptr<const Prepared> prepare(const Problem& problem, Element element, int64_t device,
                                        const Fields& plan) {
  return std::make_shared<PreparedForCpu>(problem, element, device, plan);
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
