// BlockManager: sequences, the pages that they hold, and the totals.

#include "kv_cache/block_manager.h"

#include <algorithm>
#include <iterator>
#include <limits>
#include <utility>

#include "absl/strings/str_format.h"
#include "kv_cache/cache_options.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace quire {
namespace {

// A sequence handle is a generation above a row.
constexpr int kRowBits = 32;

absl::Status UnknownSequenceError(SequenceId id) {
  return absl::NotFoundError(absl::StrFormat(
      "sequence %d was freed or never admitted; admit it again", static_cast<uint64_t>(id)));
}

}  // namespace

BlockManager::BlockManager(CacheOptions options, Storage storage)
    : options_(std::move(options)),
      storage_(storage),
      page_size_(options_.groups[0].config.page_size),
      namer_(options_.placeholder_ids) {
  for (const LayerGroup& group : options_.groups) {
    pools_.emplace_back(num_groups(), group.num_pages, HostPages(options_));
  }
}

int32_t BlockManager::FirstVisiblePage(int32_t group, int32_t position) const {
  return FirstVisible(options_.groups[group].config, position) / page_size_;
}

// ---- Room ----

absl::Status BlockManager::CheckVacancy() const {
  if (!vacant_rows_.empty() || std::ssize(sequences_) < options_.max_sequences) {
    return absl::OkStatus();
  }
  return absl::ResourceExhaustedError(absl::StrFormat(
      "the cache already holds max_sequences, %d; free one", options_.max_sequences));
}

absl::Status BlockManager::CheckQuota(const PageQuota* quota, int64_t pages) {
  if (quota == nullptr || pages <= quota->limit() - quota->used()) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "%d more pages are needed, but %d of the quota of %d are held; free a sequence", pages,
      quota->used(), quota->limit()));
}

absl::Status BlockManager::CheckAvailable(std::string_view who, int32_t group,
                                          int64_t pages) const {
  const PagePool& pool = pools_[group].device();
  if (pages <= pool.available()) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "%s needs %d more pages in layer group %d, but only %d of %d are not in use; free a sequence "
      "or send fewer tokens",
      who, pages, group, pool.available(), pool.capacity()));
}

// ---- Sequences ----

int32_t BlockManager::RowOf(SequenceId id) const {
  const auto row = static_cast<uint32_t>(id);
  const bool live = id != SequenceId{} && row < sequences_.size() && sequences_[row].id == id;
  return live ? static_cast<int32_t>(row) : -1;
}

absl::StatusOr<int32_t> BlockManager::IdleRow(SequenceId id) const {
  const int32_t row = RowOf(id);
  if (row < 0) return UnknownSequenceError(id);
  if (sequences_[row].in_step) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "sequence %d is in an open step; commit or abort that first", static_cast<uint64_t>(id)));
  }
  return row;
}

int64_t BlockManager::LivePages(const Sequence& sequence) {
  int64_t pages = 0;
  for (const SequenceTable& table : sequence.tables) pages += std::ssize(table.live());
  return pages;
}

Sequence BlockManager::Share(int32_t row) {
  sequences_[row].writable_end = 0;
  Sequence copy = sequences_[row];
  copy.id = {};
  copy.DisownLaterContent();
  for (int32_t group = 0; group < num_groups(); ++group) {
    copy.tables[group].handed_out = 0;
    for (const PageId page : copy.tables[group].live()) pools_[group].Retain(page);
  }
  return copy;
}

SequenceId BlockManager::Insert(Sequence sequence) {
  NotePeak();
  if (vacant_rows_.empty()) {
    vacant_rows_.push_back(static_cast<int32_t>(sequences_.size()));
    sequences_.emplace_back();
  }
  const int32_t row = vacant_rows_.back();
  vacant_rows_.pop_back();
  generation_ = generation_ % std::numeric_limits<uint32_t>::max() + 1;  // Never 0.
  sequence.id = static_cast<SequenceId>(uint64_t{generation_} << kRowBits | row);
  sequences_[row] = std::move(sequence);
  return sequences_[row].id;
}

