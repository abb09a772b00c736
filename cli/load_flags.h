// The flags of `quire load`, and the workload that they describe.

#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "bench/load/report.h"
#include "bench/load/request.h"
#include "bench/load/runner.h"
#include "bench/load/sweep.h"
#include "bench/load/synthetic.h"
#include "bench/load/trace.h"
#include "cli/command.h"
#include "cli/server_flags.h"

namespace quire {

struct LoadFlags {
  std::string trace;
  std::vector<std::string> columns;
  std::string time_unit;
  int32_t block_size = 0;
  int64_t limit = 0;
  std::vector<int32_t> input_tokens = {load::SyntheticOptions{}.input.least,
                                       load::SyntheticOptions{}.input.most};
  std::vector<int32_t> output_tokens = {load::SyntheticOptions{}.output.least,
                                        load::SyntheticOptions{}.output.most};
  int32_t shared_prefix = 0;
  int64_t seed = 0;

  // After Resolve, exactly one of these four is set, unless cache_only is.
  double speed = 0;
  double rate = 0;
  int32_t concurrency = 0;
  bool sweep = false;
  load::Objective objective;

  int32_t clients = 1;
  int32_t token_budget = load::EngineOptions{}.token_budget;
  int32_t max_batch = load::EngineOptions{}.max_batch;
  double step_overhead_ms = 0;
  int32_t warmup = 1;
  std::string salt;
  std::string transport = "inline";
  bool check = false;
  bool cache_only = false;
  std::string json_path;

  std::vector<uint64_t> cache_sizes;
  std::vector<uint64_t> host_cache_sizes;
  ServerFlags server;  // But for its sizes.
  TargetFlags target;

  void Declare(Flags& flags);

  // Refuses a flag that would have no effect, and chooses the arrivals if no flag did.
  absl::Status Resolve(const Flags& flags);

  // `server` at each size that was asked for.
  std::vector<ServerFlags> Servers() const;
  absl::StatusOr<load::TraceOptions> TraceOptions() const;
  absl::StatusOr<std::vector<load::Request>> Requests() const;
  // An error of the trace, with the file's name before it.
  absl::Status BlameTrace(const absl::Status& status) const;
  load::RunOptions Options() const;

  // Adds the settings that shape a run on `model` with so many `pages`.
  void Describe(const ModelShape& model, int64_t pages, load::Setup& setup) const;

 private:
  absl::Status CheckSizes(const Flags& flags) const;
};

}  // namespace quire
