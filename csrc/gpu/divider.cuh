// Division by a launch constant as a multiplication: GPUs have no integer divide instruction.
#pragma once

#include "gpu/vendor.cuh"

namespace bn::gpu {

// Exact for dividends whose top bit is clear.
class Divider {
 public:
  Divider() = default;
  explicit Divider(uint64_t by) : shift_(0) {
    while ((uint64_t(1) << shift_) < by) ++shift_;
    const uint64_t fraction = uint64_t((__uint128_t((uint64_t(1) << shift_) - by) << 64) / by);
    magic64_ = fraction + 1;
    magic32_ = uint32_t(fraction >> 32) + 1;
  }

  BN_DEVICE uint32_t operator()(uint32_t n) const { return (__umulhi(n, magic32_) + n) >> shift_; }
  BN_DEVICE uint64_t operator()(uint64_t n) const {
    return (__umul64hi(n, magic64_) + n) >> shift_;
  }

 private:
  uint64_t magic64_;
  uint32_t magic32_, shift_;
};

}  // namespace bn::gpu
