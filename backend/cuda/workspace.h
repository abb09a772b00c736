// Divides a plan's workspace. Nothing in it grows with the KV length.

#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/status/statusor.h"
#include "backend/cuda/selection.h"
#include "kernels/cuda/planner/params.h"
#include "quire/types.h"

namespace quire {

// Hands out a workspace's arrays in turn. With a null base it only counts their bytes.
class Carver {
 public:
  // The caller's memory is aligned only to kWorkspaceAlignment.
  explicit Carver(void* base)
      : base_(static_cast<char*>(base)),
        skipped_(-reinterpret_cast<uintptr_t>(base) % kCacheLine) {}

  template <typename T>
  void Take(T*& array, int64_t count) {
    bytes_ = cuda::RoundUp(bytes_, kCacheLine);
    array = base_ == nullptr ? nullptr : reinterpret_cast<T*>(base_ + skipped_ + bytes_);
    bytes_ += count * sizeof(T);
  }

  size_t bytes() const { return bytes_ + kCacheLine; }

 private:
  static constexpr size_t kCacheLine = 128;

  char* base_;
  size_t skipped_;
  size_t bytes_ = 0;
};

// InvalidArgument if the limits allow more rows than the kernels can count.
absl::Status CheckRowCounts(const AttentionConfig& config, const BatchLimits& limits);

// The arrays with which every kind of plan checks its batch.
void TakeForChecks(Carver& carver, const BatchLimits& limits, cuda::PlannerParams& planner);

struct WorkspaceLayout {
  size_t bytes = 0;
  int planner_shared_bytes = 0;      // 0 if its tables are in the workspace.
  cuda::PlannerParams planner = {};  // Complete but for its batch and mask.
};

// `base` may be null, to learn the size. InvalidArgument if the limits overflow the kernels'
// indices.
absl::StatusOr<WorkspaceLayout> LayOutWorkspace(const AttentionConfig& config,
                                                const BatchLimits& limits,
                                                const KernelSelection& selection, void* base);

}  // namespace quire
