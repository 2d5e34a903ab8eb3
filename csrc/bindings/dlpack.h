// The few structs of DLPack 1.3 that the launcher reads, declared from its specification.
#pragma once

#include <cstdint>

namespace bn::dlpack {

constexpr uint32_t kMajorVersion = 1;
constexpr char kCapsule[] = "dlpack_exchange_api";

enum Code : uint8_t { kInt = 0, kUInt = 1, kFloat = 2, kBFloat = 4, kBool = 6 };

struct Device {
  int32_t type, index;
};

struct Type {
  Code code;
  uint8_t bits;
  uint16_t lanes;
};

// It borrows `shape` and `strides`, which count elements, from the tensor.
struct Tensor {
  void* data;
  Device device;
  int32_t rank;
  Type type;
  const int64_t *shape, *strides;
  uint64_t byte_offset;
};

struct Exchange {
  uint32_t major, minor;
  const Exchange* older;  // the same table for an earlier major version, or null
  void *allocate, *export_owning, *import_owning;
  // Nonzero, with a Python error set, for a tensor that is not plain memory.
  int (*describe)(void* python_object, Tensor* out);
};

}  // namespace bn::dlpack
