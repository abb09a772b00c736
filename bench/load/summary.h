// The figures of one run.

#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <span>
#include <string>

#include "bench/load/request.h"
#include "bench/load/request_pool.h"

namespace quire::load {

// Milliseconds, by nearest rank: each is a value that was measured.
struct Percentiles {
  double p50 = 0;
  double p90 = 0;
  double p99 = 0;
  double max = 0;
};

struct Tally {
  int64_t count = 0;
  std::string example = {};  // The first one's message.

  void Add(const absl::Status& reason);
};

// Tokens, rates and latencies count only the requests that succeeded.
struct Summary {
  int64_t total = 0;
  int64_t succeeded = 0;
  int64_t failed = 0;
  Tally skipped = {};
  std::map<std::string, Tally> failures = {};  // By status, as in "UNAVAILABLE".

  int64_t input_tokens = 0;
  int64_t output_tokens = 0;
  int64_t cached_tokens = 0;
  bool has_prefixes = false;  // Whether any request said what its prompt shares with others.
  int64_t preemptions = 0;
  double seconds = 0;

  // Requests a second, between the first and the last that was due or sent.
  std::optional<double> offered_rate = {};
  std::optional<double> sent_rate = {};
  // TTFT, latency and send lag run from the time at which a request was due.
  std::optional<Percentiles> ttft = {};
  std::optional<Percentiles> tpot = {};  // Over requests, of the mean time between their tokens.
  std::optional<Percentiles> latency = {};
  std::optional<Percentiles> send_lag = {};

  // Summarise leaves these to its caller.
  int64_t steps = 0;
  double skipped_seconds = 0;  // Of `seconds`, those that were idle and not waited for.
  std::optional<int64_t> peak_pages = {};
  std::optional<int64_t> cache_bytes = {};  // Nothing for a cache with room for everything.
  int64_t host_cache_bytes = 0;
  int64_t host_cached_tokens = 0;
  std::optional<int64_t> held_bytes = {};  // What such a cache came to hold.
  int64_t checked_rows = 0;
  Tally wrong_rows = {};
  bool interrupted = false;

  void AddSuccess(const Request& request, int32_t cached);

  double PerSecond(int64_t count) const;
  double hit_rate() const;

  // Not OK if the run was interrupted, a request failed, a row was wrong or nothing succeeded.
  absl::Status Verdict() const;
};

// A request that is still unfinished counts as skipped.
Summary Summarise(std::span<const Request> requests, std::span<const Outcome> outcomes);

}  // namespace quire::load
