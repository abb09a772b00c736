// The `direct` transport: a PagedKvCache in this process, with tensors in its device's memory.

#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "bench/load/target.h"
#include "model/model_shape.h"
#include "quire/backend.h"
#include "quire/kv_cache_types.h"

namespace quire::load {

// The groups of `cache` are those of `shape`.
absl::StatusOr<std::unique_ptr<Target>> OpenDirectTarget(std::unique_ptr<AttentionBackend> backend,
                                                         ModelShape shape, CacheOptions cache);

}  // namespace quire::load
