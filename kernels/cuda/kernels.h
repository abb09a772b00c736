// Every kernel, and the one way to launch them. The comments name each kernel's arguments.

#pragma once

#include <cuda_runtime_api.h>

#include <initializer_list>

#include "kernels/cuda/params.h"
#include "kernels/cuda/tiles.h"

namespace quire::cuda {

using Kernel = const void*;

template <typename... Arguments>
Kernel AsKernel(void (*function)(Arguments...)) {
  return reinterpret_cast<Kernel>(function);
}

struct Launch {
  Kernel kernel = nullptr;
  int blocks = 0;
  int threads = 0;
  int shared_bytes = 0;
  // Hopper only: the kernel may start before the previous one ends, and waits for it itself.
  bool starts_early = false;
};

cudaError_t Enqueue(const Launch& launch, std::initializer_list<const void*> arguments,
                    cudaStream_t stream);

inline constexpr int kPlannerThreads = 512;
Kernel PlannerKernel(bool entries_are_shared);  // PlannerParams; one block.

// AttendParams; one block per span.
Kernel GqaDecodeKernel(const Shape& shape, int rows);
Kernel LatentDecodeKernel(Element kv_type);

// AttendParams and TensorMaps; any number of blocks. `type` is the queries'.
Kernel Sm80PrefillKernel(PrefillDims dims, Element type);
Kernel Sm90PrefillKernel(PrefillDims dims, Element type);
Kernel Sm90LatentKernel(Element type);

// The rest take any number of blocks of this size.
inline constexpr int kSimpleThreads = 256;
Kernel MergePartsKernel();  // AttendParams.
Kernel AppendKernel();      // AttendParams.
Kernel WriteKernel();       // WriteParams.
Kernel CopyPagesKernel();   // CopyParams.
Kernel MergePairKernel();   // MergePairParams.

}  // namespace quire::cuda
