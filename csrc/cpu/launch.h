// What the CPU back end offers its binding.
#pragma once

#include "core/backend.h"

namespace bn::cpu {

extern const Backend backend;

// The widest instruction set that both this build and this processor have, as an Isa.
int best_isa();

// Takes the address of torch_parallel_for, so that the kernels run on torch's own threads.
void use_thread_pool(uintptr_t parallel_for);

// Whether to ask for huge pages for large outputs.
void use_huge_pages(bool asks);

}  // namespace bn::cpu
