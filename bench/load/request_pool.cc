#include "bench/load/request_pool.h"

#include <algorithm>
#include <utility>

namespace quire::load {

RequestPool::RequestPool(std::span<const Request> requests, std::span<Outcome> outcomes,
                         Clock& clock, std::function<void(int64_t)> on_end)
    : requests_(requests),
      outcomes_(outcomes),
      clock_(clock),
      on_end_(std::move(on_end)),
      origin_(clock.Now()) {}

bool RequestPool::PassSettled() {
  while (next_ < outcomes_.size() && outcomes_[next_].fate != Fate::kUnfinished) ++next_;
  return next_ < outcomes_.size();
}

std::optional<double> RequestPool::NextArrival() {
  const std::lock_guard lock(mutex_);
  if (!PassSettled()) return std::nullopt;
  return requests_[next_].arrival;
}

std::optional<size_t> RequestPool::Take(double time) {
  const std::lock_guard lock(mutex_);
  if (!PassSettled() || requests_[next_].arrival > time) return std::nullopt;
  ++taken_;
  return next_++;
}

void RequestPool::SkipIdleTime(double seconds) {
  const std::lock_guard lock(mutex_);
  if (taken_ > ended_ || !PassSettled()) return;
  skipped_ = skipped_ + std::max(requests_[next_].arrival - Now() - seconds, 0.0);
}

void RequestPool::End(size_t index, absl::Status status) {
  Outcome& outcome = outcomes_[index];
  outcome.fate = status.ok() ? Fate::kSucceeded : Fate::kFailed;
  outcome.reason = std::move(status);
  outcome.finished = Now();
  const int64_t ended = ++ended_;
  if (on_end_) on_end_(ended);
}

}  // namespace quire::load
