#include "kv_cache/cache_core.h"

#include <unistd.h>

#include <utility>

#include "absl/memory/memory.h"
#include "util/status_macros.h"

namespace quire {

CacheCore::CacheCore(Device& device, CacheOptions options)
    : device_(device),
      process_(getpid()),
      pinned_(device),
      blocks_(std::move(options), BlockManager::Storage::kOwned) {}

absl::StatusOr<std::unique_ptr<CacheCore>> CacheCore::Create(AttentionBackend& backend,
                                                             CacheOptions options) {
  auto core = absl::WrapUnique(new CacheCore(backend.device(), std::move(options)));
  QUIRE_ASSIGN_OR_RETURN(core->store_, PageStore::Create(backend, core->options()));
  return core;
}

absl::StatusOr<CacheCore::Lock> CacheCore::Acquire(std::mutex& mutex) const {
  Lock lock(mutex, std::try_to_lock);
  if (lock.owns_lock()) return lock;
  if (getpid() != process_) {
    return absl::FailedPreconditionError(
        "the cache is busy, and this process was forked from the one that made it; make a cache in "
        "this process");
  }
  lock.lock();
  return lock;
}

absl::Status CacheCore::DoChores(const Lock& held, absl::FunctionRef<void(BlockManager&)> then) {
  return store(held).Run(WithBlocks([&](BlockManager& blocks) {
    Chores chores = blocks.TakeChores();
    then(blocks);
    return chores;
  }));
}

absl::Status CacheCore::DoChoresUnlessBusy() {
  const Lock lock(store_mutex_, std::try_to_lock);
  return lock.owns_lock() ? DoChores(lock) : absl::OkStatus();
}

}  // namespace quire
