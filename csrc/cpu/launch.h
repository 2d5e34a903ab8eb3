// What the CPU back end offers its binding. Errors are thrown as std::runtime_error.
#pragma once

#include <cstdint>
#include <string_view>

namespace bn::cpu {

// The widest instruction set that both this build and this processor have, as an Isa.
int best_isa();

// Takes the address of torch_parallel_for, so that the kernels run on torch's own threads.
void use_thread_pool(uintptr_t parallel_for);

// Takes a packed Setup and Call, and returns when the work is done.
void run(std::string_view setup, std::string_view call);

}  // namespace bn::cpu
