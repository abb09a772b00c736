// Kernels that do one thing as fast as the card can, as yardsticks for a roofline.

#pragma once

#include <cuda_runtime_api.h>

#include <cstddef>

namespace quire::cuda {

// Reads `bytes` once. REQUIRES: `data` is aligned to 16 bytes.
cudaError_t LaunchReadProbe(const void* data, size_t bytes, cudaStream_t stream);

// Multiplies fp16 matrices for `rounds`, and sets `flops` to the work enqueued.
cudaError_t LaunchMatrixProbe(int rounds, int sms, int compute_capability, cudaStream_t stream,
                              double* flops);

}  // namespace quire::cuda
