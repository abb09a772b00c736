#include "quire/paged_kv_cache.h"

#include <mutex>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/memory/memory.h"
#include "absl/strings/str_format.h"
#include "kv_cache/cache_core.h"
#include "kv_cache/cache_options.h"
#include "kv_cache/step_record.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace quire {
namespace {

// Its lock comes after the store's and before the blocks'. So a step's end waits for that step's
// kernel, and for no other.
struct OpenStep {
  OpenStep(CacheCore& core, const Reservation& reservation)
      : stored{reservation.step, reservation.batch, reservation.awaits_loads},
        record(core.device(), core.pinned(), core.memory().num_layers(),
               static_cast<int32_t>(reservation.batch->rows.size()),
               reservation.needs_settings || core.device().info().kind == DeviceKind::kHost) {}

  const StoredStep stored;
  std::mutex mutex;  // Guards the rest.
  StepRecord record;
  bool ended = false;
};

struct LockedStep {
  std::shared_ptr<OpenStep> step;
  CacheCore::Lock lock;
};

absl::Status CheckLayer(const PageMemory& memory, int32_t layer) {
  if (layer < 0 || layer >= memory.num_layers()) {
    return InvalidArgument("layer is %d, but must be from 0 to %d", layer, memory.num_layers() - 1);
  }
  if (memory.Holds(layer)) return absl::OkStatus();
  return InvalidArgument(
      "layer is %d, which is in no group; if it borrows another layer's keys, name that one",
      layer);
}

}  // namespace

struct PagedKvCache::Impl {
  explicit Impl(std::unique_ptr<CacheCore> made) : core(std::move(made)) {}

  absl::StatusOr<LockedStep> LockStep(StepId id) {
    std::unique_lock steps_lock(steps_mutex);
    const auto found = steps.find(id);
    if (found == steps.end()) return UnknownStepError(id);
    LockedStep locked = {.step = found->second, .lock = {}};
    steps_lock.unlock();
    QUIRE_ASSIGN_OR_RETURN(locked.lock, core->Acquire(locked.step->mutex));
    if (locked.step->ended) return UnknownStepError(id);
    return locked;
  }

  void Forget(OpenStep& step) {
    step.ended = true;
    const std::lock_guard lock(steps_mutex);
    steps.erase(step.stored.id);
  }

  absl::Status Commit(StepId id, const Kept& kept) {
    QUIRE_ASSIGN_OR_RETURN(LockedStep locked, LockStep(id));
    const StepRecord& record = locked.step->record;
    for (int32_t layer = 0; layer < core->memory().num_layers(); ++layer) {
      if (core->memory().Holds(layer) && !record.IsWritten(layer)) {
        return absl::FailedPreconditionError(absl::StrFormat(
            "layer %d has not been written in this step; attend in it, or abort", layer));
      }
    }
    QUIRE_ASSIGN_OR_RETURN(const StepSettings settings, record.Summarise());
    QUIRE_RETURN_IF_ERROR(
        core->WithBlocks([&](BlockManager& blocks) { return blocks.Commit(id, kept, settings); }));
    Forget(*locked.step);
    locked.lock.unlock();
    return core->DoChoresUnlessBusy();
  }

  const std::unique_ptr<CacheCore> core;
  std::mutex steps_mutex;  // No other is taken while it is held.
  absl::flat_hash_map<StepId, std::shared_ptr<OpenStep>> steps;
};

absl::StatusOr<std::unique_ptr<PagedKvCache>> PagedKvCache::Create(AttentionBackend& backend,
                                                                   CacheOptions options) {
  QUIRE_RETURN_IF_ERROR(ValidateCacheOptions(options));
  QUIRE_ASSIGN_OR_RETURN(auto core, CacheCore::Create(backend, std::move(options)));
  return absl::WrapUnique(new PagedKvCache(std::make_unique<Impl>(std::move(core))));
}

PagedKvCache::PagedKvCache(std::unique_ptr<Impl> impl) : impl_(std::move(impl)) {}
PagedKvCache::~PagedKvCache() = default;

const CacheOptions& PagedKvCache::options() const { return impl_->core->options(); }
int32_t PagedKvCache::num_layers() const { return impl_->core->memory().num_layers(); }
const AttentionConfig& PagedKvCache::layer_config(int32_t layer) const {
  return impl_->core->memory().config(layer);
}

absl::StatusOr<StepId> PagedKvCache::BeginStep(absl::Span<const StepEntry> entries, Stream stream) {
  CacheCore& core = *impl_->core;
  QUIRE_ASSIGN_OR_RETURN(const CacheCore::Lock lock, core.LockStore());
  absl::StatusOr<Reservation> reservation;
  absl::Status status =
      core.DoChores(lock, [&](BlockManager& blocks) { reservation = blocks.BeginStep(entries); });
  if (!reservation.ok()) return status.ok() ? reservation.status() : status;
  if (status.ok()) status = core.store(lock).Begin(*reservation, stream);
  if (!status.ok()) {
    core.WithBlocks([&](BlockManager& blocks) { blocks.Cancel(*reservation); });
    return status;
  }
  auto open = std::make_shared<OpenStep>(core, *reservation);
  const std::lock_guard steps_lock(impl_->steps_mutex);
  impl_->steps[reservation->step] = std::move(open);
  return reservation->step;
}

