// How the program lends its benchmark harness to the server, which does not depend on it.

#pragma once

#include <cstddef>
#include <functional>

#include "absl/status/status.h"
#include "quire/backend.h"
#include "quire/v1/attention.pb.h"

namespace quire {

struct BenchmarkContext {
  AttentionBackend& backend;
  size_t max_bytes = 0;  // A case that needs more device memory is skipped.
  // Asked between iterations. Once it is true the runner frees its memory and returns.
  std::function<bool()> should_stop = {};
  std::function<void(const v1::BenchmarkResponse&)> emit = {};
};

using BenchmarkRunner =
    std::function<absl::Status(const v1::BenchmarkRequest&, const BenchmarkContext&)>;

}  // namespace quire
