#include "server/staging.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "util/status_macros.h"

namespace quire {
namespace {

constexpr size_t kMinCapacity = size_t{64} << 10;
constexpr size_t kMaxIdle = 64;

}  // namespace

absl::StatusOr<StagingPool::Lease> StagingPool::Acquire(size_t bytes, const Call& call) {
  // Few distinct sizes, so that a buffer is soon wanted again.
  size_t capacity = std::min(std::bit_ceil(std::max(bytes, kMinCapacity)), max_bytes_);
  std::unique_ptr<Staging> staging;
  std::vector<std::unique_ptr<Staging>> surplus;  // Freed outside the lock.
  {
    std::unique_lock lock(mutex_);
    QUIRE_RETURN_IF_ERROR(
        call.Await(released_, lock, [&] { return leased_bytes_ + capacity <= max_bytes_; }));
    // The last one used is the likeliest to be in the processor's cache.
    const auto fit = std::find_if(idle_.rbegin(), idle_.rend(), [&](const auto& idle) {
      return idle->capacity >= capacity && idle->capacity / 4 <= capacity &&
             leased_bytes_ + idle->capacity <= max_bytes_;
    });
    if (fit != idle_.rend()) {
      staging = std::move(*fit);
      idle_.erase(std::next(fit).base());
      capacity = staging->capacity;
      idle_bytes_ -= capacity;
    }
    leased_bytes_ += capacity;
    while (leased_bytes_ + idle_bytes_ > max_bytes_ || idle_.size() > kMaxIdle) {
      idle_bytes_ -= idle_.front()->capacity;
      surplus.push_back(std::move(idle_.front()));
      idle_.erase(idle_.begin());
    }
  }
  surplus.clear();

  if (staging == nullptr) {
    absl::StatusOr<std::unique_ptr<Staging>> created = Create(capacity);
    if (!created.ok()) {
      Release(nullptr, capacity);
      return created.status();
    }
    staging = *std::move(created);
  }
  return Lease(staging.release(), [this](Staging* leased) {
    Release(std::unique_ptr<Staging>(leased), leased->capacity);
  });
}

absl::StatusOr<std::unique_ptr<Staging>> StagingPool::Create(size_t capacity) const {
  auto staging = std::make_unique<Staging>();
  staging->capacity = capacity;
  QUIRE_ASSIGN_OR_RETURN(staging->pinned, device_.AllocatePinned(capacity));
  staging->mapped = device_.CanAccess(staging->pinned.get());
  if (device_.info().kind != DeviceKind::kHost) {
    QUIRE_ASSIGN_OR_RETURN(staging->memory, device_.Allocate(capacity));
  }
  QUIRE_ASSIGN_OR_RETURN(staging->copies, device_.CreateStream());
  for (auto* event : {&staging->uploaded, &staging->computed, &staging->done}) {
    QUIRE_ASSIGN_OR_RETURN(*event, device_.CreateEvent());
  }
  return staging;
}

void StagingPool::Release(std::unique_ptr<Staging> staging, size_t capacity) {
  std::vector<std::unique_ptr<Staging>> surplus;  // Freed outside the lock.
  const std::lock_guard lock(mutex_);
  leased_bytes_ -= capacity;
  if (staging != nullptr) {
    idle_bytes_ += capacity;
    idle_.push_back(std::move(staging));
  } else {
    // The device is short of memory, so the next attempt should not compete with idle buffers.
    surplus.swap(idle_);
    idle_bytes_ = 0;
  }
  released_.notify_all();
}

}  // namespace quire
