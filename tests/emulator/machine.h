// A GPU on one CPU thread: each GPU thread is a fiber that runs until it must wait for others.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <unordered_set>

namespace emulator {

struct Index {
  unsigned x;
};
extern Index thread_index, block_index, grid_size;

constexpr size_t kMostShared = 228 << 10;
unsigned char* shared_memory();  // of the block that is running

// For device code.
void block_barrier();
void grid_barrier();
uint64_t shuffle_xor(uint64_t value, int distance, int width);
// A copy lands only when it is waited for, and its target is poisoned until then.
void start_copy(void* to, const void* from, size_t bytes);
void commit_copies();
void wait_for_copies(size_t still_pending);
void check_aligned(const void* address, size_t bytes);
void arrive_and_wait(unsigned* counter, unsigned wanted);
void cluster_arrive();
void cluster_wait();
const void* in_block(const void* shared, unsigned rank);
void wait_for_earlier_launch();
void let_next_launch_start();

// What a launch has done, as far as it matters to one that starts before it has ended. If it let
// that one start only after its own wait, all memory is settled but what it writes itself.
struct Trace {
  bool has_released = false, knows_all_writes = true;
  std::unordered_set<uintptr_t> written;  // addresses, over 16
};

struct Launch {
  void (*body)(const void*);
  const void* argument;
  unsigned blocks, threads, lanes;
  size_t shared_bytes;
  bool cooperative;
  bool reverse;  // run blocks, warps and lanes last to first: each order hides some races
  unsigned cluster = 1;
  const Trace* overlapped = nullptr;  // of the launch before, if this one starts early
  Trace* trace = nullptr;             // to fill
};

// Returns what went wrong, or nothing.
std::string execute(const Launch& launch);

}  // namespace emulator
