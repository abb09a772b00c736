// The requests of one run, as its clients draw them and report their ends.

#pragma once

#include <atomic>
#include <cstdint>
#include <functional>
#include <mutex>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "bench/load/clock.h"
#include "bench/load/request.h"

namespace quire::load {

enum class Fate : uint8_t { kUnfinished, kSucceeded, kFailed, kSkipped };

// Times are seconds into the run.
struct Outcome {
  Fate fate = Fate::kUnfinished;
  absl::Status reason = {};  // Why it failed or was skipped.
  std::optional<double> scheduled = {};
  std::optional<double> sent = {};
  double first_token = 0;
  double finished = 0;
  int32_t cached_tokens = 0;  // At its start. What it finds again after a preemption is no hit.
  int32_t preemptions = 0;
};

// Thread-safe. An outcome belongs to the client that took its request.
class RequestPool {
 public:
  // Starts the run's time. Requests whose outcome is already settled are never handed out.
  // `on_end` gets ended() after each request, on any thread. The arguments outlive the pool.
  RequestPool(std::span<const Request> requests, std::span<Outcome> outcomes, Clock& clock,
              std::function<void(int64_t)> on_end);

  double Now() const { return clock_.Now() - origin_ + skipped_; }
  void Sleep(double seconds) { clock_.Sleep(seconds); }

  const Request& request(size_t index) const { return requests_[index]; }
  Outcome& outcome(size_t index) { return outcomes_[index]; }

  // Of the next request to be handed out, if any is left.
  std::optional<double> NextArrival();
  // The next request, if it has arrived by `time`.
  std::optional<size_t> Take(double time);

  // If no request is outstanding, moves Now() on until the next is due in at most `seconds`.
  void SkipIdleTime(double seconds);
  double skipped_seconds() const { return skipped_; }

  void End(size_t index, absl::Status status);

  int64_t ended() const { return ended_; }

  // Sequences that the target holds for all clients together.
  int64_t held() const { return held_; }
  void NoteHeld(int change) { held_ += change; }

  // When any client last computed a token for the first time.
  double last_progress() const { return last_progress_.load(std::memory_order_relaxed); }
  void NoteProgress() { last_progress_.store(Now(), std::memory_order_relaxed); }

 private:
  // False if no request is left. REQUIRES: mutex_ is held.
  bool PassSettled();

  const std::span<const Request> requests_;
  const std::span<Outcome> outcomes_;
  Clock& clock_;
  const std::function<void(int64_t)> on_end_;
  const double origin_;
  std::atomic<double> skipped_ = 0;
  std::atomic<int64_t> ended_ = 0;
  std::atomic<int64_t> held_ = 0;
  std::atomic<double> last_progress_ = 0;
  std::mutex mutex_;
  size_t next_ = 0;
  int64_t taken_ = 0;
};

}  // namespace quire::load
