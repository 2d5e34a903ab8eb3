// CUDA's names for the emulator's parts. The build makes its other CUDA headers empty.
#pragma once

#include "../runtime.h"

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

constexpr auto cudaDevAttrMultiProcessorCount = emulator::kMultiprocessors;
constexpr auto cudaDevAttrWarpSize = emulator::kLanes;
constexpr auto cudaDevAttrMaxSharedMemoryPerBlockOptin = emulator::kSharedPerBlock;
constexpr auto cudaDevAttrMaxSharedMemoryPerMultiprocessor = emulator::kSharedPerMultiprocessor;
constexpr auto cudaDevAttrCooperativeLaunch = emulator::kCooperative;
enum {
  cudaFuncAttributeMaxDynamicSharedMemorySize,
  cudaFuncAttributeNonPortableClusterSizeAllowed
};

enum cudaLaunchAttributeID {
  cudaLaunchAttributeProgrammaticStreamSerialization,
  cudaLaunchAttributeCooperative,
  cudaLaunchAttributeClusterDimension
};
struct cudaLaunchAttribute {
  cudaLaunchAttributeID id;
  struct {
    int programmaticStreamSerializationAllowed, cooperative;
    struct {
      unsigned x, y, z;
    } clusterDim;
  } val;
};
struct cudaLaunchConfig_t {
  dim3 grid, block;
  size_t dynamicSmemBytes;
  cudaStream_t stream;
  cudaLaunchAttribute* attrs;
  unsigned numAttrs;
};
cudaError_t cudaLaunchKernelExC(const cudaLaunchConfig_t* config, const void* kernel,
                                void** arguments);
cudaError_t cudaOccupancyMaxPotentialClusterSize(int* blocks, const void* kernel,
                                                 const cudaLaunchConfig_t* config);

// What vendor.cuh writes in PTX.
namespace bn::gpu {
inline void arrive_and_wait(unsigned* counter, unsigned wanted) {
  emulator::arrive_and_wait(counter, wanted);
}
#if __CUDA_ARCH__ >= 900
using emulator::cluster_arrive, emulator::cluster_wait, emulator::in_block;
using emulator::let_next_launch_start, emulator::wait_for_earlier_launch;
inline void cluster_arrive_unordered() { cluster_arrive(); }
#endif
}  // namespace bn::gpu

inline size_t __cvta_generic_to_shared(const void* pointer) {
  return static_cast<const unsigned char*>(pointer) - emulator::shared_memory();
}
inline void* __cvta_shared_to_generic(size_t address) {
  return emulator::shared_memory() + address;
}

namespace cooperative_groups {
struct this_grid {
  void sync() const { emulator::grid_barrier(); }
};
}  // namespace cooperative_groups

inline void __syncthreads() { emulator::block_barrier(); }
template <class R>
R __shfl_xor_sync(unsigned, R value, int distance) {
  return emulator::shuffle(value, distance, 32);
}
template <class R>
R __ldcg(const R* from) {
  emulator::check_aligned(from, sizeof(R));
  return *from;
}
inline void __stcs(uint4* to, uint4 value) { emulator::store(to, value); }

inline void __pipeline_memcpy_async(void* to, const void* from, size_t bytes) {
  emulator::start_copy(to, from, bytes);
}
inline void __pipeline_commit() { emulator::commit_copies(); }
inline void __pipeline_wait_prior(size_t pending) { emulator::wait_for_copies(pending); }

struct __half2 {
  _Float16 x, y;
};
inline _Float16 __ushort_as_half(uint16_t bits) {
  _Float16 half;
  std::memcpy(&half, &bits, 2);
  return half;
}
inline float __half2float(_Float16 half) { return half; }
inline __half2 __floats2half2_rn(float x, float y) { return {_Float16(x), _Float16(y)}; }

inline uint32_t __floats2bfloat162_rn(float x, float y) {
  const auto round = [](float value) -> uint32_t {
    uint32_t bits;
    std::memcpy(&bits, &value, 4);
    const uint32_t upper = bits >> 16, lower = bits & 0xffff;
    return value != value ? 0x7fff : upper + (lower > 0x8000 || (lower == 0x8000 && upper % 2));
  };
  return round(x) | round(y) << 16;
}
