// The merge as a kernel of its own, for a plan that has no wide kernel to do it.

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/merge/merge_tasks.cuh"

namespace quire::cuda {
namespace {

__global__ void __launch_bounds__(kSimpleThreads, 1)
    MergeParts(const __grid_constant__ AttendParams params) {
  // The kernel before starts this one only once the plan is complete.
  LetNextKernelStart();
  PrefetchParams(params);
  const WorkCounts counts = LoadRecord(params.work.counts);
  if (counts.merge_tasks > 0) {
    RunMergeTasks(params, counts, Warp(), kSimpleThreads / kWarpSize,
                  [&] { WaitForPreviousKernel(); });
  } else if (blockIdx.x == 0) {
    // Whoever waits for this kernel must find the one before finished too.
    WaitForPreviousKernel();
  }
}

}  // namespace

Kernel MergePartsKernel() { return AsKernel(MergeParts); }

}  // namespace quire::cuda
