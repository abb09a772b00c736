// Runs the checks that a blocked or idle call cannot run for itself.

#pragma once

#include <condition_variable>
#include <functional>
#include <list>
#include <mutex>
#include <thread>

namespace quire {

// Thread-safe. It outlives its watches.
class Watchdog {
 public:
  // Has `check` called on the watchdog's thread about 20 times a second. The destructor waits for a
  // call in progress.
  class Watch {
   public:
    Watch(Watchdog& watchdog, std::function<void()> check);
    Watch(const Watch&) = delete;
    Watch& operator=(const Watch&) = delete;
    ~Watch();

   private:
    Watchdog& watchdog_;
    std::list<std::function<void()>>::iterator check_;
  };

  Watchdog();
  ~Watchdog();

 private:
  void Patrol();

  std::mutex mutex_;
  std::condition_variable stop_;
  bool stopping_ = false;
  std::list<std::function<void()>> checks_;
  std::thread thread_;
};

}  // namespace quire
