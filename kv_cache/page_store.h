// The device's side of PagedKvCache: page contents, page tables and plans.

#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kv_cache/block_manager.h"
#include "kv_cache/page_copier.h"
#include "kv_cache/page_memory.h"
#include "kv_cache/staging_ring.h"
#include "quire/backend.h"
#include "quire/kv_cache_types.h"

namespace quire {

// What the store needs to attend in an open step.
struct StoredStep {
  StepId id = {};
  std::shared_ptr<const StepBatch> batch;
  bool awaits_loads = false;
};

// Carries out what a BlockManager decides. Only memory() and Progress are thread-safe.
//
// All that it computes runs in the order of the calls, whatever their streams. That is why a page,
// a table row or the batch's arrays can be reused at once, while their last reader is still queued.
// The tables stay on the device, so a step sends only the entries that changed.
class PageStore {
 public:
  // REQUIRES: ValidateCacheOptions accepts `options`. Both arguments outlive the store.
  static absl::StatusOr<std::unique_ptr<PageStore>> Create(AttentionBackend& backend,
                                                           const CacheOptions& options);
  PageStore(const PageStore&) = delete;
  PageStore& operator=(const PageStore&) = delete;
  ~PageStore();

  const PageMemory& memory() const { return memory_; }
  TierProgress Progress() const { return copier_->Progress(); }

  // On the latest stream. Pages may be wrong after a failure, so every later call repeats it.
  absl::Status Run(Chores chores);

  // Updates the tables, copies the pages and schedules the batch.
  absl::Status Begin(const Reservation& reservation, Stream stream);

  // Schedules the batch again first, if other work has run since it last was.
  absl::Status Attend(const StoredStep& step, int32_t layer, AttendArgs args, Stream stream);

  // A stream for copies to and from pages, which follows all the work so far.
  absl::StatusOr<Stream> SideStream() { return copier_->SideStream(stream_); }

  absl::Status Synchronize();

 private:
  struct Group {
    Buffer workspace;
    size_t workspace_bytes = 0;
    std::unique_ptr<Plan> plan;
    BatchLimits limits;  // Of `plan`.
  };

  PageStore(AttentionBackend& backend, const CacheOptions& options, PageMemory memory,
            StagingRing staging);

  absl::Status ReserveWorkspace(int32_t group, const BatchLimits& limits);
  absl::Status OrderAfterEarlierWork(Stream stream);
  absl::Status UpdateTables(absl::Span<const TableRun> runs);
  absl::Status CopyOnWrite(absl::Span<const PageCopy> copies, int32_t group);
  absl::Status MoveSlots(std::vector<SlotMove> moves);
  // In every layer of `group`, seen as pages of `page_size`.
  absl::Status CopyPages(int32_t group, int32_t page_size, absl::Span<const int32_t> sources,
                         absl::Span<const int32_t> destinations);
  absl::Status Schedule(StepId step, const StepBatch& batch);
  // Sends the concatenation of `arrays` to `arrays_`.
  absl::Status Upload(absl::Span<const absl::Span<const std::byte>> arrays);
  int32_t TableOffset(int32_t group, int32_t row) const;

  AttentionBackend& backend_;
  Device& device_;
  const CacheOptions& options_;
  const int32_t table_width_;
  const PageMemory memory_;
  std::unique_ptr<PageCopier> copier_;
  StagingRing staging_;
  Buffer tables_;  // int32 [groups, max_sequences, table_width_].
  Buffer arrays_;  // The scheduled step's StepBatch, or a list of pages to copy.
  std::vector<Group> groups_;
  StepId scheduled_ = {};
  Stream stream_;  // Of the latest work.
  std::unique_ptr<Event> handover_;
  absl::Status failed_chore_;
};

}  // namespace quire
