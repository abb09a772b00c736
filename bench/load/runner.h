// Runs workloads against a target, with one engine for each client.

#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "bench/load/clock.h"
#include "bench/load/engine.h"
#include "bench/load/summary.h"
#include "bench/load/target.h"

namespace quire::load {

struct RunOptions {
  // `concurrency` is of all clients together, and at least their number if it is not 0. An empty
  // salt becomes a random one, so that the run finds nothing of an earlier one in the cache.
  EngineOptions engine = {};
  // So many requests are first run once, shortened and under another salt, and not reported.
  int32_t warmup = 0;
  uint64_t seed = 0;
};

// OK if `request` fits an empty cache, and otherwise why it never will.
absl::Status CheckFits(const Request& request, const ModelShape& model, const TargetInfo& target);

int64_t CacheBytes(const ModelShape& model, const std::vector<int32_t>& pages_by_group);

class Runner {
 public:
  // Opens the connections. `target` and `clock` outlive the runner.
  static absl::StatusOr<Runner> Create(Target& target, int32_t clients, int32_t token_budget,
                                       Clock& clock);

  // Sampled rows are judged after the last request, so that checking delays none.
  // REQUIRES: the token budget is at most that of Create.
  Summary Run(std::span<const Request> requests, RunOptions options);

 private:
  Runner(Target& target, Clock& clock) : target_(&target), clock_(&clock) {}

  void WarmUp(std::span<const Request> requests, const RunOptions& options);
  std::vector<Outcome> SkipWhatCannotFit(std::span<const Request> requests) const;
  // Fails what is left, if a lost connection is why it is left.
  void SettleUnfinished(std::span<Outcome> outcomes);
  void Check(std::span<const Request> requests, const std::vector<Sample>& samples,
             Summary& summary) const;

  Target* target_;
  Clock* clock_;
  std::vector<std::unique_ptr<Connection>> connections_;
};

}  // namespace quire::load
