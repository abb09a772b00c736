// The `cpu` backend, as the registry sees it.

#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "kernels/cpu/simd.h"
#include "quire/backend.h"
#include "quire/registry.h"

namespace quire {

// It expects arguments that have been validated. Its instruction set is chosen now.
absl::StatusOr<std::unique_ptr<AttentionBackend>> CreateCpuBackend(const BackendOptions& options);

// With other routines than the best, for tests.
absl::StatusOr<std::unique_ptr<AttentionBackend>> CreateCpuBackendWith(
    const cpu::Simd& simd, const BackendOptions& options);

}  // namespace quire
