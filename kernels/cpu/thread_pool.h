// Runs the tasks of a call on several cores.

#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>

namespace quire::cpu {

// Thread-safe, and usable in the child of a fork, where the first call starts new threads. Apart
// from that, Run never allocates.
class ThreadPool {
 public:
  // `threads` counts the caller. If the system refuses some of them, the others do their work.
  explicit ThreadPool(int threads);
  ~ThreadPool();

  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;

  int threads() const { return threads_; }

  // Calls task(index, thread) for each index below `count`, starting them in order, and returns
  // when all have finished. `thread` is below threads(), and no two tasks of this call run with
  // the same one at once. If another call has the pool, the caller runs every task itself.
  template <typename Task>
  void Run(int64_t count, const Task& task) {
    Dispatch(
        {.count = count, .task = &task, .call = [](const void* erased, int64_t index, int thread) {
           (*static_cast<const Task*>(erased))(index, thread);
         }});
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
  struct Job {
    int64_t count = 0;
    const void* task = nullptr;
    void (*call)(const void* task, int64_t index, int thread) = nullptr;
  };
  class Crew;

  void Dispatch(const Job& job);
  Crew& CrewOfThisProcess();

  int threads_;
  std::atomic<Crew*> crew_;  // Owned, unless it was inherited through a fork.
};

}  // namespace quire::cpu
