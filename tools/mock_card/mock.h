// What the parts of the mock share. Together they stand in for NVIDIA's driver, runtime, cuDNN and
// cuBLAS, so that torch's CUDA build finds two cards, whose memory is the host's.
#pragma once

#include <cuda_runtime_api.h>

#include <functional>

using Work = std::function<void()>;

extern thread_local int current_device;

// Keeps an error for cudaGetLastError, and returns it.
cudaError_t failed(cudaError_t error);

extern "C" {
extern long mock_launches, mock_clustered_launches, mock_waits;
extern bool mock_has_values;  // if not, no memory is touched, and a tensor of any size is free

// Gives a stream something to do. streams.cpp says when it happens.
void mock_submit(cudaStream_t stream, const Work& work);
}
