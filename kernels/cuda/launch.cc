#include <cuda_runtime_api.h>

#include "kernels/cuda/kernels.h"

namespace quire::cuda {

cudaError_t Enqueue(const Launch& launch, std::initializer_list<const void*> arguments,
                    cudaStream_t stream) {
  cudaLaunchAttribute early = {.id = cudaLaunchAttributeProgrammaticStreamSerialization};
  early.val.programmaticStreamSerializationAllowed = 1;
  const cudaLaunchConfig_t config = {.gridDim = dim3(launch.blocks),
                                     .blockDim = dim3(launch.threads),
                                     .dynamicSmemBytes = static_cast<size_t>(launch.shared_bytes),
                                     .stream = stream,
                                     .attrs = &early,
                                     .numAttrs = launch.starts_early ? 1U : 0U};
  // The runtime only reads the arguments.
  return cudaLaunchKernelExC(&config, launch.kernel, const_cast<void**>(arguments.begin()));
}

}  // namespace quire::cuda
