// The two cards: their description, their memory, and copies.
#include <sys/mman.h>

#include <cstdlib>
#include <cstring>
#include <map>
#include <mutex>
#include <utility>

#include "mock.h"

namespace {

constexpr int kCards = 2, kPinned = kCards;  // pinned host memory counts as one more place
constexpr size_t kMemory = size_t(80) << 30;

struct Block {
  size_t bytes;
  int place;
};
std::map<const char*, Block> blocks;
size_t used[kCards + 1];
std::mutex tables;
thread_local cudaError_t last_error;

cudaError_t allocate(void** out, size_t bytes, int place) {
  const std::lock_guard lock(tables);
  if (bytes > kMemory - used[place]) return failed(cudaErrorMemoryAllocation);
  // Only the pages that are touched cost memory.
  constexpr int kFlags = MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE;
  *out = mmap(nullptr, bytes + 1, PROT_READ | PROT_WRITE, kFlags, -1, 0);
  if (*out == MAP_FAILED) return failed(cudaErrorMemoryAllocation);
  blocks[static_cast<char*>(*out)] = {bytes, place}, used[place] += bytes;
  return cudaSuccess;
}

// A card's index, kPinned, or -1 for ordinary host memory.
int place_of(const void* pointer) {
  const std::lock_guard lock(tables);
  auto block = blocks.upper_bound(static_cast<const char*>(pointer));
  if (block == blocks.begin()) return -1;
  return --block, pointer < block->first + block->second.bytes ? block->second.place : -1;
}

}  // namespace

thread_local int current_device = 0;
cudaError_t failed(cudaError_t error) { return last_error = error; }

extern "C" {

long mock_launches = 0, mock_clustered_launches = 0, mock_waits = 0;
bool mock_has_values = true;

cudaError_t cudaGetLastError() { return std::exchange(last_error, cudaSuccess); }
const char* cudaGetErrorName(cudaError_t error) { return cudaGetErrorString(error); }
const char* cudaGetErrorString(cudaError_t error) {
  switch (error) {
    case cudaErrorMemoryAllocation:
      return "out of memory";
    case cudaErrorStreamCaptureUnsupported:
      return "operation not permitted when stream is capturing";
    case cudaErrorStreamCaptureInvalidated:
      return "operation failed due to a previous error during capture";
    default:
      return "an error on the mock card";
  }
}

cudaError_t cudaGetDeviceCount(int* count) { return *count = kCards, cudaSuccess; }
cudaError_t cudaGetDevice(int* device) { return *device = current_device, cudaSuccess; }
cudaError_t cudaSetDevice(int device) {
  if (device < 0 || device >= kCards) return failed(cudaErrorInvalidDevice);
  return current_device = device, cudaSuccess;
}
cudaError_t cudaDriverGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }
cudaError_t cudaRuntimeGetVersion(int* version) { return *version = CUDART_VERSION, cudaSuccess; }

// An H100's. The second card has one multiprocessor fewer, so that the two have different plans.
cudaError_t cudaGetDeviceProperties(cudaDeviceProp* card, int device) {
  *card = {};
  std::strcpy(card->name, "the mock card");
  card->major = 9, card->multiProcessorCount = 132 - device, card->warpSize = 32;
  card->totalGlobalMem = kMemory, card->l2CacheSize = 50 << 20, card->unifiedAddressing = 1;
  card->maxThreadsPerBlock = card->maxThreadsDim[0] = card->maxThreadsDim[1] = 1024;
  card->maxThreadsDim[2] = 64, card->maxGridSize[0] = 0x7fffffff;
  card->maxGridSize[1] = card->maxGridSize[2] = 65535;
  card->maxThreadsPerMultiProcessor = 2048, card->maxBlocksPerMultiProcessor = 32;
  card->regsPerBlock = card->regsPerMultiprocessor = 65536, card->sharedMemPerBlock = 48 << 10;
  card->sharedMemPerBlockOptin = 227 << 10, card->sharedMemPerMultiprocessor = 228 << 10;
  return cudaSuccess;
}
cudaError_t cudaDeviceGetAttribute(int* value, cudaDeviceAttr, int) {
  return *value = 1, cudaSuccess;
}
cudaError_t cudaDeviceCanAccessPeer(int* can, int, int) { return *can = 0, cudaSuccess; }

cudaError_t cudaMalloc(void** out, size_t bytes) { return allocate(out, bytes, current_device); }
cudaError_t cudaHostAlloc(void** out, size_t bytes, unsigned) {
  return allocate(out, bytes, kPinned);
}
cudaError_t cudaFree(void* pointer) {
  if (!pointer) return cudaSuccess;
  if (const cudaError_t error = cudaDeviceSynchronize()) return error;
  const std::lock_guard lock(tables);
  const Block block = blocks.extract(static_cast<char*>(pointer)).mapped();
  munmap(pointer, block.bytes + 1), used[block.place] -= block.bytes;
  return cudaSuccess;
}
cudaError_t cudaFreeHost(void* pointer) { return cudaFree(pointer); }
cudaError_t cudaMemGetInfo(size_t* free, size_t* total) {
  return *free = kMemory - used[current_device], *total = kMemory, cudaSuccess;
}
cudaError_t cudaPointerGetAttributes(cudaPointerAttributes* found, const void* pointer) {
  *found = {};
  if (const int place = place_of(pointer); place >= 0) {
    found->type = place == kPinned ? cudaMemoryTypeHost : cudaMemoryTypeDevice;
    found->device = place % kCards;
  }
  return cudaSuccess;
}

// With no values only single numbers move, such as a count that the host reads.
cudaError_t cudaMemcpyAsync(void* to, const void* from, size_t bytes, cudaMemcpyKind,
                            cudaStream_t stream) {
  const Work copy = [=] { std::memmove(to, from, mock_has_values || bytes <= 8 ? bytes : 0); };
  if (place_of(to) >= 0 && place_of(from) >= 0) return mock_submit(stream, copy), cudaSuccess;
  // Host memory that is not pinned may be gone when the call has returned.
  if (const cudaError_t error = cudaStreamSynchronize(stream)) return error;
  return copy(), cudaSuccess;
}
cudaError_t cudaMemcpy(void* to, const void* from, size_t bytes, cudaMemcpyKind kind) {
  return cudaMemcpyAsync(to, from, bytes, kind, nullptr);
}
cudaError_t cudaMemcpyPeerAsync(void* to, int, const void* from, int, size_t bytes,
                                cudaStream_t stream) {
  return cudaMemcpyAsync(to, from, bytes, cudaMemcpyDefault, stream);
}
cudaError_t cudaMemsetAsync(void* to, int value, size_t bytes, cudaStream_t stream) {
  if (mock_has_values) mock_submit(stream, [=] { std::memset(to, value, bytes); });
  return ++mock_launches, cudaSuccess;
}

// torch calls these in the driver.
int cuDevicePrimaryCtxGetState(int, unsigned* flags, int* is_active) {
  return *flags = 0, *is_active = 1, 0;
}
int cuCtxGetCurrent(void** context) { return *context = &tables, 0; }
cudaError_t cudaGetDriverEntryPointByVersion(const char*, void** function, unsigned,
                                             unsigned long long,
                                             cudaDriverEntryPointQueryResult* result) {
  return *function = nullptr, *result = cudaDriverEntryPointSymbolNotFound, cudaSuccess;
}
}
