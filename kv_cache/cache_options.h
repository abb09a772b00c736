// What follows from CacheOptions.

#pragma once

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "absl/status/status.h"
#include "quire/kv_cache_types.h"

namespace quire {

template <typename Integer>
constexpr Integer PagesFor(Integer tokens, int32_t page_size) {
  return tokens / page_size + (tokens % page_size > 0 ? 1 : 0);
}

// Checks what the cache itself depends on. Shapes and types are the backend's to judge.
absl::Status ValidateCacheOptions(const CacheOptions& options);

// Entries in one sequence's row of a page table.
int32_t TableWidth(const CacheOptions& options);

// One token's keys and values in one layer.
size_t RowBytes(const AttentionConfig& config);

// The pages that each group has in the host tier.
int32_t HostPages(const CacheOptions& options);

// The first position that a query at `position` or later can see.
inline int32_t FirstVisible(const AttentionConfig& config, int32_t position) {
  return config.window.left < 0 ? 0 : std::max(position - config.window.left, 0);
}

}  // namespace quire
