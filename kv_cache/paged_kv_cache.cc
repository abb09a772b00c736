#include "quire/paged_kv_cache.h"

#include <algorithm>
#include <mutex>
#include <utility>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/memory/memory.h"
#include "absl/strings/str_format.h"
#include "kv_cache/block_manager.h"
#include "kv_cache/cache_options.h"
#include "kv_cache/page_store.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace quire {

// Two locks, so that admission and statistics never wait for attention on the CPU. Take
// store_mutex first. They are std::mutex, which the thread sanitizer understands.
struct PagedKvCache::Impl {
  struct OpenStep {
    StepBatch batch;
    std::vector<bool> written;  // By layer.
  };

  explicit Impl(CacheOptions options) : blocks(std::move(options)) {}

  std::mutex blocks_mutex;
  BlockManager blocks;

  std::mutex store_mutex;
  std::unique_ptr<PageStore> store;
  absl::flat_hash_map<StepId, OpenStep> steps;
};

absl::StatusOr<std::unique_ptr<PagedKvCache>> PagedKvCache::Create(AttentionBackend& backend,
                                                                   CacheOptions options) {
  QUIRE_RETURN_IF_ERROR(ValidateCacheOptions(options));
  auto impl = std::make_unique<Impl>(std::move(options));
  QUIRE_ASSIGN_OR_RETURN(impl->store, PageStore::Create(backend, impl->blocks.options()));
  return absl::WrapUnique(new PagedKvCache(std::move(impl)));
}

PagedKvCache::PagedKvCache(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
PagedKvCache::~PagedKvCache() = default;

const CacheOptions& PagedKvCache::options() const { return impl_->blocks.options(); }
int32_t PagedKvCache::num_layers() const { return impl_->store->num_layers(); }
const AttentionConfig& PagedKvCache::layer_config(int32_t layer) const {
  return impl_->store->config(layer);
}

absl::StatusOr<StepId> PagedKvCache::BeginStep(absl::Span<const StepEntry> entries, Stream stream) {
  const std::lock_guard store_lock(impl_->store_mutex);
  std::unique_lock blocks_lock(impl_->blocks_mutex);
  QUIRE_ASSIGN_OR_RETURN(Reservation reservation, impl_->blocks.BeginStep(entries));
  blocks_lock.unlock();
  if (absl::Status status = impl_->store->Begin(reservation, stream); !status.ok()) {
    blocks_lock.lock();
    impl_->blocks.Cancel(reservation);
    return status;
  }
  impl_->steps[reservation.step] = {.batch = std::move(reservation.batch),
                                    .written = std::vector<bool>(num_layers())};
  return reservation.step;
}

absl::Status PagedKvCache::Attend(StepId step, int32_t layer, const AttendArgs& args,
                                  Stream stream) {
  const std::lock_guard lock(impl_->store_mutex);
  const auto found = impl_->steps.find(step);
  if (found == impl_->steps.end()) return UnknownStepError(step);
  if (layer < 0 || layer >= num_layers()) {
    return InvalidArgument("layer is %d, but must be from 0 to %d", layer, num_layers() - 1);
  }
  Impl::OpenStep& open = found->second;
  if (args.append.keys.data == nullptr && !open.written[layer]) {
    return InvalidArgument(
        "append.keys is missing, but this step has not written layer %d; pass its new keys", layer);
  }
  QUIRE_RETURN_IF_ERROR(impl_->store->Attend(step, open.batch, layer, args, stream));
  open.written[layer] = true;
  return absl::OkStatus();
}

absl::Status PagedKvCache::Commit(StepId step, absl::Span<const int32_t> keep_counts) {
  const std::lock_guard store_lock(impl_->store_mutex);
  const auto found = impl_->steps.find(step);
  if (found == impl_->steps.end()) return UnknownStepError(step);
  const std::vector<bool>& written = found->second.written;
  if (const auto missing = std::find(written.begin(), written.end(), false);
      missing != written.end()) {
    return absl::FailedPreconditionError(
        absl::StrFormat("layer %d has not been written in this step; attend in it, or abort",
                        missing - written.begin()));
  }
  const std::lock_guard blocks_lock(impl_->blocks_mutex);
  QUIRE_RETURN_IF_ERROR(impl_->blocks.Commit(step, keep_counts));
  impl_->steps.erase(found);
  return absl::OkStatus();
}

absl::Status PagedKvCache::Abort(StepId step) {
  const std::lock_guard store_lock(impl_->store_mutex);
  const std::lock_guard blocks_lock(impl_->blocks_mutex);
  impl_->steps.erase(step);
  return impl_->blocks.Abort(step);
}

absl::StatusOr<Admission> PagedKvCache::Admit(absl::Span<const TokenId> prompt,
                                              const AdmitOptions& options) {
  const std::lock_guard lock(impl_->blocks_mutex);
  return impl_->blocks.Admit(prompt, options);
}

int32_t PagedKvCache::Lookup(absl::Span<const TokenId> prompt, const PrefixScope& scope) const {
  const std::lock_guard lock(impl_->blocks_mutex);
  return impl_->blocks.Lookup(prompt, scope);
}

absl::StatusOr<SequenceId> PagedKvCache::Fork(SequenceId sequence) {
  const std::lock_guard lock(impl_->blocks_mutex);
  return impl_->blocks.Fork(sequence);
}

absl::Status PagedKvCache::Truncate(SequenceId sequence, int32_t length) {
  const std::lock_guard lock(impl_->blocks_mutex);
  return impl_->blocks.Truncate(sequence, length);
}

absl::Status PagedKvCache::Free(SequenceId sequence) {
  const std::lock_guard lock(impl_->blocks_mutex);
  return impl_->blocks.Free(sequence);
}

absl::StatusOr<int32_t> PagedKvCache::Length(SequenceId sequence) const {
  const std::lock_guard lock(impl_->blocks_mutex);
  return impl_->blocks.Length(sequence);
}

CacheStats PagedKvCache::Stats() const {
  const std::lock_guard lock(impl_->blocks_mutex);
  return impl_->blocks.Stats();
}

}  // namespace quire
