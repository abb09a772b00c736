#include <cuda_runtime_api.h>

#include <array>

#include "kernels/cuda/kernels.h"

namespace quire::cuda {

cudaError_t Enqueue(const Launch& launch, std::initializer_list<const void*> arguments,
                    cudaStream_t stream) {
  std::array<cudaLaunchAttribute, 2> attributes = {};
  unsigned count = 0;
  if (launch.starts_early) {
    attributes[count].id = cudaLaunchAttributeProgrammaticStreamSerialization;
    attributes[count++].val.programmaticStreamSerializationAllowed = 1;
  }
  if (launch.cluster_blocks > 1) {
    attributes[count].id = cudaLaunchAttributeClusterDimension;
    attributes[count++].val.clusterDim = {static_cast<unsigned>(launch.cluster_blocks), 1, 1};
  }
  const cudaLaunchConfig_t config = {.gridDim = dim3(launch.blocks),
                                     .blockDim = dim3(launch.threads),
                                     .dynamicSmemBytes = static_cast<size_t>(launch.shared_bytes),
                                     .stream = stream,
                                     .attrs = attributes.data(),
                                     .numAttrs = count};
  // The runtime only reads the arguments.
  return cudaLaunchKernelExC(&config, launch.kernel, const_cast<void**>(arguments.begin()));
}

cudaError_t CountClusters(int blocks, size_t shared_bytes, int& count) {
  const Kernel kernel = CopyPagesKernel();  // Any would do that has no shared memory of its own.
  cudaLaunchAttribute cluster = {.id = cudaLaunchAttributeClusterDimension};
  cluster.val.clusterDim = {static_cast<unsigned>(blocks), 1, 1};
  const cudaLaunchConfig_t config = {.gridDim = dim3(blocks),
                                     .blockDim = dim3(kSimpleThreads),
                                     .dynamicSmemBytes = shared_bytes,
                                     .attrs = &cluster,
                                     .numAttrs = 1};
  const cudaError_t error = cudaFuncSetAttribute(
      kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, static_cast<int>(shared_bytes));
  return error != cudaSuccess ? error : cudaOccupancyMaxActiveClusters(&count, kernel, &config);
}

}  // namespace quire::cuda
