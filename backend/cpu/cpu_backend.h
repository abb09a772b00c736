// The `cpu` backend, as the registry sees it.

#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "quire/backend.h"
#include "quire/registry.h"

namespace quire {

// It expects arguments that have been validated. Its instruction set is chosen now.
absl::StatusOr<std::unique_ptr<AttentionBackend>> CreateCpuBackend(const BackendOptions& options);

}  // namespace quire
