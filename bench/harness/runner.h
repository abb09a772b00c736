// Runs benchmark cases on one backend:
//
//   CaseRunner runner(*backend, {.check = true});
//   const std::vector<Workload> cases = SelectWorkloads({.filter = "gqa-b1-"}).value();
//   for (const Workload& workload : cases) std::cout << FormatResult(runner.Run(workload));

#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <map>
#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "bench/harness/normal_data.h"
#include "bench/harness/result.h"
#include "bench/harness/staged_case.h"
#include "bench/harness/timing.h"
#include "bench/harness/workload.h"
#include "quire/backend.h"

namespace quire {

struct RunOptions {
  bool check = false;  // Compare 64 rows with float64, before the timing and again after it.
  // Three short rounds, and on the host smaller limits. Not comparable with recorded times.
  bool quick = false;
  int rounds = 0;        // 0 is the method's.
  int32_t kv_limit = 0;  // Prepare for at least this many keys, with a page table as wide.
  size_t max_bytes = 0;  // Skip a case that needs more; 0 is most of the free memory.
  std::function<bool()> cancelled;  // Optional. Once true, the case in progress fails.
};

// The rounds that `options` ask for on `device`.
TimingMethod MethodFor(const RunOptions& options, const DeviceInfo& device);

// Keeps the device memory of its largest case until it is destroyed. Not thread-safe.
class CaseRunner {
 public:
  CaseRunner(AttentionBackend& backend, RunOptions options);

  // A case that the backend refuses, or that is too large for the device, comes back skipped.
  // After a skip or a failure the runner is ready for the next case.
  CaseResult Run(const Workload& workload);

 private:
  absl::Status Measure(const Workload& workload, CaseResult& result);
  absl::Status CheckAndTime(const StagedCase& staged, CaseResult& result);
  absl::StatusOr<TimingMethod> MethodOf(const Workload& workload);
  absl::StatusOr<int> CountCopies(const Workload& workload) const;
  absl::StatusOr<const NormalData*> DataOf(DType type);
  absl::Status GrowArena(size_t bytes);

  AttentionBackend& backend_;
  Device& device_;
  const RunOptions options_;
  std::unique_ptr<OwnedStream> stream_;
  std::map<DType, NormalData> data_;
  Buffer weights_;  // Read between the calls of a step, as a model reads its own.
  Buffer arena_;
  size_t arena_bytes_ = 0;
};

}  // namespace quire
