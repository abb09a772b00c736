// The device's side of PagedKvCache: page contents, page tables and plans.

#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kv_cache/block_manager.h"
#include "kv_cache/staging_ring.h"
#include "quire/backend.h"
#include "quire/kv_cache_types.h"

namespace quire {

// Carries out what a BlockManager decides. Not thread-safe.
//
// All of its work runs in the order of the calls, whatever their streams. That is why a page, a
// table row or the batch's arrays can be reused at once, while their last reader is still queued.
// The tables stay on the device, so a step sends only the entries that changed.
class PageStore {
 public:
  // REQUIRES: ValidateCacheOptions accepts `options`. Both arguments outlive the store.
  static absl::StatusOr<std::unique_ptr<PageStore>> Create(AttentionBackend& backend,
                                                           const CacheOptions& options);
  PageStore(const PageStore&) = delete;
  PageStore& operator=(const PageStore&) = delete;
  ~PageStore();

  int32_t num_layers() const { return static_cast<int32_t>(layers_.size()); }
  const AttentionConfig& config(int32_t layer) const {
    return options_.groups[layers_[layer].group].config;
  }

  // Updates the tables, copies the pages and schedules the batch.
  absl::Status Begin(const Reservation& reservation, Stream stream);

  // Schedules `batch` again first, if another step has run since it last was.
  absl::Status Attend(StepId step, const StepBatch& batch, int32_t layer, AttendArgs args,
                      Stream stream);

 private:
  struct Group {
    Buffer pages;
    Buffer workspace;
    size_t workspace_bytes = 0;
    std::unique_ptr<Plan> plan;
    BatchLimits limits;  // Of `plan`.
  };

  struct Layer {
    int32_t group = 0;
    KvCache cache;
  };

  PageStore(AttentionBackend& backend, const CacheOptions& options, StagingRing staging);

  absl::Status AllocatePages(int32_t group);
  absl::Status ReserveWorkspace(int32_t group, const BatchLimits& limits);
  absl::Status OrderAfterEarlierWork(Stream stream);
  absl::Status UpdateTables(absl::Span<const TableRun> runs);
  absl::Status CopyPages(absl::Span<const PageCopy> copies, int32_t group);
  absl::Status Schedule(StepId step, const StepBatch& batch);
  // Sends the concatenation of `arrays` to `arrays_`.
  absl::Status Upload(absl::Span<const absl::Span<const int32_t>> arrays);
  int32_t TableOffset(int32_t group, int32_t row) const;

  AttentionBackend& backend_;
  Device& device_;
  const CacheOptions& options_;
  const int32_t table_width_;
  StagingRing staging_;
  Buffer tables_;  // int32 [groups, max_sequences, table_width_].
  Buffer arrays_;  // The scheduled step's StepBatch, or a list of pages to copy.
  std::vector<Group> groups_;
  std::vector<Layer> layers_;
  StepId scheduled_ = {};
  Stream stream_;  // Of the latest work.
  std::unique_ptr<Event> handover_;
};

}  // namespace quire
