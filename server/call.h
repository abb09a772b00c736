// What the service knows of a caller, whatever the transport.

#pragma once

#include <algorithm>
#include <chrono>
#include <condition_variable>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <string>

#include "absl/status/status.h"

namespace quire {

using Clock = std::chrono::steady_clock;

struct Call {
  std::string tenant = {};                     // Empty without authentication.
  bool sole_tenant = false;                    // The server has no others.
  std::string peer = {};                       // For logs.
  std::optional<uint64_t> request_bytes = {};  // What the caller says of the call's one request.
  Clock::time_point deadline = Clock::time_point::max();
  // Optional. It may cost a system call, so only calls that wait or run long ask it.
  std::function<bool()> cancelled = {};
  // Optional. Ends the call from any thread, so that its reads and writes return.
  std::function<void()> cancel = {};

  absl::Status CheckDeadline() const {
    if (Clock::now() < deadline) return absl::OkStatus();
    return absl::DeadlineExceededError("the deadline passed while the call waited; it did not run");
  }

  bool Gone() const { return cancelled && cancelled(); }

  // OK while the caller still wants an answer.
  absl::Status CheckWanted() const {
    absl::Status status = CheckDeadline();
    if (status.ok() && Gone()) return absl::CancelledError("the caller has gone");
    return status;
  }

  // Waits on `signal` until `ready` holds, or until the caller no longer wants the answer.
  absl::Status Await(std::condition_variable& signal, std::unique_lock<std::mutex>& lock,
                     const std::function<bool()>& ready) const {
    // A transport reports cancellation only when asked.
    constexpr std::chrono::milliseconds kPollInterval(10);
    while (!ready()) {
      signal.wait_until(lock, std::min(deadline, Clock::now() + kPollInterval), ready);
      lock.unlock();
      absl::Status status = CheckWanted();
      lock.lock();
      if (!status.ok()) return status;
    }
    return absl::OkStatus();
  }
};

}  // namespace quire
