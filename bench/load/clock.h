// Time, in seconds. Tests supply their own.

#pragma once

#include <chrono>
#include <thread>

namespace quire::load {

// Thread-safe.
class Clock {
 public:
  virtual ~Clock() = default;

  virtual double Now() const {
    return std::chrono::duration<double>(std::chrono::steady_clock::now().time_since_epoch())
        .count();
  }

  virtual void Sleep(double seconds) {
    std::this_thread::sleep_for(std::chrono::duration<double>(seconds));
  }
};

}  // namespace quire::load
