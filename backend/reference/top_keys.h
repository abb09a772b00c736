// The indexer of the `reference` backend: every score, and then a sort.

#pragma once

#include "absl/status/status.h"
#include "quire/types.h"

namespace quire {

// Cancelled, with some rows unwritten, if the caller's InterruptScope asks for that.
absl::Status ReferenceTopKeys(const AttentionConfig& config, const Batch& batch,
                              const TopKeysArgs& args);

}  // namespace quire
