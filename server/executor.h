// Shares one device between calls.

#pragma once

#include <condition_variable>
#include <cstdint>
#include <functional>
#include <list>
#include <memory>
#include <mutex>
#include <string>

#include "absl/status/status.h"
#include "quire/device.h"
#include "server/call.h"
#include "server/metrics.h"

namespace quire {

// Calls take turns in order of arrival. A session has one call waiting at most, so sessions are
// served round robin however deeply they pipeline.
//
// Work runs on the caller's own thread: handing it to another and back would cost as much again as
// a small call's whole round trip. On a GPU a turn lasts only while the work is enqueued.
//
// Thread-safe.
class Executor {
 public:
  Executor(std::unique_ptr<OwnedStream> stream, int32_t max_queued, Metrics& metrics);

  // Runs `work` with the device's stream once it is this call's turn. It does not run if the queue
  // is full (ResourceExhausted), the call expires or is cancelled first, or the device has failed
  // (Unavailable). A kernel on the host is abandoned once the caller has gone (Cancelled).
  absl::Status Run(const Call& call, const std::function<absl::Status(Stream)>& work);

  // Returns `status`. If it is DataLoss, the device has failed, and no call will run again.
  absl::Status Observe(absl::Status status);

  // OK, or the failure of the device.
  absl::Status fault() const;

  int32_t queued() const;

 private:
  absl::Status TakeTurn(const Call& call);
  void PassTurn();

  const std::unique_ptr<OwnedStream> stream_;
  const int32_t max_queued_;
  Metrics& metrics_;

  mutable std::mutex mutex_;
  bool busy_ = false;
  std::list<std::condition_variable> queue_;  // One for each waiting call, so only the first wakes.
  std::string fault_;
};

}  // namespace quire
