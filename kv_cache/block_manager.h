// Which sequence holds which page: the bookkeeping of PagedKvCache, with no device in it.

#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "absl/container/flat_hash_map.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "kv_cache/export_format.h"
#include "kv_cache/page_namer.h"
#include "kv_cache/sequence.h"
#include "kv_cache/tiered_pool.h"
#include "quire/kv_cache_types.h"

namespace quire {

// A step's sequences as attention takes them. A sequence keeps one row in every group's table.
struct StepBatch {
  std::vector<int32_t> q_offsets;
  std::vector<int32_t> kv_lens;
  std::vector<int32_t> rows;
  std::vector<uint64_t> tree_mask;  // Empty without a tree.
  std::vector<std::vector<int32_t>>
      key_ranges;  // Each group's KeyRangesOf, unless none can have any.
};

// Table entries that have changed since they were last handed out.
struct TableRun {
  int32_t group = 0;
  int32_t row = 0;
  int32_t column = 0;
  absl::Span<const PageId> pages;  // Valid until the step ends.
};

struct PageCopy {
  int32_t group = 0;
  int32_t row = 0;
  PageId source = kNoPage;
  PageId destination = kNoPage;
};

// What the owner of the storage must carry out before the step's first layer.
struct Reservation {
  StepId step = {};
  std::shared_ptr<const StepBatch> batch;
  std::vector<TableRun> table_runs;
  std::vector<PageCopy> copies;
  bool awaits_loads = false;    // Some of its pages are still being written from the host tier.
  bool needs_settings = false;  // Commit must be told of the arrays too.
};

// An accepted draft on its way to its position. A slot is page * page_size + offset.
struct SlotMove {
  int32_t round = 0;  // Lower rounds go first.
  int32_t group = 0;
  int32_t source = 0;
  int32_t destination = 0;
};

// Work that calls without a stream have left for the owner of the storage: first the moves, and
// then the tier's copies.
struct Chores {
  std::vector<SlotMove> moves;
  TierBatch tier;
};

// Which of its new tokens each entry of a step keeps. One of the two, or neither for all.
struct Kept {
  absl::Span<const int32_t> counts = {};
  absl::Span<const absl::Span<const int32_t>> paths = {};
};

// The Settings of a step's entries.
struct StepSettings {
  uint64_t numbers = 0;
  // One for all entries, or one for each, or none if they were not read.
  std::vector<uint64_t> arrays = {};
};

// Its calls mean what PagedKvCache's do. Not thread-safe.
//
// Invariants:
//   - A sequence holds one reference to each of its live pages, and a step one to the source of
//     each of its copies, so that Abort needs no allocation.
//   - A page is written only while it has one reference and is not published, so no sequence reads
//     a slot that another appends to.
//   - A published page is full, and all of its tokens were committed.
class BlockManager {
 public:
  enum class Storage : uint8_t {
    kNone,  // Pages have no contents, and the tier's copies finish at once.
    // Its owner carries out TakeChores before it writes to pages that a later call has given it,
    // and reports the progress.
    kOwned,
  };

  // REQUIRES: ValidateCacheOptions accepts `options`.
  explicit BlockManager(CacheOptions options, Storage storage = Storage::kNone);
  BlockManager(const BlockManager&) = delete;
  BlockManager& operator=(const BlockManager&) = delete;

  const CacheOptions& options() const { return options_; }

  absl::StatusOr<Admission> Admit(absl::Span<const TokenId> prompt, const AdmitOptions& options);
  int32_t Lookup(absl::Span<const TokenId> prompt, const PrefixScope& scope,
                 absl::Span<const Content> content = {}) const;
  void DropPrefixes(std::optional<std::string_view> tenant);
  absl::StatusOr<SequenceId> Fork(SequenceId id);
  absl::Status Truncate(SequenceId id, int32_t length);
  absl::Status Free(SequenceId id);
  absl::StatusOr<int32_t> Length(SequenceId id) const;
  CacheStats Stats() const;

  // REQUIRES: with Storage::kOwned, no chore is left to take.
  absl::StatusOr<Reservation> BeginStep(absl::Span<const StepEntry> entries);
  absl::Status Commit(StepId step, const Kept& kept, const StepSettings& settings = {});
  absl::Status Abort(StepId step);
  // Aborts a step whose reservation could not be carried out, so its table runs are still due.
  void Cancel(const Reservation& reservation);

  Chores TakeChores();
  void NoteProgress(const TierProgress& progress);

