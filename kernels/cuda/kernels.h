// The one way to launch a kernel, and the kernels that are not in catalog.h, with their arguments.

#pragma once

#include <cuda_runtime_api.h>

#include <initializer_list>

#include "kernels/cuda/params.h"
#include "kernels/cuda/spec.h"

namespace quire::cuda {

template <typename... Arguments>
Kernel AsKernel(void (*function)(Arguments...)) {
  return reinterpret_cast<Kernel>(function);
}

// From a run-time value to the instance that was compiled for it: make.operator()<value>().
template <auto... kValues, typename Value, typename Make>
Kernel InstanceFor(Value value, Make make) {
  Kernel kernel = nullptr;
  ((kernel = value == kValues ? make.template operator()<kValues>() : kernel), ...);
  return kernel;
}

struct Launch {
  Kernel kernel = nullptr;
  int blocks = 0;
  int threads = 0;
  int shared_bytes = 0;
  // The kernel may start before the previous one ends, and waits for it itself.
  bool starts_early = false;
  int cluster_blocks = 1;
};

cudaError_t Enqueue(const Launch& launch, std::initializer_list<const void*> arguments,
                    cudaStream_t stream);

// Of clusters whose blocks each take `shared_bytes`, how many the current device holds at once.
cudaError_t CountClusters(int blocks, size_t shared_bytes, int& count);

// PlannerParams, on blocks of kPlannerThreads.
Kernel SurveyKernel();                         // One block for each sequence.
Kernel PlannerKernel(bool tables_are_shared);  // PlannerParams::blocks.
Kernel TokensKernel();                         // A thread for each token.

// AttendParams, on a block for each SM. Two fit one, so all can be waiting on the SMs that a small
// decode leaves idle.
inline constexpr int kMergeThreads = 128;
Kernel MergePartsKernel();

// The rest take any number of blocks of this size.
inline constexpr int kSimpleThreads = 256;
Kernel MergeSparseKernel();   // AttendParams and SparseParams; see sparse/params.h for its blocks.
Kernel AppendKernel();        // AttendParams and a Packing.
Kernel DirectAppendKernel();  // AttendParams; one block for each sequence.
Kernel WriteKernel();         // WriteParams.
Kernel CopyPagesKernel();     // CopyParams.
Kernel MergePairKernel();     // MergePairParams.

}  // namespace quire::cuda
