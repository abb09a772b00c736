// Runs the tasks of a call on several cores.

#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <functional>

namespace quire::cpu {

// Thread-safe, and usable in the child of a fork, where the first call starts new threads. Apart
// from that, Run never allocates.
class ThreadPool {
 public:
  static constexpr int kCaller = 0;  // The `thread` of the tasks that the caller runs itself.

  // `threads` counts the caller. If the system refuses some of them, the others do their work.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int threads() const { return threads_; }

  // Calls task(index, thread) for each index below `count`, starting them in order, and returns
  // when all have finished. `thread` is below threads(), and no two tasks of this call run with
  // the same one at once. If another call has the pool, the caller runs every task itself.
  // While it only waits for other threads' tasks, it calls `idle` every millisecond.
  template <typename Task, typename Idle>
  void Run(int64_t count, const Task& task, const Idle& idle) {
    Dispatch({.count = count, .task = std::cref(task), .idle = std::cref(idle)});
  }
  template <typename Task>
  void Run(int64_t count, const Task& task) {
    Run(count, task, [] {});
  }

  // Calls body(first, end) on ranges that cover `count` items, each of which handles about
  // `item_elements` numbers. Too little work to be worth sharing stays on the caller's thread.
  template <typename Body>
  void RunRanges(int64_t count, int64_t item_elements, const Body& body) {
    constexpr int64_t kMinElements = 16384;
    const int64_t ranges =
        std::min({count, int64_t{threads_}, count * item_elements / kMinElements + 1});
    Run(ranges, [&](int64_t range, int /*thread*/) {
      body(count * range / ranges, count * (range + 1) / ranges);
    });
  }

 private:
  // A function that holds a reference_wrapper does not allocate.
  struct Job {
    int64_t count = 0;
    std::function<void(int64_t index, int thread)> task;
    std::function<void()> idle;
  };
  class Crew;

  void Dispatch(const Job& job);
  Crew& CrewOfThisProcess();

  int threads_;
  std::atomic<Crew*> crew_;  // Owned, unless it was inherited through a fork.
};

}  // namespace quire::cpu
