// Divides a plan's workspace. Nothing in it grows with the KV length.

#pragma once

#include <cstddef>

#include "absl/status/statusor.h"
#include "backend/cuda/selection.h"
#include "kernels/cuda/planner/params.h"
#include "quire/types.h"

namespace quire {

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
