// A one-line progress bar.

#pragma once

#include <chrono>
#include <cstdint>
#include <cstdio>
#include <mutex>
#include <string>
#include <string_view>

namespace quire {

// Draws on `terminal`, at most ten times a second, and erases itself when destroyed. Writes
// nothing at all to a file or a pipe. Thread-safe.
class ProgressBar {
 public:
  // With a `total` of 0, which is unknown, it only counts.
  ProgressBar(std::string label, int64_t total, std::FILE* terminal = stderr);
  ~ProgressBar() { Clear(); }

  // Shows that `done` of the total are finished, followed by `detail`.
  void Update(int64_t done, std::string_view detail = {});

  // Erases the bar until the next Update, so that the caller can print a line.
  void Clear();

 private:
  using Clock = std::chrono::steady_clock;

  const std::string label_;
  const int64_t total_;
  std::FILE* const terminal_;  // Null if it is not one.
  const Clock::time_point started_ = Clock::now();

  std::mutex mutex_;
  bool visible_ = false;
  Clock::time_point drawn_;
};

}  // namespace quire
