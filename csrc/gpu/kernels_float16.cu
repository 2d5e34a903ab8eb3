#include "gpu/kernel.cuh"

namespace bn::gpu {

Kernel float16_kernel(const Plan& plan, bool backward) { return kernel_for<Half>(plan, backward); }

}  // namespace bn::gpu
