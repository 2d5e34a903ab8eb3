// The part of the CUDA and HIP runtimes that csrc/gpu uses. The headers under include/ name it.
#pragma once

#include <cstring>

#include "machine.h"

#define __host__
#define __device__
#define __global__
#define __shared__
#define __grid_constant__
#define __launch_bounds__(...)

#define threadIdx emulator::thread_index
#define blockIdx emulator::block_index
#define gridDim emulator::grid_size

struct dim3 {
  unsigned x;
  explicit dim3(unsigned x) : x(x) {}
};

inline uint32_t __umulhi(uint32_t a, uint32_t b) { return uint64_t(a) * b >> 32; }
inline uint64_t __umul64hi(uint64_t a, uint64_t b) { return __uint128_t(a) * b >> 64; }
inline void atomicAdd(unsigned long long* to, unsigned long long value) { *to += value; }

namespace emulator {

template <class R>
R shuffle(R value, int distance, int width) {
  uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof value);
  bits = shuffle_xor(bits, distance, width);
  std::memcpy(&value, &bits, sizeof value);
  return value;
}

template <class V>
void store(V* to, V value) {
  check_aligned(to, sizeof value);
  std::memcpy(to, &value, sizeof value);
}

enum Attribute {
  kMultiprocessors,
  kLanes,
  kSharedPerMultiprocessor,
  kSharedPerBlock,
  kAsync,
  kCooperative,
  kSharedGranule,
  kLargestCluster
};

}  // namespace emulator

#ifdef __HIP__
#define EMULATED(name) hip##name
#else
#define EMULATED(name) cuda##name
#endif

enum EMULATED(Error_t) {
  EMULATED(Success),
  EMULATED(ErrorCooperativeLaunchTooLarge),
  EMULATED(ErrorNotSupported),
  EMULATED(ErrorLaunchFailure),
};
using EmulatedError = EMULATED(Error_t);
using EMULATED(Stream_t) = void*;
struct EMULATED(FuncAttributes) {
  int ptxVersion, binaryVersion;
};

EmulatedError EMULATED(GetLastError)();
const char* EMULATED(GetErrorString)(EmulatedError error);
EmulatedError EMULATED(GetDevice)(int* device);
EmulatedError EMULATED(SetDevice)(int device);
EmulatedError EMULATED(DeviceGetAttribute)(int* value, emulator::Attribute attribute, int device);
EmulatedError EMULATED(FuncGetAttributes)(EMULATED(FuncAttributes) * attributes,
                                          const void* kernel);
EmulatedError EMULATED(FuncSetAttribute)(const void* kernel, int attribute, int value);
EmulatedError EMULATED(OccupancyMaxActiveBlocksPerMultiprocessor)(int* blocks, const void* kernel,
                                                                  int threads, size_t shared_bytes);
EmulatedError EMULATED(LaunchKernel)(const void* kernel, dim3 grid, dim3 block, void** arguments,
                                     size_t shared_bytes, void* stream);
