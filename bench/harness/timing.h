// Times device work in a graph. docs/performance.md has the method.

#pragma once

#include <chrono>
#include <cstdint>
#include <functional>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "quire/device.h"

namespace quire {

struct TimingMethod {
  int rounds = 7;
  // A graph repeats its calls, at most 16 times, to approach this length.
  double graph_us = 4000;
  // Between rounds, so that the device is not measured while it throttles.
  std::chrono::milliseconds rest{20};
  // Optional, and asked before each round. True ends the measurement with Cancelled.
  std::function<bool()> cancelled;
  // Optional work that goes before each call, and is given the call's number in the graph. Each
  // round also times a graph of this work alone, and subtracts that.
  std::function<absl::Status(int)> spacer;
};

// Captures call(0) to call(calls - 1) in a graph. Each round replays it once to warm up and once
// between events. Returns the median round's microseconds for one call.
absl::StatusOr<double> TimeCalls(Device& device, Stream stream, int calls,
                                 const std::function<absl::Status(int)>& call,
                                 const TimingMethod& method);

}  // namespace quire
