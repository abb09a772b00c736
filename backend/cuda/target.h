// The card that a `cuda` backend runs on, and how its plans launch kernels there.

#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <utility>

#include "absl/status/status.h"
#include "backend/cuda/fault_record.h"
#include "backend/cuda/selection.h"
#include "backend/cuda_device/runtime.h"
#include "kernels/cuda/kernels.h"

namespace quire {

struct CudaTarget {
  int device = 0;
  cuda::Gpu gpu = {};
  int device_shared_bytes = 0;  // The card's own limit, which `gpu` may lower.
  int kv_splits = 0;
  std::unique_ptr<FaultRecord> faults;

  // For a kernel that takes any number of blocks, given work for so many threads.
  cuda::Launch SimpleLaunch(cuda::Kernel kernel, int64_t threads) const;

  // For the new tokens of a scheduled batch.
  cuda::Launch AppendLaunch(const cuda::AttendParams& params) const;

  // Loading may not be possible later, inside a graph's capture. Each kernel comes with its limit
  // of shared memory, which every plan must give alike, so that none lowers another's. A null
  // kernel is skipped.
  absl::Status Load(std::initializer_list<std::pair<cuda::Kernel, int>> kernels) const;
};

// Has no kernel if `kernel` has no spec.
cuda::Launch LaunchOf(const ChosenKernel& kernel, const cuda::Shape& shape, int blocks);

// Enqueues kernels until one fails.
class Launcher {
 public:
  Launcher(const CudaTarget& target, Stream stream)
      : scope_(target.device),
        starts_early_(target.gpu.Has(cuda::kEarlyLaunch)),
        stream_(CudaStream(stream)) {}

  // Does nothing for a launch without a kernel.
  template <typename... Arguments>
  void Run(cuda::Launch launch, const Arguments&... arguments) {
    if (launch.kernel == nullptr || error_ != cudaSuccess) return;
    launch.starts_early = starts_early_;
    error_ = cuda::Enqueue(launch, {&arguments...}, stream_);
  }

  // If the batch has anything to survey.
  void RunSurvey(const cuda::PlannerParams& planner);

  absl::Status status() const { return CudaStatus(error_, "launching a kernel"); }

 private:
  ScopedDevice scope_;
  bool starts_early_;
  cudaStream_t stream_;
  cudaError_t error_ = cudaSuccess;
};

}  // namespace quire
