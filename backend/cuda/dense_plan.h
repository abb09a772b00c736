// The plan for dense attention over a plain cache: up to two launches for each step, and up to
// three for each layer.

#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "backend/cuda/target.h"
#include "quire/backend.h"

namespace quire {

// `target` must outlive the plan.
absl::StatusOr<std::unique_ptr<Plan>> PrepareDensePlan(const CudaTarget& target,
                                                       const AttentionConfig& config,
                                                       const BatchLimits& limits, void* workspace);

}  // namespace quire
