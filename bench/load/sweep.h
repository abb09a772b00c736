// Finds the highest request rate that meets a latency objective.

#pragma once

#include <functional>
#include <optional>
#include <vector>

#include "bench/load/summary.h"

namespace quire::load {

// Bounds on the 99th percentiles, in milliseconds.
struct Objective {
  double ttft = 1000;
  double tpot = 50;

  // A run with a failure meets no objective.
  bool MetBy(const Summary& summary) const;
};

struct Trial {
  double rate = 0;  // Infinite for the first trial, in which every request is due at once.
  bool met = false;
  Summary summary = {};
};

struct Sweep {
  Objective objective = {};
  std::vector<Trial> trials = {};
  std::optional<size_t> best = {};  // The trial with the highest finite rate that was met.

  // The trial that a report should show: one that went wrong, or the best, or else the last.
  const Summary& Shown() const;
  absl::Status Verdict() const;
};

// The first trial measures throughput, above which a queue only grows. From there the rate is
// halved until it meets the objective, and then bisected to within 5%. A trial whose verdict is
// not OK ends the search.
Sweep RunSweep(const Objective& objective, const std::function<Summary(double rate)>& run);

}  // namespace quire::load