absl::Status PagedKvCache::Attend(StepId step, int32_t layer, const AttendArgs& args,
                                  Stream stream) {
  CacheCore& core = *impl_->core;
  QUIRE_ASSIGN_OR_RETURN(const CacheCore::Lock lock, core.LockStore());
  QUIRE_ASSIGN_OR_RETURN(const LockedStep locked, impl_->LockStep(step));
  QUIRE_RETURN_IF_ERROR(CheckLayer(core.memory(), layer));
  StepRecord& record = locked.step->record;
  const bool writes = args.append.keys.data != nullptr;
  if (!writes && !record.IsWritten(layer)) {
    return InvalidArgument(
        "append.keys is missing, but this step has not written layer %d; pass its new keys", layer);
  }
  QUIRE_RETURN_IF_ERROR(core.store(lock).Attend(locked.step->stored, layer, args, stream));
  return writes ? record.NoteWrite(layer, layer_config(layer), args, stream) : absl::OkStatus();
}

absl::Status PagedKvCache::Commit(StepId step, absl::Span<const int32_t> keep_counts) {
  return impl_->Commit(step, {.counts = keep_counts});
}

absl::Status PagedKvCache::CommitPaths(StepId step,
                                       absl::Span<const absl::Span<const int32_t>> paths) {
  if (paths.empty()) return InvalidArgument("paths is empty; give one for each entry of the step");
  return impl_->Commit(step, {.paths = paths});
}

absl::Status PagedKvCache::Abort(StepId step) {
  QUIRE_ASSIGN_OR_RETURN(const LockedStep locked, impl_->LockStep(step));
  impl_->Forget(*locked.step);
  return impl_->core->WithBlocks([&](BlockManager& blocks) { return blocks.Abort(step); });
}

absl::StatusOr<Admission> PagedKvCache::Admit(absl::Span<const TokenId> prompt,
                                              const AdmitOptions& options) {
  return impl_->core->WithBlocks(
      [&](BlockManager& blocks) { return blocks.Admit(prompt, options); });
}

int32_t PagedKvCache::Lookup(absl::Span<const TokenId> prompt, const PrefixScope& scope,
                             absl::Span<const Content> content) const {
  return impl_->core->WithBlocks(
      [&](BlockManager& blocks) { return blocks.Lookup(prompt, scope, content); });
}

void PagedKvCache::DropPrefixes(std::optional<std::string_view> tenant) {
  impl_->core->WithBlocks([&](BlockManager& blocks) { blocks.DropPrefixes(tenant); });
}

absl::StatusOr<SequenceId> PagedKvCache::Fork(SequenceId sequence) {
  return impl_->core->WithBlocks([&](BlockManager& blocks) { return blocks.Fork(sequence); });
}

absl::Status PagedKvCache::Truncate(SequenceId sequence, int32_t length) {
  return impl_->core->WithBlocks(
      [&](BlockManager& blocks) { return blocks.Truncate(sequence, length); });
}

absl::Status PagedKvCache::Free(SequenceId sequence) {
  CacheCore& core = *impl_->core;
  QUIRE_RETURN_IF_ERROR(
      core.WithBlocks([&](BlockManager& blocks) { return blocks.Free(sequence); }));
  // Its pages may be next in line. The next call on the store repeats a failure.
  if (options().host_bytes > 0) core.DoChoresUnlessBusy().IgnoreError();
  return absl::OkStatus();
}

absl::StatusOr<int32_t> PagedKvCache::Length(SequenceId sequence) const {
  return impl_->core->WithBlocks([&](BlockManager& blocks) { return blocks.Length(sequence); });
}

absl::StatusOr<std::unique_ptr<SequenceExport>> PagedKvCache::Export(SequenceId sequence) {
  return StartExport(*impl_->core, sequence);
}

std::unique_ptr<SequenceImport> PagedKvCache::Import(const ImportOptions& options) {
  return StartImport(*impl_->core, options);
}

absl::Status PagedKvCache::Synchronize() {
  CacheCore& core = *impl_->core;
  QUIRE_ASSIGN_OR_RETURN(const CacheCore::Lock lock, core.LockStore());
  QUIRE_RETURN_IF_ERROR(core.DoChores(lock));
  return core.store(lock).Synchronize();
}

CacheStats PagedKvCache::Stats() const {
  return impl_->core->WithBlocks([](BlockManager& blocks) { return blocks.Stats(); });
}

}  // namespace quire
