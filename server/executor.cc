#include "server/executor.h"

#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "quire/interrupt.h"
#include "server/log.h"
#include "util/status_macros.h"

namespace quire {

Executor::Executor(std::unique_ptr<OwnedStream> stream, int32_t max_queued, Metrics& metrics)
    : stream_(std::move(stream)), max_queued_(max_queued), metrics_(metrics) {}

absl::Status Executor::Run(const Call& call, const std::function<absl::Status(Stream)>& work) {
  const Clock::time_point arrived = Clock::now();
  QUIRE_RETURN_IF_ERROR(TakeTurn(call));
  const absl::Cleanup pass = [this] { PassTurn(); };
  metrics_.ObserveQueueTime(Clock::now() - arrived);
  const InterruptScope interrupt([&] { return call.Gone(); });
  return Observe(work(stream_->get()));
}

absl::Status Executor::TakeTurn(const Call& call) {
  QUIRE_RETURN_IF_ERROR(call.CheckDeadline());
  std::unique_lock lock(mutex_);
  if (fault_.empty() && (busy_ || !queue_.empty())) {
    if (std::ssize(queue_) >= max_queued_) {
      return absl::ResourceExhaustedError(absl::StrFormat(
          "%d calls are waiting for the device, which is max_queued_calls; try again later",
          max_queued_));
    }
    const auto place = queue_.emplace(queue_.end());
    absl::Status status = call.Await(
        *place, lock, [&] { return !fault_.empty() || (!busy_ && place == queue_.begin()); });
    queue_.erase(place);
    if (!status.ok()) {
      if (!busy_ && !queue_.empty()) queue_.front().notify_one();
      return status;
    }
  }
  if (!fault_.empty()) {
    return absl::UnavailableError(
        absl::StrCat("the device has failed, and the server is stopping: ", fault_));
  }
  busy_ = true;
  return absl::OkStatus();
}

void Executor::PassTurn() {
  const std::lock_guard lock(mutex_);
  busy_ = false;
  if (!queue_.empty()) queue_.front().notify_one();
}

absl::Status Executor::Observe(absl::Status status) {
  if (!absl::IsDataLoss(status)) return status;
  const std::lock_guard lock(mutex_);
  if (fault_.empty()) {
    fault_ = status.ToString();
    Log(LogLevel::kError, "the device failed", {{"error", fault_}});
    for (std::condition_variable& waiter : queue_) waiter.notify_one();
  }
  return status;
}

absl::Status Executor::fault() const {
  const std::lock_guard lock(mutex_);
  if (fault_.empty()) return absl::OkStatus();
  return absl::DataLossError(absl::StrCat("the device failed: ", fault_));
}

int32_t Executor::queued() const {
  const std::lock_guard lock(mutex_);
  return static_cast<int32_t>(queue_.size());
}

}  // namespace quire
