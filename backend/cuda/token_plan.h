// The plans whose kernels take query tokens one at a time: for a selection or a packed cache, and
// for the indexer. A step only lists its tokens, and a call of slots in even sequences needs none.

#pragma once

#include <cstddef>
#include <memory>

#include "absl/status/statusor.h"
#include "backend/cuda/target.h"
#include "quire/backend.h"

namespace quire {

class TokenPlan : public Plan {
 public:
  virtual size_t workspace_bytes() const = 0;
  virtual absl::Status LoadKernels() const = 0;
};

// Touches no device. With a null workspace, the plan can only be asked how much it needs. `target`
// must outlive it. REQUIRES: the config's role is not narrow.
absl::StatusOr<std::unique_ptr<TokenPlan>> MakeTokenPlan(const CudaTarget& target,
                                                         const AttentionConfig& config,
                                                         const BatchLimits& limits,
                                                         void* workspace);

}  // namespace quire
