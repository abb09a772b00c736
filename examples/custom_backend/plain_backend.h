// A backend written outside Quire's tree: attention as plain loops, in bf16, over a page table.

#pragma once

#include <quire/registry.h>

#include <memory>

namespace example {

// Register it with quire::RegisterBackend("plain", CreatePlainBackend).
absl::StatusOr<std::unique_ptr<quire::AttentionBackend>> CreatePlainBackend(
    const quire::BackendOptions& options);

}  // namespace example
