#include "gpu/kernel.cuh"

namespace bn::gpu {

Kernel bfloat16_kernel(const Plan& plan, bool backward) {
  return kernel_for<BFloat16>(plan, backward);
}

}  // namespace bn::gpu
