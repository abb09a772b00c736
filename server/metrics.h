// The server's Prometheus metrics. docs/operations.md lists them.

#pragma once

#include <functional>
#include <memory>
#include <string>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "proto/address.h"
#include "quire/v1/attention.pb.h"
#include "server/call.h"

namespace quire {

// Thread-safe, except for Expose.
class Metrics {
 public:
  // Each scrape calls `stats`, until this object is destroyed or StopExposing returns.
  explicit Metrics(std::function<v1::GetStatsResponse()> stats);
  ~Metrics();

  // Serves GET /metrics, and returns the address with the port that it got.
  absl::StatusOr<Address> Expose(Address address);
  void StopExposing();

  void CountRequest(const std::string& operation, absl::StatusCode code);
  void ObserveQueueTime(Clock::duration time);
  void ObserveStep(Clock::duration time, int64_t tokens);
  void CountExpiredStep();

 private:
  struct State;
  const std::unique_ptr<State> state_;
};

}  // namespace quire
