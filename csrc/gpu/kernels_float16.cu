#include "gpu/kernel.cuh"

namespace bn::gpu {

Kernels float16_kernels(const Plan& plan, bool backward) {
  return kernels_for<Half>(plan, backward);
}

}  // namespace bn::gpu
