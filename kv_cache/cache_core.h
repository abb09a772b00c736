// The two halves of a PagedKvCache and their locks, which its exports and imports use too.

#pragma once

#include <sys/types.h>

#include <memory>
#include <mutex>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kv_cache/block_manager.h"
#include "kv_cache/page_store.h"
#include "kv_cache/pinned_pool.h"
#include "quire/backend.h"
#include "quire/sequence_stream.h"

namespace quire {

// Attention on the CPU holds the store's lock for as long as it runs, and the blocks' lock is never
// held for long. Take the store's first. They are std::mutex, which the thread sanitizer
// understands.
class CacheCore {
 public:
  using Lock = std::unique_lock<std::mutex>;

  // REQUIRES: ValidateCacheOptions accepts `options`.
  static absl::StatusOr<std::unique_ptr<CacheCore>> Create(AttentionBackend& backend,
                                                           CacheOptions options);

  const CacheOptions& options() const { return blocks_.options(); }
  const PageMemory& memory() const { return store_->memory(); }
  Device& device() const { return device_; }
  PinnedPool& pinned() { return pinned_; }

  // Returns use(blocks) under their lock, once they know how far the tier's copies have come.
  template <typename Use>
  auto WithBlocks(Use use) {
    const std::lock_guard lock(blocks_mutex_);
    if (options().host_bytes > 0) blocks_.NoteProgress(store_->Progress());
    return use(blocks_);
  }

  // Fails where a wait might never end: in a child of fork(), the holder may be gone.
  absl::StatusOr<Lock> Acquire(std::mutex& mutex) const;
  absl::StatusOr<Lock> LockStore() { return Acquire(store_mutex_); }
  PageStore& store(const Lock& /*held*/) { return *store_; }

  // Carries out the chores. `then` runs on the blocks before any more can arise, and so may take
  // pages that the caller goes on to write.
  absl::Status DoChores(const Lock& held, absl::FunctionRef<void(BlockManager&)> then);
  absl::Status DoChores(const Lock& held) {
    return DoChores(held, [](BlockManager& /*blocks*/) {});
  }
  // Leaves them for a later call if the store is busy.
  absl::Status DoChoresUnlessBusy();

 private:
  CacheCore(Device& device, CacheOptions options);

  Device& device_;
  const pid_t process_;
  PinnedPool pinned_;  // Destroyed after the store, which waits for the copies that use it.

  std::mutex blocks_mutex_;
  BlockManager blocks_;

  std::mutex store_mutex_;
  std::unique_ptr<PageStore> store_;
};

absl::StatusOr<std::unique_ptr<SequenceExport>> StartExport(CacheCore& core, SequenceId id);
std::unique_ptr<SequenceImport> StartImport(CacheCore& core, const ImportOptions& options);

}  // namespace quire
