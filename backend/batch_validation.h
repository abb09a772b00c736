// The check of a batch that must wait until a call is known to append.

#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "quire/types.h"

namespace quire {

// That each sequence's last q_len keys have pages. Key ranges need not cover them.
// REQUIRES: the batch is in host memory, and has passed ValidateBatch.
absl::Status ValidateAppendedPages(const AttentionConfig& config, const Batch& batch,
                                   int64_t num_pages);

}  // namespace quire
