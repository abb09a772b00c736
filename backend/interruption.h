// One call's view of its caller's InterruptScope, for the threads that work on it.

#pragma once

#include <atomic>
#include <chrono>

#include "absl/status/status.h"
#include "quire/interrupt.h"

namespace quire {

class Interruption {
 public:
  // Asks the scope if that is due, and returns happened(). Only for the thread that made the call.
  bool Poll() {
    if (const Clock::time_point now = Clock::now(); now >= due_ && !happened()) {
      happened_.store(InterruptScope::IsWanted(), std::memory_order_relaxed);
      due_ = Clock::now() + kInterval;
    }
    return happened();
  }

  // For any thread.
  bool happened() const { return happened_.load(std::memory_order_relaxed); }

  absl::Status status() const {
    return happened() ? absl::CancelledError("the call was interrupted") : absl::OkStatus();
  }

 private:
  using Clock = std::chrono::steady_clock;

  // Asking may take a lock, such as Python's, so a short call never does.
  static constexpr std::chrono::milliseconds kInterval{5};

  Clock::time_point due_ = Clock::now() + kInterval;
  std::atomic<bool> happened_ = false;
};

}  // namespace quire
