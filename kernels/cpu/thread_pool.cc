#include "kernels/cpu/thread_pool.h"

#include <pthread.h>

#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <memory>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "hwy/cache_control.h"

namespace quire::cpu {
namespace {

// Waking a sleeping thread takes longer than a short decode, so a thread polls this long first.
constexpr std::chrono::microseconds kPollTime(200);
constexpr std::chrono::milliseconds kIdleTime(1);
constexpr size_t kCacheLine = 128;  // Intel fetches lines of 64 bytes in pairs.

// How many forks lie between the process that first asked and this one.
int ForkDepth() {
  static std::atomic<int> depth = 0;
  [[maybe_unused]] static const int kRegistered = pthread_atfork(nullptr, nullptr, [] { ++depth; });
  return depth.load();
}

// Whether `ready` came to hold within kPollTime.
template <typename Condition>
bool Poll(const Condition& ready) {
  if (ready()) return true;
  const auto deadline = std::chrono::steady_clock::now() + kPollTime;
  while (std::chrono::steady_clock::now() < deadline) {
    hwy::Pause();
    if (ready()) return true;
  }
  return false;
}

// Lets threads wait for a condition on sequentially consistent atomics.
class Signal {
 public:
  template <typename Condition>
  void Wait(const Condition& ready) {
    if (Poll(ready)) return;
    std::unique_lock lock(mutex_);
    ++sleepers_;
    changed_.wait(lock, ready);
    --sleepers_;
  }

  // Sleeps at once, gives up after `time`, and returns whether `ready` holds.
  template <typename Condition>
  bool WaitFor(std::chrono::milliseconds time, const Condition& ready) {
    std::unique_lock lock(mutex_);
    ++sleepers_;
    const bool holds = changed_.wait_for(lock, time, ready);
    --sleepers_;
    return holds;
  }

  // Call after changing the condition.
  void Notify() {
    if (sleepers_ == 0) return;
    const std::scoped_lock lock(mutex_);
    changed_.notify_all();
  }

 private:
  std::mutex mutex_;
  std::condition_variable changed_;
  std::atomic<int> sleepers_ = 0;
};

}  // namespace

// The threads of one process. A caller waits only for threads that have joined its job, so one
// that is slow to wake costs nothing.
class ThreadPool::Crew {  // NOLINT(clang-analyzer-optin.performance.Padding): on purpose.
 public:
  explicit Crew(int threads) {
    try {
      for (int thread = 1; thread < threads; ++thread) {
        workers_.emplace_back([this, thread] { Serve(thread); });
      }
    } catch (const std::system_error&) {  // NOLINT(bugprone-empty-catch): fewer threads will do.
    }
  }

  ~Crew() {
    stopping_ = true;
    posted_.Notify();
    for (std::thread& worker : workers_) worker.join();
  }

  Crew(const Crew&) = delete;
  Crew& operator=(const Crew&) = delete;

  // An inherited crew has no threads, and its locks may be held. It is never used or destroyed.
  bool inherited() const { return fork_depth_ != ForkDepth(); }

  // False if another job is running.
  bool TryRun(const Job& job) {
    if (busy_.exchange(true)) return false;
    next_task_ = 0;
    job_ = &job;
    ++jobs_posted_;
    posted_.Notify();
    TakeTasks(job, kCaller);
    job_ = nullptr;
    if (const auto finished = [this] { return joined_ == 0; }; !Poll(finished)) {
      while (!finished_.WaitFor(kIdleTime, finished)) job.idle();
    }
    busy_ = false;
    return true;
  }

 private:
  void TakeTasks(const Job& job, int thread) {
    for (int64_t index = next_task_++; index < job.count; index = next_task_++) {
      job.task(index, thread);
    }
  }

  void Serve(int thread) {
    for (uint64_t seen = 0;;) {
      posted_.Wait([&] { return stopping_ || jobs_posted_ != seen; });
      if (stopping_) return;
      seen = jobs_posted_;
      // Joining comes first: either the caller then waits, or the job is seen to be withdrawn.
      ++joined_;
      if (const Job* job = job_; job != nullptr) TakeTasks(*job, thread);
      if (--joined_ == 0) finished_.Notify();
    }
  }

  const int fork_depth_ = ForkDepth();
  std::atomic<bool> busy_ = false;
  // Idle threads poll one line and the caller another. Neither may slow the taking of tasks.
  alignas(kCacheLine) std::atomic<bool> stopping_ = false;
  std::atomic<const Job*> job_ = nullptr;
  std::atomic<uint64_t> jobs_posted_ = 0;
  alignas(kCacheLine) std::atomic<int64_t> next_task_ = 0;
  alignas(kCacheLine) std::atomic<int> joined_ = 0;
  alignas(kCacheLine) Signal posted_;
  Signal finished_;
  std::vector<std::thread> workers_;
};

ThreadPool::ThreadPool(int threads) : threads_(threads), crew_(new Crew(threads)) {}

ThreadPool::~ThreadPool() {
  if (const Crew* crew = crew_; !crew->inherited()) delete crew;
}

ThreadPool::Crew& ThreadPool::CrewOfThisProcess() {
  Crew* crew = crew_;
  if (!crew->inherited()) return *crew;
  auto fresh = std::make_unique<Crew>(threads_);
  return crew_.compare_exchange_strong(crew, fresh.get()) ? *fresh.release() : *crew;
}

void ThreadPool::Dispatch(const Job& job) {
  if (job.count > 1 && CrewOfThisProcess().TryRun(job)) return;
  for (int64_t index = 0; index < job.count; ++index) job.task(index, kCaller);
}

}  // namespace quire::cpu
