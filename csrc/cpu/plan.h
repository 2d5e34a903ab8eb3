// A CPU plan as the dispatcher sends it, and what each instruction set's kernels implement.
#pragma once

#include "core/problem.h"

namespace bn::cpu {

enum class Pattern : int64_t { kPlanes, kColumns };
enum class Isa : int64_t { kPortable, kAvx2, kAvx512 };

// A tile is `tile_channels` adjacent channels, and is split over `splits` tasks. With one split
// this is the channel_parallel variant, and with more it is the spatial_reduction.
struct Plan {
  Pattern pattern;
  int64_t workers;        // threads that share the tasks
  int64_t splits;         // tasks per tile
  int64_t tile_channels;  // channels per tile
  int64_t merged_rows;    // short rows merged into one (columns)
  int64_t bypass;         // write past the cache, in runs of whole cache lines
};

// A task keeps its tile's state in memory of its thread's own, as a small stack could not hold it.
constexpr int64_t kMostColumns = 2048, kMostPlanes = 128, kScratchBytes = 364 << 10;
// Planes are cut into pieces of this many elements. A split takes whole pieces, and no longer run
// is summed in single precision.
constexpr int64_t kPiece = 2048;

// One parallel region of a call. It `sums`, or `finishes` the channels and writes, or does both.
struct Phase {
  const Job& job;
  const Plan& plan;
  bool sums, finishes;
  int64_t bytes_of_bits, bytes_of_sums;  // of one segment: its activation's bits, and workspace
};

BN_INLINE constexpr int64_t vector_bytes(Isa isa) { return int64_t(16) << int64_t(isa); }

// kernel.cpp, compiled once for each instruction set. `run_tasks` runs the tasks [first, last) of
// splits * segments * tiles, and `reduce_segments` is the last step of core/segments.h.
namespace portable {
void run_tasks(const Phase& phase, int64_t first, int64_t last, void* scratch);
void reduce_segments(const Job& job);
}  // namespace portable
namespace avx2 {
void run_tasks(const Phase& phase, int64_t first, int64_t last, void* scratch);
void reduce_segments(const Job& job);
}  // namespace avx2
namespace avx512 {
void run_tasks(const Phase& phase, int64_t first, int64_t last, void* scratch);
void reduce_segments(const Job& job);
}  // namespace avx512

}  // namespace bn::cpu
