// What follows from CacheOptions.

#pragma once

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

// One layer's share of a page.
size_t KeyPageBytes(const AttentionConfig& config);
size_t ValuePageBytes(const AttentionConfig& config);

}  // namespace quire
