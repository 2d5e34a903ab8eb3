#include "gpu/kernel.cuh"

namespace bn::gpu {

Kernels float32_kernels(const Plan& plan, bool backward) {
  return kernels_for<float>(plan, backward);
}

}  // namespace bn::gpu
