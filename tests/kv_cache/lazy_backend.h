// A stand-in for a busy GPU.

#pragma once

#include <memory>

#include "quire/backend.h"

namespace quire {

// The reference backend behind a queue: nothing runs until the host waits for it. Whatever the
// host overwrites too early is therefore always seen overwritten. While `*fail_prepare` is true,
// Prepare reports a lack of memory.
std::unique_ptr<AttentionBackend> MakeLazyBackend(const bool* fail_prepare = nullptr);

}  // namespace quire
