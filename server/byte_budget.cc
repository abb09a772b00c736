#include "server/byte_budget.h"

#include <algorithm>

namespace quire {

ByteBudget::Lease& ByteBudget::Lease::operator=(Lease&& other) noexcept {
  ShrinkTo(0);
  budget_ = other.budget_;
  bytes_ = std::exchange(other.bytes_, 0);
  return *this;
}

void ByteBudget::Lease::ShrinkTo(size_t bytes) {
  if (bytes >= bytes_) return;
  const std::lock_guard lock(budget_->mutex_);
  budget_->free_ += std::exchange(bytes_, bytes) - bytes;
  budget_->WakeFirst();
}

absl::StatusOr<ByteBudget::Lease> ByteBudget::Take(size_t bytes, const Call& call) {
  bytes = std::min(bytes, capacity_);
  std::unique_lock lock(mutex_);
  const auto place = queue_.emplace(queue_.end());
  absl::Status status =
      call.Await(*place, lock, [&] { return place == queue_.begin() && bytes <= free_; });
  queue_.erase(place);
  WakeFirst();
  if (!status.ok()) return status;
  free_ -= bytes;
  return Lease(*this, bytes);
}

std::optional<ByteBudget::Lease> ByteBudget::TryTake(size_t bytes) {
  bytes = std::min(bytes, capacity_);
  const std::lock_guard lock(mutex_);
  if (!queue_.empty() || bytes > free_) return std::nullopt;
  free_ -= bytes;
  return Lease(*this, bytes);
}

void ByteBudget::WakeFirst() {
  if (!queue_.empty()) queue_.front().notify_one();
}

}  // namespace quire
