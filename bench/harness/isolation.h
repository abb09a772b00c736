// Runs benchmark cases in a child process. A kernel that faults leaves its process without a usable
// GPU, and one that hangs cannot be stopped from inside, so only a new process can go on.

#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <span>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "bench/harness/result.h"
#include "bench/harness/runner.h"
#include "bench/harness/workload.h"
#include "quire/backend.h"

namespace quire {

struct IsolatedRun {
  // Called in each child.
  std::function<absl::StatusOr<std::unique_ptr<AttentionBackend>>()> open_backend;
  RunOptions options;
  std::chrono::seconds timeout{0};  // For each case; 0 is none.
  RunObserver observer;             // Called in this process.
};

// A case that crashes, times out or breaks the device fails alone. Returns an error if the backend
// does not open. REQUIRES: this process has one thread and has made no CUDA call.
absl::Status RunIsolated(const IsolatedRun& run, std::span<const Workload> cases);

}  // namespace quire
