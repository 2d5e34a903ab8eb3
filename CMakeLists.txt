# Builds bnkernels._cpu and, if BNKERNELS_GPU names a vendor, bnkernels._gpu. setup.py finds the
# toolkit and drives this file; docs/building.md describes the options.
cmake_minimum_required(VERSION 3.24)
project(bnkernels LANGUAGES CXX)

set(BNKERNELS_GPU none CACHE STRING "cuda, hip or none")
set(BNKERNELS_CUDA_THREADS 1 CACHE STRING "Cards that one nvcc compiles for at once")
set(BNKERNELS_HIP_COMPILER hipcc CACHE STRING "hipcc, or a clang++ that can compile HIP")
set(BNKERNELS_HIP_FLAGS "" CACHE STRING "Flags for it, with one --offload-arch for each card")
set(BNKERNELS_HIP_TOOLKIT /opt/rocm CACHE PATH "The folder that has its bin and lib")
set(BNKERNELS_HIP_VERSION "" CACHE STRING "The major version of its headers")

set(CMAKE_CXX_STANDARD 17)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:-Wall;-Wextra>")
include_directories(csrc)

find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
find_package(pybind11 CONFIG REQUIRED)

add_library(core OBJECT csrc/core/job.cpp)
pybind11_add_module(_cpu NO_EXTRAS csrc/bindings/cpu.cpp csrc/bindings/launcher.cpp
                    csrc/bindings/plans.cpp csrc/bindings/record_stream.cpp
                    csrc/bindings/fast_path.cpp csrc/bindings/verdicts.cpp
                    csrc/bindings/tensors.cpp csrc/cpu/launch.cpp)
target_link_libraries(_cpu PRIVATE core)
# The bindings run with cold caches, where short code and direct calls count for most.
target_compile_options(_cpu PRIVATE -O2 -fno-plt -include Python.h)

function(add_instruction_set name id bits)
  add_library(${name} OBJECT csrc/cpu/kernel.cpp csrc/cpu/smooth.cpp)
  target_compile_definitions(${name} PRIVATE BN_ISA=${name} BN_ISA_ID=${id} BN_ISA_BITS=${bits})
  target_compile_options(${name} PRIVATE -O2 -fno-math-errno -ffp-contract=fast ${ARGN})
  target_link_libraries(_cpu PRIVATE ${name})
endfunction()

if(CMAKE_CXX_COMPILER_ID STREQUAL GNU)
  set_property(SOURCE csrc/cpu/smooth.cpp PROPERTY COMPILE_OPTIONS -fschedule-insns -fsched-pressure)
endif()
add_instruction_set(portable kPortable 128)
if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  add_instruction_set(avx2 kAvx2 256 -mavx2 -mfma -mf16c)
  add_instruction_set(avx512 kAvx512 512 -mavx512f -mavx512bw -mavx512dq -mavx512vl -mfma -mf16c)
endif()

if(BNKERNELS_GPU STREQUAL none)
  return()
endif()

file(GLOB gpu_sources CONFIGURE_DEPENDS csrc/gpu/*.cu)
pybind11_add_module(_gpu NO_EXTRAS csrc/bindings/gpu.cpp)
target_link_libraries(_gpu PRIVATE core)
# Export no symbol of a static runtime, which could be taken for torch's own.
target_link_options(_gpu PRIVATE -Wl,--exclude-libs,ALL)

if(BNKERNELS_GPU STREQUAL cuda)
  enable_language(CUDA)
  target_sources(_gpu PRIVATE ${gpu_sources})
  target_compile_options(_gpu PRIVATE $<$<COMPILE_LANGUAGE:CUDA>:--threads=${BNKERNELS_CUDA_THREADS}>)
  target_link_libraries(_gpu PRIVATE ${CMAKE_DL_LIBS})
  set_target_properties(_gpu PROPERTIES CUDA_STANDARD 17 CUDA_RUNTIME_LIBRARY Static)
elseif(BNKERNELS_GPU STREQUAL hip)
  # Plain commands, because CMake's HIP language needs a complete ROCm tree and refuses hipcc.
  separate_arguments(hip_flags UNIX_COMMAND "${BNKERNELS_HIP_FLAGS}")
  foreach(source ${gpu_sources})
    cmake_path(GET source STEM name)
    add_custom_command(
      OUTPUT ${name}.o
      COMMAND ${BNKERNELS_HIP_COMPILER} -x hip -std=c++17 -O3 -fPIC ${hip_flags}
              -I${PROJECT_SOURCE_DIR}/csrc -MD -MF ${name}.d -c ${source} -o ${name}.o
      DEPENDS ${source}
      DEPFILE ${name}.d)
    target_sources(_gpu PRIVATE ${name}.o)
  endforeach()
  # ROCm from pip has only the versioned name.
  find_library(hip_runtime NAMES libamdhip64.so.${BNKERNELS_HIP_VERSION} amdhip64 NAMES_PER_DIR
               HINTS ${BNKERNELS_HIP_TOOLKIT}/lib $ENV{ROCM_PATH}/lib /opt/rocm/lib REQUIRED)
  target_link_libraries(_gpu PRIVATE ${hip_runtime})
else()
  message(FATAL_ERROR "BNKERNELS_GPU is '${BNKERNELS_GPU}'; it must be cuda, hip or none")
endif()
