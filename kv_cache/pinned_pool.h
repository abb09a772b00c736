// Pinned buffers that are lent and taken back, since pinning and unpinning each stall a GPU.

#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <mutex>
#include <vector>

#include "absl/status/statusor.h"
#include "quire/device.h"

namespace quire {

// Thread-safe.
class PinnedPool {
 public:
  struct Block {
    Buffer memory;
    size_t bytes = 0;
    std::unique_ptr<Event> last_copy;  // The borrower records it after each copy that it enqueues.
  };
  // Must not outlive the pool.
  using Lease = std::unique_ptr<Block, std::function<void(Block*)>>;

  explicit PinnedPool(Device& device) : device_(device) {}

  // A block of at least `bytes` that no copy is using.
  absl::StatusOr<Lease> Borrow(size_t bytes);

 private:
  std::unique_ptr<Block> TakeSpare(size_t bytes);
  void TakeBack(std::unique_ptr<Block> block);

  Device& device_;
  std::mutex mutex_;
  std::vector<std::unique_ptr<Block>> spare_;
};

}  // namespace quire
