// Replays a workload through the cache's bookkeeping alone, to find its prefix hit rate.

#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/statusor.h"
#include "bench/load/request.h"
#include "bench/load/summary.h"
#include "bench/load/target.h"
#include "kv_cache/block_manager.h"
#include "model/model_shape.h"
#include "quire/kv_cache_types.h"

namespace quire::load {

// As a group's num_pages: room for everything.
inline constexpr int32_t kUnlimitedPages = INT32_MAX;

// Requests go one at a time, and their outputs take pages too. No page has any storage and no
// request is kept, so memory grows only with the pages that are used.
class CacheReplay {
 public:
  // The groups of `cache` are those of `model`.
  static absl::StatusOr<CacheReplay> Create(ModelShape model, CacheOptions cache);

  absl::Status Add(const Request& request);

  // Its peak_pages counts the pages that hold a prefix now. Its only rate is the offered one.
  Summary Summarise() const;

 private:
  CacheReplay(ModelShape model, CacheOptions cache);

  absl::Status Append(SequenceId sequence, absl::Span<const TokenId> tokens);
  bool unlimited() const { return limits_.pages[0] == kUnlimitedPages; }

  ModelShape model_;
  TargetInfo limits_;
  std::unique_ptr<BlockManager> blocks_;
  Summary summary_;
  double last_arrival_ = 0;
  int64_t counted_pages_ = 0;  // Of each group: those that blocks_ was spared.
  std::vector<TokenId> tokens_;
};

}  // namespace quire::load
