// The `cuda` backend's plan: up to two launches for each step, and up to three for each layer.

#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "backend/cuda/fault_record.h"
#include "backend/cuda/selection.h"
#include "kernels/cuda/kernels.h"
#include "quire/backend.h"

namespace quire {

struct CudaTarget {
  int device = 0;
  cuda::Gpu gpu = {};
  int device_shared_bytes = 0;  // The card's own limit, which `gpu` may lower.
  int kv_splits = 0;
  std::unique_ptr<FaultRecord> faults;

  // For a kernel that takes any number of blocks, given work for so many threads.
  cuda::Launch SimpleLaunch(cuda::Kernel kernel, int64_t threads) const;
};

// `target` must outlive the plan.
absl::StatusOr<std::unique_ptr<Plan>> PrepareCudaPlan(const CudaTarget& target,
                                                      const AttentionConfig& config,
                                                      const BatchLimits& limits, void* workspace);

}  // namespace quire
