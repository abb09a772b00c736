// The kernel behind Device::Scatter.

#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace quire {

// Reads `indices` and `values` where they lie, in mapped host memory. REQUIRES: count > 0.
cudaError_t LaunchScatter(int32_t* destination, const int32_t* indices, const int32_t* values,
                          int32_t count, cudaStream_t stream);

}  // namespace quire