void BlockManager::Remove(int32_t row) {
  Shorten(sequences_[row], 0);
  sequences_[row] = {};
  vacant_rows_.push_back(row);
}

absl::StatusOr<SequenceId> BlockManager::Fork(SequenceId id) {
  QUIRE_ASSIGN_OR_RETURN(const int32_t row, IdleRow(id));
  const int64_t pages = LivePages(sequences_[row]);
  QUIRE_RETURN_IF_ERROR(CheckVacancy());
  QUIRE_RETURN_IF_ERROR(CheckQuota(sequences_[row].quota.get(), pages));
  Charge(sequences_[row], pages);
  return Insert(Share(row));
}

absl::Status BlockManager::Truncate(SequenceId id, int32_t length) {
  QUIRE_ASSIGN_OR_RETURN(const int32_t row, IdleRow(id));
  Sequence& sequence = sequences_[row];
  if (length < 0 || length > sequence.length) {
    return InvalidArgument("length is %d, but must be from 0 to the sequence's %d", length,
                           sequence.length);
  }
  int32_t shortest = 0;
  for (int32_t group = 0; group < num_groups(); ++group) {
    if (const int32_t first = sequence.tables[group].FirstHeldPosition(page_size_); first > 0) {
      shortest = std::max(shortest, first + options_.groups[group].config.window.left);
    }
  }
  if (length > 0 && length < shortest) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "length is %d, but the pages that its window needs were given up; keep at least %d "
        "tokens, or admit the first %d as a new sequence",
        length, shortest, length));
  }
  Shorten(sequence, length);
  sequence.DisownLaterContent();
  CloseFullPages(sequence, /*named=*/nullptr);  // Those that it reopened have their names.
  return absl::OkStatus();
}

absl::Status BlockManager::Free(SequenceId id) {
  const int32_t row = RowOf(id);
  if (row < 0) return UnknownSequenceError(id);
  sequences_[row].id = {};
  if (!sequences_[row].in_step) Remove(row);
  FinishImaginaryCopies();
  return absl::OkStatus();
}

absl::StatusOr<int32_t> BlockManager::Length(SequenceId id) const {
  const int32_t row = RowOf(id);
  if (row < 0) return UnknownSequenceError(id);
  return sequences_[row].length;
}

// ---- Sequences in transit ----

absl::StatusOr<Sequence> BlockManager::Snapshot(SequenceId id) {
  QUIRE_ASSIGN_OR_RETURN(const int32_t row, IdleRow(id));
  Sequence snapshot = Share(row);
  snapshot.quota = nullptr;
  return snapshot;
}

absl::StatusOr<Sequence> BlockManager::Expect(const Description& description,
                                              const ImportOptions& options) {
  QUIRE_RETURN_IF_ERROR(CheckVacancy());
  Sequence sequence;
  sequence.length = static_cast<int32_t>(description.tokens.size());
  int64_t all_pages = 0;
  sequence.tables.resize(num_groups());
  for (const auto& [group, first_position] : description.groups) {
    const int32_t first_live = FirstVisiblePage(group, sequence.length);
    const int32_t pages = PagesFor(sequence.length, page_size_) - first_live;
    QUIRE_RETURN_IF_ERROR(CheckAvailable("the import", group, pages));
    all_pages += pages;
    sequence.tables[group] = {.pages = std::vector<PageId>(first_live, kNoPage),
                              .first_live = first_live,
                              .first_written = first_position};
  }
  QUIRE_RETURN_IF_ERROR(CheckQuota(options.quota.get(), all_pages));
  sequence.quota = options.quota;
  sequence.origin = std::make_shared<const Origin>(
      namer_.MakeOrigin({options.tenant, description.salt, options.adapter}, description.content));
  sequence.settings = description.settings;
  sequence.shared_end = description.shared_end;
  sequence.tokens.SetRoot(namer_.Root(*sequence.origin, sequence.settings));
  sequence.tokens.Append(description.tokens);
  return sequence;
}

