// What a benchmark run found, and its text and JSON forms.

#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "bench/harness/peers.h"
#include "bench/harness/workload.h"
#include "quire/registry.h"

namespace quire {

struct Verdict {
  double error = 0;  // The worst row's largest difference from float64, over its largest value.
  bool ok = true;    // Whether the difference is within the accuracy rule.
};

struct CaseResult {
  std::string name;
  std::string suite;
  std::string baseline;
  // If either gives a reason, the figures below mean nothing.
  std::string skipped;
  std::string failed;

  bool as_step = false;    // As in Workload.
  double us = 0;           // One layer's Attend. In a step, with its share of the Schedule.
  double schedule_us = 0;  // One step's Schedule, or 0 if each call does that itself.
  double gb_per_s = 0;
  double tflop_per_s = 0;
  size_t workspace_bytes = 0;
  std::string kernel;
  std::optional<Verdict> check;
  std::optional<PeerTime> recorded_peer;

  bool measured() const { return skipped.empty() && failed.empty(); }
  bool faulty() const { return !failed.empty() || (check && !check->ok); }
};

// Names the case, and holds no outcome yet.
inline CaseResult ResultFor(const Workload& workload) {
  return {.name = workload.name, .suite = workload.suite, .baseline = workload.baseline};
}

// Where and how a study was run.
struct RunInfo {
  std::string device;
  std::string backend;
  std::string commit;
  bool quick = false;
  std::optional<DType> dtype;  // If it replaced the cases' own.
  int32_t kv_limit = 0;
  BackendOptions backend_options;
};

// Hears once where a run takes place, and then of each case in order.
struct RunObserver {
  std::function<void(const std::string& backend, const std::string& device)> on_open;
  std::function<void(CaseResult)> on_result;
};

// Lines of text, each with its newline.
std::string ResultHeading(bool with_peers);
std::string FormatResult(const CaseResult& result);
// Each suite's speed against the recorded peers, and the counts of outcomes.
std::string FormatSummary(const std::vector<CaseResult>& results);

std::string BenchJson(const RunInfo& run, const std::vector<CaseResult>& results);

}  // namespace quire
