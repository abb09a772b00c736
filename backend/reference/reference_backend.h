// The `reference` backend: the operation written plainly, in float64, on one thread. It is the
// standard that the others are held to, and alone among them it allocates while it attends.

#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "quire/backend.h"
#include "quire/registry.h"

namespace quire {

absl::StatusOr<std::unique_ptr<AttentionBackend>> CreateReferenceBackend(
    const BackendOptions& options);

}  // namespace quire