absl::Status BlockManager::Grow(Sequence& sequence, int32_t group, int32_t end) {
  std::vector<PageId>& pages = sequence.tables[group].pages;
  const int64_t more = std::max<int64_t>(PagesFor(end, page_size_) - std::ssize(pages), 0);
  QUIRE_RETURN_IF_ERROR(CheckQuota(sequence.quota.get(), more));
  QUIRE_RETURN_IF_ERROR(CheckAvailable("the import", group, more));
  for (int64_t page = 0; page < more; ++page) pages.push_back(pools_[group].Allocate());
  Charge(sequence, more);
  return absl::OkStatus();
}

absl::StatusOr<SequenceId> BlockManager::Adopt(Sequence& sequence) {
  QUIRE_RETURN_IF_ERROR(CheckVacancy());
  if (sequence.length > 0) namer_.NoteSettings(*sequence.origin, sequence.settings);
  std::vector<NamedPage> named;
  CloseFullPages(sequence, &named);
  Publish(named);
  return Insert(std::exchange(sequence, {}));
}

void BlockManager::Discard(Sequence& sequence) {
  if (!sequence.tables.empty()) Shorten(sequence, 0);
  sequence = {};
}

// ---- Pages ----

void BlockManager::Shorten(Sequence& sequence, int32_t length) {
  const int32_t kept = PagesFor(length, page_size_);
  for (int32_t group = 0; group < num_groups(); ++group) {
    SequenceTable& table = sequence.tables[group];
    for (auto column = static_cast<int32_t>(table.pages.size());
         column > std::max(kept, table.first_live);) {
      ReleasePage(sequence, group, --column);
    }
    table.pages.resize(kept);
    table.first_live = std::min(table.first_live, kept);
    table.handed_out = std::min(table.handed_out, kept);
    table.first_written = std::min(table.first_written, length);
  }
  sequence.length = length;
  sequence.settled &= length > 0;
  sequence.writable_end = 0;
  sequence.tokens.Truncate(length);
}

void BlockManager::ReleaseBehindWindow(Sequence& sequence) {
  for (int32_t group = 0; group < num_groups(); ++group) {
    const int32_t first_visible = FirstVisiblePage(group, sequence.length);
    for (SequenceTable& table = sequence.tables[group]; table.first_live < first_visible;) {
      ReleasePage(sequence, group, table.first_live++);
    }
  }
}

void BlockManager::ReleasePage(const Sequence& sequence, int32_t group, int32_t column) {
  pools_[group].Release(sequence.tables[group].pages[column]);
  Charge(sequence, -1);
}

void BlockManager::Charge(const Sequence& sequence, int64_t pages) {
  if (sequence.quota) sequence.quota->used_.fetch_add(pages, std::memory_order_relaxed);
}

void BlockManager::NotePeak() {
  int64_t in_use = 0;
  for (const TieredPool& pool : pools_) in_use += pool.device().in_use();
  totals_.peak_pages_in_use = std::max(totals_.peak_pages_in_use, in_use);
}

CacheStats BlockManager::Stats() const {
  CacheStats stats = totals_;
  for (const TieredPool& pool : pools_) pool.AddTo(stats);
  stats.sequences = std::ssize(sequences_) - std::ssize(vacant_rows_);
  stats.open_steps = std::ssize(steps_);
  return stats;
}

// ---- Chores ----

Chores BlockManager::TakeChores() {
  Chores chores;
  chores.moves = std::exchange(moves_, {});
  if (options_.host_bytes == 0) return chores;
  chores.tier.number = ++batches_;
  for (TieredPool& pool : pools_) pool.FillBatch(chores.tier);
  return chores;
}

void BlockManager::NoteProgress(const TierProgress& progress) {
  progress_ = progress;
  for (TieredPool& pool : pools_) pool.NoteProgress(progress);
}

void BlockManager::FinishImaginaryCopies() {
  if (storage_ == Storage::kOwned) return;
  const uint64_t batch = TakeChores().tier.number;
  NoteProgress({.saved = batch, .loaded = batch});
}

}  // namespace quire
