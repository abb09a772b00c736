#include "server/watchdog.h"

#include <chrono>
#include <utility>

namespace quire {

Watchdog::Watch::Watch(Watchdog& watchdog, std::function<void()> check) : watchdog_(watchdog) {
  const std::lock_guard lock(watchdog_.mutex_);
  check_ = watchdog_.checks_.insert(watchdog_.checks_.end(), std::move(check));
}

Watchdog::Watch::~Watch() {
  const std::lock_guard lock(watchdog_.mutex_);
  watchdog_.checks_.erase(check_);
}

Watchdog::Watchdog() : thread_([this] { Patrol(); }) {}

Watchdog::~Watchdog() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  stop_.notify_one();
  thread_.join();
}

void Watchdog::Patrol() {
  constexpr std::chrono::milliseconds kInterval(50);
  std::unique_lock lock(mutex_);
  while (!stop_.wait_for(lock, kInterval, [this] { return stopping_; })) {
    for (const std::function<void()>& check : checks_) check();
  }
}

}  // namespace quire
