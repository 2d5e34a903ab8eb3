#include "gpu/kernel.cuh"

namespace bn::gpu {

Kernel float64_kernel(const Plan& plan, bool backward) {
  return kernel_for<double>(plan, backward);
}

}  // namespace bn::gpu
