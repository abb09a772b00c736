#include "kv_cache/pinned_pool.h"

#include <algorithm>
#include <utility>

#include "util/status_macros.h"

namespace quire {
namespace {

// One size serves nearly every borrower: a block of an export and its checksum fit.
constexpr size_t kMinBytes = (1 << 20) + 64;
constexpr size_t kMaxSpareBlocks = 16;

}  // namespace

absl::StatusOr<PinnedPool::Lease> PinnedPool::Borrow(size_t bytes) {
  std::unique_ptr<Block> block = TakeSpare(bytes);
  if (block == nullptr) {
    block = std::make_unique<Block>();
    block->bytes = std::max(bytes, kMinBytes);
    QUIRE_ASSIGN_OR_RETURN(block->memory, device_.AllocatePinned(block->bytes));
    QUIRE_ASSIGN_OR_RETURN(block->last_copy, device_.CreateEvent());
  }
  QUIRE_RETURN_IF_ERROR(block->last_copy->Synchronize());
  return Lease(block.release(), [this](Block* lent) { TakeBack(std::unique_ptr<Block>(lent)); });
}

std::unique_ptr<PinnedPool::Block> PinnedPool::TakeSpare(size_t bytes) {
  const std::lock_guard lock(mutex_);
  const auto found =
      std::ranges::find_if(spare_, [bytes](const auto& block) { return block->bytes >= bytes; });
  if (found == spare_.end()) return nullptr;
  std::unique_ptr<Block> block = std::move(*found);
  spare_.erase(found);
  return block;
}

void PinnedPool::TakeBack(std::unique_ptr<Block> block) {
  std::unique_lock lock(mutex_);
  if (spare_.size() < kMaxSpareBlocks) {
    spare_.push_back(std::move(block));
    return;
  }
  lock.unlock();
  block->last_copy->Synchronize().IgnoreError();  // A device that has failed copies nothing.
}

}  // namespace quire
