// Chooses the cases of a benchmark run.

#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "bench/harness/workload.h"

namespace quire {

// Stands for every built-in suite that has recorded peer times.
inline constexpr char kScoredSuites[] = "scored";
// Stands for every built-in suite that is timed as the steps of a model.
inline constexpr char kStepSuites[] = "steps";

struct CaseSelection {
  std::string workloads;            // The text of a workloads file; empty for the built-in cases.
  std::vector<std::string> suites;  // Empty for all.
  std::string filter;               // An RE2 regular expression, searched for in each name.
  // Replaces the type of Q, and of a cache that had the same type.
  std::optional<DType> dtype;
  bool as_steps = false;  // Times every case as those of kStepSuites are.
};

// The cases in file order. An unknown suite, or a selection of nothing, is an error.
absl::StatusOr<std::vector<Workload>> SelectWorkloads(const CaseSelection& selection);

}  // namespace quire
