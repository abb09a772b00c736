#include "backend/cuda_device/scatter.h"

namespace quire {
namespace {

constexpr unsigned kThreads = 128;

__global__ void ScatterKernel(int32_t* destination, const int32_t* indices, const int32_t* values,
                              unsigned count) {
  const unsigned index = blockIdx.x * kThreads + threadIdx.x;
  if (index < count) destination[indices[index]] = values[index];
}

}  // namespace

cudaError_t LaunchScatter(int32_t* destination, const int32_t* indices, const int32_t* values,
                          int32_t count, cudaStream_t stream) {
  cudaLaunchConfig_t config = {};
  config.gridDim = (count + kThreads - 1) / kThreads;
  config.blockDim = kThreads;
  config.stream = stream;
  return cudaLaunchKernelEx(&config, ScatterKernel, destination, indices, values, count);
}

}  // namespace quire