  // A sequence in transit has no row, and holds its pages until Discard or Adopt.
  //
  // A copy of the sequence for an export, outside its quota.
  absl::StatusOr<Sequence> Snapshot(SequenceId id);
  // The sequence that an import will fill, as yet with no page, if there is room for it now.
  // REQUIRES: DecodeDescription gave `description`.
  absl::StatusOr<Sequence> Expect(const Description& description, const ImportOptions& options);
  // Gives `sequence` its pages in `group` up to position `end`.
  absl::Status Grow(Sequence& sequence, int32_t group, int32_t end);
  // Takes over a sequence that has all its pages, and publishes them.
  absl::StatusOr<SequenceId> Adopt(Sequence& sequence);
  void Discard(Sequence& sequence);

 private:
  struct OpenStep {
    std::shared_ptr<const StepBatch> batch;
    std::vector<PageCopy> copies;
  };

  struct NamedPage {
    int32_t group = 0;
    PageId page = kNoPage;
    Digest digest;
  };

  // The longest prefix whose visible pages every group still has.
  struct Match {
    std::vector<Digest> names;  // Element n stands for its first n pages.
    int32_t pages = 0;
    int32_t device_pages = 0;  // The same without the host tier.
  };

  int32_t num_groups() const { return static_cast<int32_t>(pools_.size()); }
  // The first page that a query at `position` or later can see.
  int32_t FirstVisiblePage(int32_t group, int32_t position) const;

  // block_prefixes.cc
  Match MatchPrefix(absl::Span<const TokenId> prompt, const Origin& origin) const;
  absl::Status CheckRoomForMatch(const Sequence& sequence) const;
  void HoldMatch(const Match& match, Sequence& sequence);
  // Closes the open tokens that fill pages, and appends those pages to `named` if it is given.
  void CloseFullPages(Sequence& sequence, std::vector<NamedPage>* named);
  void Publish(absl::Span<const NamedPage> named);

  // block_manager.cc
  // The row of a live sequence, or -1.
  int32_t RowOf(SequenceId id) const;
  absl::StatusOr<int32_t> IdleRow(SequenceId id) const;
  absl::Status CheckVacancy() const;
  static absl::Status CheckQuota(const PageQuota* quota, int64_t pages);
  absl::Status CheckAvailable(std::string_view who, int32_t group, int64_t pages) const;
  static int64_t LivePages(const Sequence& sequence);
  // A second holder of the pages in `row`, which it has not charged to any quota.
  Sequence Share(int32_t row);
  // Gives a row to a sequence that holds its pages. REQUIRES: CheckVacancy succeeds.
  SequenceId Insert(Sequence sequence);
  void Remove(int32_t row);
  // Sets the committed length, and gives up the tokens and pages beyond it, tail first.
  void Shorten(Sequence& sequence, int32_t length);
  void ReleaseBehindWindow(Sequence& sequence);
  void ReleasePage(const Sequence& sequence, int32_t group, int32_t column);
  static void Charge(const Sequence& sequence, int64_t pages);
  void NotePeak();
  void FinishImaginaryCopies();

  // block_steps.cc
  absl::Status CheckEntries(absl::Span<const StepEntry> entries);
  absl::Status CheckRoom(absl::Span<const StepEntry> entries) const;
  bool MustCopyLastPage(const Sequence& sequence, int32_t group) const;
  void Reserve(int32_t row, int32_t group, Reservation& reservation);
  absl::Status CheckSettings(const StepBatch& batch, const StepSettings& settings);
  void ApplySettings(Sequence& sequence, const Settings& settings);
  // Moves the tokens of `path` to the front of the sequence's new ones.
  void GatherPath(Sequence& sequence, absl::Span<const int32_t> path);
  void EndStep(StepId step);

  const CacheOptions options_;
  const Storage storage_;
  const int32_t page_size_;
  PageNamer namer_;
  std::vector<TieredPool> pools_;
  std::vector<Sequence> sequences_;  // By row.
  std::vector<int32_t> vacant_rows_;
  absl::flat_hash_map<StepId, OpenStep> steps_;
  std::vector<SlotMove> moves_;
  uint64_t batches_ = 0;
  TierProgress progress_;
  uint32_t generation_ = 0;
  uint64_t attempts_ = 0;
  CacheStats totals_;  // Only the counters that the pools do not keep.
};

absl::Status UnknownStepError(StepId step);

}  // namespace quire
