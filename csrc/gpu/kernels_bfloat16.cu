#include "gpu/kernel.cuh"

namespace bn::gpu {

Kernels bfloat16_kernels(const Plan& plan, bool backward) {
  return kernels_for<BFloat16>(plan, backward);
}

}  // namespace bn::gpu
