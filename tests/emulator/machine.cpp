#include "machine.h"

#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <vector>

#include "fiber.h"

namespace emulator {

Index thread_index, block_index, grid_size;

namespace {

constexpr unsigned char kPoison = 0xff;  // NaN in every floating type

enum State { kReady, kAtShuffle, kAtBlockBarrier, kAtGridBarrier, kDone, kMixed };

struct Copy {
  void* to;
  const void* from;
  size_t bytes, group;
};

struct Thread {
  Context context;
  bool started = false;  // its fiber exists, and is between two kernels
  State state;
  uint64_t value;  // offered to a shuffle, and then received from it
  int distance, width;
  std::vector<Copy> copies;
  size_t committed;
};

const Launch* launch;
std::deque<Thread> pool;
Thread* current;
Context scheduler;
std::string fault;

void fail(const char* what) {
  if (fault.empty()) fault = what + (" (block " + std::to_string(block_index.x) + ")");
}

void wait_as(State state) {
  current->state = state;
  switch_context(current->context, scheduler);
}

void thread_main() {
  for (;;) {
    launch->body(launch->argument);
    if (!current->copies.empty()) fail("a thread ended with a copy that it never waited for");
    wait_as(kDone);
  }
}

unsigned in_order(unsigned i, unsigned count) { return launch->reverse ? count - 1 - i : i; }

State common(State so_far, State next, bool first) {
  return first || so_far == next ? next : kMixed;
}

// Runs a warp as far ahead of the others as it can get, and returns where it stopped.
State run_warp(size_t first_slot, unsigned first_thread) {
  const unsigned lanes = std::min(launch->lanes, launch->threads - first_thread);
  Thread* warp[64];
  for (unsigned lane = 0; lane < lanes; ++lane) warp[lane] = &pool[first_slot + lane];
  for (;;) {
    State state = kMixed;
    for (unsigned i = 0; i < lanes; ++i) {
      const unsigned lane = in_order(i, lanes);
      current = warp[lane], thread_index.x = first_thread + lane;
      if (current->started) {
        switch_context(scheduler, current->context);
      } else {
        current->started = true;
        start_fiber(scheduler, thread_main);
      }
      state = common(state, current->state, i == 0);
    }
    if (state != kAtShuffle) return state;
    uint64_t offered[64];
    for (unsigned lane = 0; lane < lanes; ++lane) offered[lane] = warp[lane]->value;
    for (unsigned lane = 0; lane < lanes; ++lane) {
      const unsigned source = lane ^ warp[lane]->distance, width = warp[lane]->width;
      if (source < lanes && source / width == lane / width) warp[lane]->value = offered[source];
    }
  }
}

// Runs a block until it ends or reaches a grid barrier. Its threads start at `slot` in the pool.
State run_block(unsigned block, size_t slot) {
  block_index.x = block;
  const unsigned warps = (launch->threads + launch->lanes - 1) / launch->lanes;
  State state = kAtBlockBarrier;
  while (state == kAtBlockBarrier) {
    for (unsigned i = 0; i < warps; ++i) {
      const unsigned first = in_order(i, warps) * launch->lanes;
      state = common(state, run_warp(slot + first, first), i == 0);
    }
  }
  if (state == kMixed) fail("deadlock: threads wait for others that never arrive");
  return state;
}

void run_independent_blocks() {
  for (unsigned i = 0; i < launch->blocks && fault.empty(); ++i) {
    std::memset(shared_memory(), kPoison, launch->shared_bytes);
    if (run_block(in_order(i, launch->blocks), 0) == kAtGridBarrier) {
      fail("deadlock: a grid barrier in a launch that is not cooperative");
    }
  }
}

void run_cooperative_blocks() {
  const size_t bytes = launch->shared_bytes;
  std::vector<unsigned char> saved(launch->blocks * bytes + 1, kPoison);
  State state = kAtGridBarrier;
  while (state == kAtGridBarrier) {
    for (unsigned i = 0; i < launch->blocks && fault.empty(); ++i) {
      const size_t block = in_order(i, launch->blocks);
      std::memcpy(shared_memory(), &saved[block * bytes], bytes);
      state = common(state, run_block(block, block * launch->threads), i == 0);
      std::memcpy(&saved[block * bytes], shared_memory(), bytes);
    }
    if (state == kMixed) fail("deadlock: blocks wait for others that have ended");
    if (!fault.empty()) return;
  }
}

}  // namespace

void block_barrier() { wait_as(kAtBlockBarrier); }
void grid_barrier() { wait_as(kAtGridBarrier); }

uint64_t shuffle_xor(uint64_t value, int distance, int width) {
  current->value = value, current->distance = distance, current->width = width;
  wait_as(kAtShuffle);
  return current->value;
}

void check_aligned(const void* address, size_t bytes) {
  if (reinterpret_cast<uintptr_t>(address) % bytes) fail("misaligned address");
}

void start_copy(void* to, const void* from, size_t bytes) {
  check_aligned(to, bytes), check_aligned(from, bytes);
  std::memset(to, kPoison, bytes);
  current->copies.push_back({to, from, bytes, current->committed});
}

void commit_copies() { ++current->committed; }

void wait_for_copies(size_t still_pending) {
  auto& copies = current->copies;
  auto copy = copies.begin();
  for (; copy != copies.end() && copy->group + still_pending < current->committed; ++copy) {
    std::memcpy(copy->to, copy->from, copy->bytes);
  }
  copies.erase(copies.begin(), copy);
}

std::string execute(const Launch& next) {
  launch = &next, grid_size.x = next.blocks;
  fault.clear();
  const size_t needed = size_t(next.threads) * (next.cooperative ? next.blocks : 1);
  if (pool.size() < needed) pool.resize(needed);

  constexpr unsigned char kGuard = 0xfe;
  unsigned char* beyond = shared_memory() + next.shared_bytes;
  const size_t spare = kMostShared - next.shared_bytes;
  std::memset(beyond, kGuard, spare);
  ASAN_POISON_MEMORY_REGION(beyond, spare);
  next.cooperative ? run_cooperative_blocks() : run_independent_blocks();
  ASAN_UNPOISON_MEMORY_REGION(beyond, spare);
  if (spare && (*beyond != kGuard || std::memcmp(beyond, beyond + 1, spare - 1))) {
    fail("a write beyond the block's shared memory");
  }
  if (!fault.empty()) pool.clear();  // fibers that stopped halfway cannot be used again
  return fault;
}

}  // namespace emulator
