// Fibers. makecontext starts one; after that a switch is a jump, which needs no system call.
#pragma once

#include <sys/mman.h>
#include <ucontext.h>

#include <new>

namespace emulator {

struct Context {
  void* registers[5];
};

// Out of AddressSanitizer's sight, which takes a jump for the unwinding of one stack.
__attribute__((noinline, no_sanitize_address)) inline void jump_to(Context& to) {
  __builtin_longjmp(to.registers, 1);
}

__attribute__((noinline, no_sanitize_address)) inline void switch_context(Context& from,
                                                                          Context& to) {
  if (!__builtin_setjmp(from.registers)) jump_to(to);
}

constexpr size_t kStack = 64 << 10;  // only the pages that are touched cost memory

// Runs `entry`, which must never return, on a new `stack` until it switches back to `from`.
__attribute__((noinline, no_sanitize_address)) inline void start_fiber(Context& from, void*& stack,
                                                                       void (*entry)()) {
  stack = mmap(nullptr, kStack, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE,
               -1, 0);
  if (stack == MAP_FAILED) throw std::bad_alloc();
  madvise(stack, kStack, MADV_NOHUGEPAGE);
  static size_t stagger = 0;  // or every stack's top would fall in the same cache sets
  stagger = (stagger + 320) % 2048;
  ucontext_t context;
  getcontext(&context);
  context.uc_stack.ss_sp = stack, context.uc_stack.ss_size = kStack - stagger;
  context.uc_link = nullptr;
  makecontext(&context, entry, 0);
  if (!__builtin_setjmp(from.registers)) setcontext(&context);
}

}  // namespace emulator
