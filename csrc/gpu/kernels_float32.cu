#include "gpu/kernel.cuh"

namespace bn::gpu {

Kernel float32_kernel(const Plan& plan, bool backward) { return kernel_for<float>(plan, backward); }

}  // namespace bn::gpu
