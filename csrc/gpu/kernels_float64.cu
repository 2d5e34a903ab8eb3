#include "gpu/kernel.cuh"

namespace bn::gpu {

Kernels float64_kernels(const Plan& plan, bool backward) {
  return kernels_for<double>(plan, backward);
}

}  // namespace bn::gpu
