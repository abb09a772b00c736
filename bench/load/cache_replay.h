// Replays a workload through the cache's bookkeeping alone, to find its prefix hit rate.

#pragma once

#include <span>

#include "absl/status/statusor.h"
#include "bench/load/request.h"
#include "bench/load/summary.h"
#include "model/model_shape.h"
#include "quire/kv_cache_types.h"

namespace quire::load {

// Requests go one at a time, and their outputs take pages too. No page has any storage, so memory
// grows only with the pages that are used. The groups of `cache` are those of `model`. The
// summary's peak_pages counts the pages that hold a prefix at the end.
absl::StatusOr<Summary> ReplayCache(std::span<const Request> requests, const ModelShape& model,
                                    CacheOptions cache);

}  // namespace quire::load
