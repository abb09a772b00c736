// The key ranges by which a step's chunks and spans reach attention.

#pragma once

#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/types/span.h"
#include "quire/kv_cache_types.h"

namespace quire {

inline bool MayHaveRanges(const LayerGroup& group) { return group.chunk > 0 || group.sees_spans; }

// That a step with a tree needs no key ranges, which exclude it.
absl::Status CheckTreeWithoutRanges(const CacheOptions& options,
                                    absl::Span<const StepEntry> entries);

// For an entry whose sequence has `length` tokens before it. The message starts with "spans".
absl::Status CheckSpans(const CacheOptions& options, const StepEntry& entry, int32_t length);

// The first key of each of the step's tokens and then the last of each, or nothing if the group's
// config says it all. `kv_lens` include the entries' tokens.
std::vector<int32_t> KeyRangesOf(const LayerGroup& group, absl::Span<const StepEntry> entries,
                                 absl::Span<const int32_t> kv_lens);

}  // namespace quire
