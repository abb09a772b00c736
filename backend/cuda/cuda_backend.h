// The `cuda` backend, as the registry sees it.

#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "quire/backend.h"
#include "quire/registry.h"

namespace quire {

absl::StatusOr<std::unique_ptr<AttentionBackend>> CreateCudaBackend(const BackendOptions& options);

}  // namespace quire
