#include "kernels/cpu/thread_pool.h"

#include <unistd.h>

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <latch>
#include <memory>
#include <thread>
#include <vector>

#include "gtest/gtest.h"

namespace quire::cpu {
namespace {

// Whether each task ran once, and never two at a time with one thread index.
bool RunsEachTaskOnce(ThreadPool& pool, int64_t count) {
  std::vector<int> runs(count);
  std::vector<std::atomic<bool>> in_use(pool.threads());
  std::atomic<bool> shared = false;
  pool.Run(count, [&](int64_t index, int thread) {
    if (in_use.at(thread).exchange(true)) shared = true;
    ++runs.at(index);
    in_use[thread] = false;
  });
  return !shared && std::ranges::count(runs, 1) == count;
}

// Returns only if all of the pool's threads take part.
void MeetOnEveryThread(ThreadPool& pool) {
  std::latch everyone(pool.threads());
  pool.Run(pool.threads(), [&](int64_t /*index*/, int /*thread*/) { everyone.arrive_and_wait(); });
}

TEST(ThreadPoolTest, RunsEachTaskOnce) {
  for (const int threads : {1, 2, 5}) {
    ThreadPool pool(threads);
    for (int64_t count = 0; count < 300; ++count) ASSERT_TRUE(RunsEachTaskOnce(pool, count));
  }
}

TEST(ThreadPoolTest, WakesThreadsThatHaveGoneToSleep) {
  ThreadPool pool(3);
  std::this_thread::sleep_for(std::chrono::milliseconds(20));
  MeetOnEveryThread(pool);
  EXPECT_TRUE(RunsEachTaskOnce(pool, 10));
}

TEST(ThreadPoolTest, TakesCallsFromSeveralThreadsAtOnce) {
  ThreadPool pool(3);
  std::vector<std::jthread> callers(4);
  for (std::jthread& caller : callers) {
    caller = std::jthread([&] {
      for (int call = 0; call < 500; ++call) ASSERT_TRUE(RunsEachTaskOnce(pool, 17));
    });
  }
}

TEST(ThreadPoolTest, RangesCoverEachItemOnce) {
  ThreadPool pool(3);
  for (const int64_t count : {0, 1, 2, 100}) {
    std::vector<int> visits(count);
    pool.RunRanges(count, /*item_elements=*/100000, [&](int64_t first, int64_t end) {
      for (int64_t item = first; item < end; ++item) ++visits.at(item);
    });
    EXPECT_EQ(std::ranges::count(visits, 1), count);
  }
}

TEST(ThreadPoolTest, WorksOnEveryThreadAfterAFork) {
#ifdef __SANITIZE_THREAD__
  GTEST_SKIP() << "ThreadSanitizer does not allow new threads after a fork";
#endif
  auto pool = std::make_unique<ThreadPool>(3);
  auto unused = std::make_unique<ThreadPool>(2);
  MeetOnEveryThread(*pool);
  const auto child = [&] {
    alarm(60);  // A hang ends the child, and so fails the test.
    MeetOnEveryThread(*pool);
    const bool ok = RunsEachTaskOnce(*pool, 100);
    pool.reset();
    unused.reset();
    _exit(ok ? 0 : 1);
  };
  EXPECT_EXIT(child(), testing::ExitedWithCode(0), "");
  EXPECT_TRUE(RunsEachTaskOnce(*pool, 100));
}

TEST(ThreadPoolTest, TheCallerIdlesWhileItWaitsForAnotherThread) {
  ThreadPool pool(2);
  std::atomic<bool> other_started = false;
  std::atomic<bool> idled = false;
  pool.Run(
      2,
      [&](int64_t /*index*/, int thread) {
        if (thread != ThreadPool::kCaller) other_started = true;
        const std::atomic<bool>& awaited = thread == ThreadPool::kCaller ? other_started : idled;
        while (!awaited) std::this_thread::yield();
      },
      [&] { idled = true; });
  EXPECT_TRUE(idled);
}

}  // namespace
}  // namespace quire::cpu
