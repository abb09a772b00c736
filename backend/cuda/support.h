#pragma once

#include "absl/status/status.h"
#include "quire/types.h"

namespace quire {

// Whether the `cuda` backend computes `config`. Needs neither a toolkit nor a device, so that an
// engine can ask before it touches one. REQUIRES: `config` is valid.
absl::Status CudaSupports(const AttentionConfig& config);

}  // namespace quire
