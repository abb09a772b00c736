// Trees of draft tokens, as masks: a token's word has its own bit and those of its ancestors.

#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "quire/kv_cache_types.h"

namespace quire {

// A word for each token of a step, those of plain entries included; none if no entry has a tree.
absl::StatusOr<std::vector<uint64_t>> JoinTreeMasks(absl::Span<const StepEntry> entries);

// In both, `mask` is the entry's part of JoinTreeMasks, which may be empty.
absl::Status CheckPath(size_t entry, absl::Span<const int32_t> path,
                       absl::Span<const uint64_t> mask, int32_t tokens);
// That the entry's first `count` tokens are a path.
absl::Status CheckKeepCount(size_t entry, int32_t count, absl::Span<const uint64_t> mask,
                            int32_t tokens);

// Token path[i] moves to place i, but only after the token that was there has left. Returns the
// round of each move, such that no round reads a place that it writes.
std::vector<int32_t> MoveRounds(absl::Span<const int32_t> path);

}  // namespace quire
