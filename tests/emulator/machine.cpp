#include "machine.h"

#include <sanitizer/asan_interface.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <utility>
#include <vector>

#include "fiber.h"

namespace emulator {

Index thread_index, block_index, grid_size;

namespace {

constexpr unsigned char kPoison = 0xff;  // NaN in every floating type

// A thread is polling while it waits for other blocks, at a counter or at its cluster's barrier.
enum State { kReady, kAtShuffle, kAtBlockBarrier, kAtGridBarrier, kPolling, kDone, kMixed };

struct Copy {
  void* to;
  const void* from;
  size_t bytes, group;
};

struct Thread {
  Context context;
  void* stack = nullptr;  // once its fiber exists, which then serves one kernel after another
  State state;
  uint64_t value;  // offered to a shuffle, and then received from it
  int distance, width;
  std::vector<Copy> copies;
  size_t committed;
  unsigned arrivals, waits;  // at its cluster's barrier
  bool overlaps;             // it has not yet waited for the earlier launch
};

struct Block {
  State state = kReady;
  std::vector<unsigned char> shared;  // while another block runs
  unsigned waits = 0;                 // the cluster barriers that it has passed
  unsigned waits_needed = 0;          // and those after which no other block reads its memory
};

const Launch* launch;
std::deque<Thread> pool;
std::vector<Block> team;        // the blocks that run together: one, a cluster, or the whole grid
std::vector<unsigned> arrived;  // threads, at each of the cluster's barriers
Thread* current;
Context scheduler;
bool has_moved, yields, watches_reads, watches_writes;
std::string fault;

constexpr char kEndsEarly[] = "a block ends while its cluster may still read its shared memory";

void fail(const char* what) {
  if (fault.empty()) fault = what + (" (block " + std::to_string(block_index.x) + ")");
}

Block& own_block() { return team[block_index.x % team.size()]; }

void wait_as(State state) {
  current->state = state;
  switch_context(current->context, scheduler);
}

template <class Condition>
void poll(Condition holds) {
  while (!holds()) wait_as(kPolling);
  has_moved = true;
}

void thread_main() {
  for (;;) {
    has_moved = true;
    launch->body(launch->argument);
    if (!current->copies.empty()) fail("a thread ended with a copy that it never waited for");
    if (current->overlaps) fail("a thread ended without its wait for the earlier launch");
    wait_as(kDone);
  }
}

unsigned in_order(unsigned i, unsigned count) { return launch->reverse ? count - 1 - i : i; }

State common(State so_far, State next, bool first) {
  if (first || so_far == next) return next;
  return so_far == kPolling || next == kPolling ? kPolling : kMixed;
}

// Runs a warp as far ahead of the others as it can get, and returns where it stopped. Its threads
// go on unless they are at a barrier other than the `released` one.
State run_warp(size_t first_slot, unsigned first_thread, State released) {
  const unsigned lanes = std::min(launch->lanes, launch->threads - first_thread);
  Thread* warp[64];
  for (unsigned lane = 0; lane < lanes; ++lane) warp[lane] = &pool[first_slot + lane];
  for (;; released = kAtShuffle) {
    State state = kMixed;
    for (unsigned i = 0; i < lanes; ++i) {
      const unsigned lane = in_order(i, lanes);
      current = warp[lane];
      if (current->state == released || current->state == kReady || current->state == kPolling) {
        thread_index.x = first_thread + lane;
        watches_reads = current->overlaps;
        current->stack ? switch_context(scheduler, current->context)
                       : start_fiber(scheduler, current->stack, thread_main);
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

// Runs a block until it ends, or waits for other blocks. Its threads start at `slot` in the pool.
State run_block(size_t slot, State released) {
  const unsigned warps = (launch->threads + launch->lanes - 1) / launch->lanes;
  for (;; released = kAtBlockBarrier) {
    State state = kMixed;
    for (unsigned i = 0; i < warps; ++i) {
      const unsigned first = in_order(i, warps) * launch->lanes;
      state = common(state, run_warp(slot + first, first, released), i == 0);
      if (!std::exchange(yields, false)) continue;
      // Other blocks run now, ahead of this one's remaining warps.
      for (unsigned thread = 0; thread < launch->threads; ++thread) {
        const bool is_left = in_order(thread / launch->lanes, warps) > i;
        if (is_left && pool[slot + thread].state == released) pool[slot + thread].state = kReady;
      }
      return kPolling;
    }
    if (state == kMixed) fail("deadlock: threads wait for others that never arrive");
    if (state != kAtBlockBarrier) return state;
  }
}

// Runs each block of the team in turn, as far as it can get, and returns where they stopped.
State take_turns(unsigned first_block, State released) {
  State state = kMixed;
  for (unsigned i = 0; i < team.size() && fault.empty(); ++i) {
    const unsigned rank = in_order(i, team.size());
    Block& block = team[rank];
    if (block.state == released || block.state == kPolling) {
      block_index.x = first_block + rank;
      std::copy(block.shared.begin(), block.shared.end(), shared_memory());
      block.state = run_block(rank * launch->threads, released);
      if (block.state != kDone) {
        std::copy_n(shared_memory(), block.shared.size(), block.shared.begin());
      } else if (block.waits < block.waits_needed) {
        fail(kEndsEarly);
      }
    }
    state = common(state, block.state, i == 0);
  }
  return state;
}

void run_team(unsigned first_block) {
  arrived.clear();
  for (Block& block : team) {
    block.state = kReady;
    block.waits = block.waits_needed = 0;
    block.shared.assign(launch->shared_bytes, kPoison);
  }
  std::for_each_n(pool.begin(), team.size() * launch->threads, [](Thread& thread) {
    thread.state = kReady;
    thread.arrivals = thread.waits = 0;
    thread.overlaps = launch->overlapped;
  });
  for (State state = kReady; state != kDone && fault.empty();) {
    const bool passes_grid_barrier = has_moved = state == kAtGridBarrier;
    if (passes_grid_barrier && !launch->cooperative) {
      fail("deadlock: a grid barrier in a launch that is not cooperative");
    }
    state = take_turns(first_block, passes_grid_barrier ? kAtGridBarrier : kReady);
    if (state == kMixed) fail("deadlock: blocks wait for others that have ended");
    if (state == kPolling && !has_moved) fail("deadlock: blocks wait for a missed arrival");
  }
}

// This library, which has the shared memory too. Unless it is hidden, `_end` is Python's own.
extern "C" __attribute__((visibility("hidden"))) char __ehdr_start[], _end[];

// Whether a GPU thread is running, and the address is neither its own nor the emulator's.
bool is_global(const void* address) {
  const auto is_within = [](const void* at, const void* start, size_t bytes) {
    return uintptr_t(at) - uintptr_t(start) < bytes;
  };
  return is_within(__builtin_frame_address(0), current->stack, kStack) &&
         !is_within(address, current->stack, kStack) &&
         !is_within(address, __ehdr_start, _end - __ehdr_start);
}

void note_read(const void* address) {
  if (!watches_reads || !is_global(address)) return;
  const Trace& earlier = *launch->overlapped;
  if (!earlier.has_released || !earlier.knows_all_writes ||
      earlier.written.count(uintptr_t(address) / 16)) {
    fail("global memory is used before the wait for the earlier launch");
  }
}

void note_write(const void* address) {
  note_read(address);
  if (!watches_writes || !is_global(address)) return;
  if (launch->trace->has_released) {
    launch->trace->written.insert(uintptr_t(address) / 16);
  } else {  // as in most launches, which are then spared the recording
    watches_writes = launch->trace->knows_all_writes = false;
  }
}

}  // namespace

// The kernels are compiled as for ThreadSanitizer, which makes them report every load and store to
// these functions. The sanitizer itself is not linked.
extern "C" {
#define WATCHED(kind, size)                                   \
  void __tsan_##kind##read##size(void* at) { note_read(at); } \
  void __tsan_##kind##write##size(void* at) { note_write(at); }
#define WATCHED_ANYWHERE(size) WATCHED(, size) WATCHED(unaligned_, size)
WATCHED_ANYWHERE(1)
WATCHED_ANYWHERE(2)
WATCHED_ANYWHERE(4)
WATCHED_ANYWHERE(8)
WATCHED_ANYWHERE(16)
WATCHED(, _range)
void __tsan_init() {}
}

void wait_for_earlier_launch() { watches_reads = current->overlaps = false; }

void let_next_launch_start() {
  launch->trace->has_released = true;
  if (current->overlaps) watches_writes = launch->trace->knows_all_writes = false;
}

void block_barrier() { wait_as(kAtBlockBarrier); }
void grid_barrier() { wait_as(kAtGridBarrier); }

void arrive_and_wait(unsigned* counter, unsigned wanted) {
  if (!launch->cooperative) fail("deadlock: a wait for blocks that need not be running");
  ++*counter;
  has_moved = yields = true;
  wait_as(kPolling);
  poll([&] { return *counter >= wanted; });
}

void cluster_arrive() {
  if (launch->cluster == 1) fail("a cluster's barrier in a launch that has no clusters");
  if (current->arrivals != current->waits) fail("a second arrival before the wait of the first");
  if (arrived.size() == current->arrivals) arrived.push_back(0);
  ++arrived[current->arrivals++];
}

void cluster_wait() {
  const unsigned barrier = current->waits, everyone = launch->cluster * launch->threads;
  poll([&] { return barrier < arrived.size() && arrived[barrier] == everyone; });
  own_block().waits = std::max(own_block().waits, ++current->waits);
}

const void* in_block(const void* shared, unsigned rank) {
  if (rank >= launch->cluster) fail("a read from a block that is not in the cluster");
  if (!current->waits) fail("a read from a block that may not have started");
  if (!fault.empty() || &team[rank] == &own_block()) return shared;
  // The owner cannot know that this read is over until the reader has arrived again.
  Block& owner = team[rank];
  owner.waits_needed = std::max(owner.waits_needed, current->arrivals + 1);
  if (owner.state == kDone) fail(kEndsEarly);
  return owner.shared.data() + (static_cast<const unsigned char*>(shared) - shared_memory());
}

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
  note_read(from);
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
  team.resize(next.cooperative ? next.blocks : next.cluster);
  pool.resize(std::max(pool.size(), team.size() * next.threads));
  if (next.trace) *next.trace = {};
  current = &pool.front();
  watches_writes = next.trace;

  constexpr unsigned char kGuard = 0xfe;
  unsigned char* beyond = shared_memory() + next.shared_bytes;
  const size_t spare = kMostShared - next.shared_bytes;
  std::memset(beyond, kGuard, spare);
  ASAN_POISON_MEMORY_REGION(beyond, spare);
  const unsigned teams = next.blocks / team.size();
  for (unsigned i = 0; i < teams && fault.empty(); ++i) run_team(in_order(i, teams) * team.size());
  watches_reads = watches_writes = false;
  ASAN_UNPOISON_MEMORY_REGION(beyond, spare);
  if (spare && (*beyond != kGuard || std::memcmp(beyond, beyond + 1, spare - 1))) {
    fail("a write beyond the block's shared memory");
  }
  if (!fault.empty()) pool.clear();  // fibers that stopped halfway cannot be used again
  return fault;
}

}  // namespace emulator
