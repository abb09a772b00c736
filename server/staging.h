// The memory through which tensors travel between messages and the device.

#pragma once

#include <condition_variable>
#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "absl/status/statusor.h"
#include "quire/device.h"
#include "server/call.h"

namespace quire {

// What one call needs so that its copies overlap with other calls' kernels.
struct Staging {
  size_t capacity = 0;
  Buffer pinned = nullptr;
  bool mapped = false;      // Kernels can reach `pinned`.
  Buffer memory = nullptr;  // The same size, on the device. Null if the device is the host.
  std::unique_ptr<OwnedStream> copies = nullptr;
  std::unique_ptr<Event> uploaded = nullptr;
  std::unique_ptr<Event> computed = nullptr;
  std::unique_ptr<Event> done = nullptr;
};

// Reuses staging, because allocating pinned memory takes milliseconds and freeing it stalls the
// device. Thread-safe. It outlives its leases.
class StagingPool {
 public:
  // Goes back to the pool when destroyed. The device must have finished with it.
  using Lease = std::unique_ptr<Staging, std::function<void(Staging*)>>;

  StagingPool(Device& device, size_t max_bytes) : device_(device), max_bytes_(max_bytes) {}

  size_t max_bytes() const { return max_bytes_; }

  // Waits while other calls hold too much of the pool. REQUIRES: bytes <= max_bytes().
  absl::StatusOr<Lease> Acquire(size_t bytes, const Call& call);

 private:
  absl::StatusOr<std::unique_ptr<Staging>> Create(size_t capacity) const;
  void Release(std::unique_ptr<Staging> staging, size_t capacity);

  Device& device_;
  const size_t max_bytes_;

  std::mutex mutex_;
  std::condition_variable released_;
  size_t leased_bytes_ = 0;
  size_t idle_bytes_ = 0;
  std::vector<std::unique_ptr<Staging>> idle_;  // The longest idle comes first.
};

}  // namespace quire
