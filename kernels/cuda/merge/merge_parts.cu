// The merge as a kernel of its own, for a plan with large parts and no wide kernel to add them.

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/merge/merge_tasks.cuh"

namespace quire::cuda {
namespace {

__global__ void __launch_bounds__(kMergeThreads, 1)
    MergeParts(const __grid_constant__ AttendParams params) {
  LetNextKernelStart();
  PrefetchParams<kPlannedParamBytes>(params);
  const WorkCounts counts = LoadRecord(params.work.counts);
  if (counts.merge_tasks > 0) {
    RunMergeTasks(params, counts, static_cast<int>(blockIdx.x), Warp(), kMergeThreads / kWarpSize,
                  [&] {
                    WaitForPreviousKernel();
                    return static_cast<int>(gridDim.x);
                  });
  } else if (blockIdx.x == 0) {
    // Whoever waits for this kernel must find the one before finished too.
    WaitForPreviousKernel();
  }
}

}  // namespace

Kernel MergePartsKernel() { return AsKernel(MergeParts); }

}  // namespace quire::cuda
