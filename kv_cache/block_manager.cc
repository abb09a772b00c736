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

absl::Status CheckQuota(const PageQuota* quota, int64_t pages) {
  if (quota == nullptr || pages <= quota->limit() - quota->used()) return absl::OkStatus();
  return absl::ResourceExhaustedError(absl::StrFormat(
      "%d more pages are needed, but %d of the quota of %d are held; free a sequence", pages,
      quota->used(), quota->limit()));
}

}  // namespace

absl::Status UnknownStepError(StepId step) {
  return absl::NotFoundError(absl::StrFormat("step %d has ended or never began; begin a new one",
                                             static_cast<uint64_t>(step)));
}

BlockManager::BlockManager(CacheOptions options)
    : options_(std::move(options)), page_size_(options_.groups[0].config.page_size) {
  for (const LayerGroup& group : options_.groups) pools_.emplace_back(group.num_pages);
}

// ---- Prefixes ----

int32_t BlockManager::FirstVisiblePage(int32_t group, int32_t position) const {
  const int32_t left = options_.groups[group].config.window.left;
  return left < 0 ? 0 : std::max(position - left, 0) / page_size_;
}

std::vector<Digest> BlockManager::MatchPrefix(absl::Span<const TokenId> prompt,
                                              const PrefixScope& scope) const {
  std::vector<Digest> digests = {hasher_.Root(scope)};
  if (!options_.share_prefixes) return digests;
  const auto usable = static_cast<int32_t>(
      std::clamp<int64_t>(std::ssize(prompt) - 1, 0, options_.max_sequence_length));
  absl::InlinedVector<int32_t, 2> unbroken_from(num_groups(), 0);
  int32_t best = 0;
  bool can_recover = true;  // A gap matters only until the window has passed it.
  for (int32_t pages = 1; pages <= usable / page_size_ && can_recover; ++pages) {
    const int32_t end = pages * page_size_;
    digests.push_back(hasher_.Extend(digests.back(), prompt.subspan(end - page_size_, page_size_)));
    bool complete = true;
    for (int32_t group = 0; group < num_groups(); ++group) {
      if (pools_[group].Find(digests.back()) == kNoPage) unbroken_from[group] = pages;
      // A window of one key needs no page, but a prefix that nobody computed is not a hit.
      complete &= unbroken_from[group] <= std::min(FirstVisiblePage(group, end), pages - 1);
      can_recover &= unbroken_from[group] <= FirstVisiblePage(group, usable);
    }
    if (complete) best = pages;
  }
  digests.resize(best + 1);
  return digests;
}

int32_t BlockManager::Lookup(absl::Span<const TokenId> prompt, const PrefixScope& scope) const {
  return static_cast<int32_t>(MatchPrefix(prompt, scope).size() - 1) * page_size_;
}

void BlockManager::CloseFullPages(Sequence& sequence, std::vector<NamedPage>* named) {
  const absl::Span<const TokenId> open = sequence.tokens.open();
  if (std::ssize(open) < page_size_) return;
  const int32_t count = static_cast<int32_t>(open.size()) / page_size_ * page_size_;
  Digest digest = sequence.tokens.digest();
  for (int32_t first = 0; options_.share_prefixes && first < count; first += page_size_) {
    digest = hasher_.Extend(digest, open.subspan(first, page_size_));
    const int32_t column = (sequence.tokens.closed() + first) / page_size_;
    for (int32_t group = 0; named != nullptr && group < num_groups(); ++group) {
      named->push_back({group, sequence.tables[group].pages[column], digest});
      pools_[group].Prefetch(named->back().page, digest);
    }
  }
  sequence.tokens.Close(count, digest);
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

absl::StatusOr<SequenceId> BlockManager::Insert(Sequence sequence) {
  if (vacant_rows_.empty() && std::ssize(sequences_) == options_.max_sequences) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the cache already holds max_sequences, %d; free one", options_.max_sequences));
  }
  int64_t held = 0;
  for (const Table& table : sequence.tables) held += std::ssize(table.pages) - table.first_live;
  QUIRE_RETURN_IF_ERROR(CheckQuota(sequence.quota.get(), held));

  Charge(sequence, held);
  for (int32_t group = 0; group < num_groups(); ++group) {
    Table& table = sequence.tables[group];
    table.handed_out = 0;
    for (const PageId page : absl::MakeSpan(table.pages).subspan(table.first_live)) {
      pools_[group].Retain(page);
    }
  }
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

absl::StatusOr<Admission> BlockManager::Admit(absl::Span<const TokenId> prompt,
                                              const AdmitOptions& options) {
  if (std::ssize(prompt) > options_.max_sequence_length) {
    return InvalidArgument("prompt has %d tokens, but max_sequence_length is %d; shorten it",
                           prompt.size(), options_.max_sequence_length);
  }
  const std::vector<Digest> digests = MatchPrefix(prompt, options.scope);
  const int32_t pages = static_cast<int32_t>(digests.size()) - 1;
  const int32_t length = pages * page_size_;
  Sequence sequence = {
      .length = length, .tokens = TokenHistory(digests.front()), .quota = options.quota};
  sequence.tokens.Append(prompt.first(length));
  sequence.tokens.Close(length, digests.back());
  for (int32_t group = 0; group < num_groups(); ++group) {
    Table table = {.pages = std::vector<PageId>(pages, kNoPage),
                   .first_live = FirstVisiblePage(group, length)};
    for (int32_t column = table.first_live; column < pages; ++column) {
      table.pages[column] = pools_[group].Find(digests[column + 1]);
    }
    sequence.tables.push_back(std::move(table));
  }
  QUIRE_ASSIGN_OR_RETURN(const SequenceId id, Insert(std::move(sequence)));
  totals_.admitted_tokens += std::ssize(prompt);
  totals_.cached_tokens += length;
  return Admission{.sequence = id, .cached_tokens = length};
}

absl::StatusOr<SequenceId> BlockManager::Fork(SequenceId id) {
  QUIRE_ASSIGN_OR_RETURN(const int32_t row, IdleRow(id));
  sequences_[row].writable_end = 0;
  return Insert(sequences_[row]);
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
    if (const int32_t first_live = sequence.tables[group].first_live; first_live > 0) {
      shortest =
          std::max(shortest, first_live * page_size_ + options_.groups[group].config.window.left);
    }
  }
  if (length > 0 && length < shortest) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "length is %d, but the pages that its window needs were given up; keep at least %d "
        "tokens, or admit the first %d as a new sequence",
        length, shortest, length));
  }
  Shorten(sequence, length);
  CloseFullPages(sequence, /*named=*/nullptr);  // Those that it reopened have their names.
  return absl::OkStatus();
}

absl::Status BlockManager::Free(SequenceId id) {
  const int32_t row = RowOf(id);
  if (row < 0) return UnknownSequenceError(id);
  sequences_[row].id = {};
  if (!sequences_[row].in_step) Remove(row);
  return absl::OkStatus();
}

absl::StatusOr<int32_t> BlockManager::Length(SequenceId id) const {
  const int32_t row = RowOf(id);
  if (row < 0) return UnknownSequenceError(id);
  return sequences_[row].length;
}

// ---- Steps ----

absl::Status BlockManager::CheckEntries(absl::Span<const StepEntry> entries) {
  if (entries.empty()) return absl::InvalidArgumentError("entries is empty; give at least one");
  ++attempts_;
  int64_t total = 0;
  for (size_t index = 0; index < entries.size(); ++index) {
    const auto blame = [index](const absl::Status& status) {
      return absl::Status(status.code(),
                          absl::StrFormat("entries[%d].%s", index, status.message()));
    };
    const absl::StatusOr<int32_t> row = IdleRow(entries[index].sequence);
    if (!row.ok()) return blame(row.status());
    Sequence& sequence = sequences_[*row];
    if (std::exchange(sequence.last_attempt, attempts_) == attempts_) {
      return blame(absl::InvalidArgumentError("sequence is in an earlier entry; join the two"));
    }
    const int64_t count = std::ssize(entries[index].tokens);
    if (count == 0) return blame(absl::InvalidArgumentError("tokens is empty; drop the entry"));
    if (count > options_.max_sequence_length - sequence.length) {
      return blame(
          InvalidArgument("tokens adds %d to a length of %d, but max_sequence_length is %d", count,
                          sequence.length, options_.max_sequence_length));
    }
    total += count;
    if (sequence.length + count >= sequence.writable_end) {  // It will fill a page or start one.
      for (const Table& table : sequence.tables) {
        __builtin_prefetch(table.pages.data() + table.pages.size());
      }
    }
  }
  if (total > options_.max_step_tokens) {
    return InvalidArgument("entries have %d tokens, but max_step_tokens is %d; split the step",
                           total, options_.max_step_tokens);
  }
  return absl::OkStatus();
}

bool BlockManager::MustCopyLastPage(const Sequence& sequence, int32_t group) const {
  return sequence.length % page_size_ > 0 &&
         pools_[group].IsShared(sequence.tables[group].pages.back());
}

absl::Status BlockManager::CheckRoom(absl::Span<const StepEntry> entries) const {
  if (std::ssize(steps_) == options_.max_open_steps) {
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the cache already has max_open_steps, %d; commit or abort one", options_.max_open_steps));
  }
  absl::InlinedVector<int64_t, 2> by_group(num_groups(), 0);
  absl::flat_hash_map<const PageQuota*, int64_t> by_quota;
  for (const StepEntry& entry : entries) {
    const Sequence& sequence = sequences_[RowOf(entry.sequence)];
    if (sequence.length + std::ssize(entry.tokens) <= sequence.writable_end) continue;
    const int32_t pages =
        PagesFor(sequence.length + static_cast<int32_t>(entry.tokens.size()), page_size_);
    for (int32_t group = 0; group < num_groups(); ++group) {
      const int64_t needed = pages - std::ssize(sequence.tables[group].pages) +
                             (MustCopyLastPage(sequence, group) ? 1 : 0);
      by_group[group] += needed;
      if (needed > 0 && sequence.quota) by_quota[sequence.quota.get()] += needed;
    }
  }
  for (const auto& [quota, pages] : by_quota) QUIRE_RETURN_IF_ERROR(CheckQuota(quota, pages));
  for (int32_t group = 0; group < num_groups(); ++group) {
    if (by_group[group] > pools_[group].available()) {
      return absl::ResourceExhaustedError(absl::StrFormat(
          "the step needs %d more pages in layer group %d, but only %d of %d are not in use; "
          "free a sequence or send fewer tokens",
          by_group[group], group, pools_[group].available(), options_.groups[group].num_pages));
    }
  }
  return absl::OkStatus();
}

void BlockManager::Reserve(int32_t row, int32_t group, Reservation& reservation) {
  Sequence& sequence = sequences_[row];
  Table& table = sequence.tables[group];
  PagePool& pool = pools_[group];
  const auto held = static_cast<int32_t>(table.pages.size());
  if (MustCopyLastPage(sequence, group)) {
    const PageId source = std::exchange(table.pages.back(), pool.Allocate());
    reservation.copies.push_back({group, row, source, table.pages.back()});
    table.handed_out = std::min(table.handed_out, held - 1);
    Charge(sequence, 1);
  } else if (sequence.length % page_size_ > 0) {
    pool.Unpublish(table.pages.back());  // It was full before a truncation.
  }
  const int32_t pages = PagesFor(sequence.end(), page_size_);
  for (int32_t column = held; column < pages; ++column) table.pages.push_back(pool.Allocate());
  if (pages > held) Charge(sequence, pages - held);

  if (const int32_t from = std::max(table.handed_out, table.first_live); from < pages) {
    reservation.table_runs.push_back({group, row, from, absl::MakeSpan(table.pages).subspan(from)});
    table.handed_out = pages;
  }
}

absl::StatusOr<Reservation> BlockManager::BeginStep(absl::Span<const StepEntry> entries) {
  QUIRE_RETURN_IF_ERROR(CheckEntries(entries));
  QUIRE_RETURN_IF_ERROR(CheckRoom(entries));

  Reservation reservation = {.step = static_cast<StepId>(attempts_)};
  StepBatch& batch = reservation.batch;
  batch.q_offsets.resize(entries.size() + 1);
  batch.kv_lens.resize(entries.size());
  batch.rows.resize(entries.size());
  for (size_t index = 0; index < entries.size(); ++index) {
    const absl::Span<const TokenId> tokens = entries[index].tokens;
    const int32_t row = RowOf(entries[index].sequence);
    Sequence& sequence = sequences_[row];
    sequence.in_step = true;
    sequence.tokens.Append(tokens);
    if (sequence.end() > sequence.writable_end) {
      for (int32_t group = 0; group < num_groups(); ++group) Reserve(row, group, reservation);
      sequence.writable_end = std::ssize(sequence.tables[0].pages) * page_size_;
    }
    batch.q_offsets[index + 1] = batch.q_offsets[index] + static_cast<int32_t>(tokens.size());
    batch.kv_lens[index] = sequence.end();
    batch.rows[index] = row;
  }
  totals_.copied_pages += std::ssize(reservation.copies);
  NotePeak();
  steps_[reservation.step] = {.rows = batch.rows, .copies = reservation.copies};
  return reservation;
}

absl::Status BlockManager::Commit(StepId step, absl::Span<const int32_t> keep_counts) {
  const auto found = steps_.find(step);
  if (found == steps_.end()) return UnknownStepError(step);
  const OpenStep& open = found->second;
  if (!keep_counts.empty() && keep_counts.size() != open.rows.size()) {
    return InvalidArgument("keep_counts has %d values, but the step has %d entries; give one each",
                           keep_counts.size(), open.rows.size());
  }
  for (size_t index = 0; index < keep_counts.size(); ++index) {
    const Sequence& sequence = sequences_[open.rows[index]];
    const int64_t added = sequence.end() - sequence.length;
    if (keep_counts[index] < 0 || keep_counts[index] > added) {
      return InvalidArgument("keep_counts[%d] is %d, but must be from 0 to the entry's %d tokens",
                             index, keep_counts[index], added);
    }
  }

  for (const PageCopy& copy : open.copies) {
    pools_[copy.group].Release(copy.source);
    Charge(sequences_[copy.row], -1);
  }
  // Publishing waits for the second pass, so that the index's cache misses overlap.
  std::vector<NamedPage> named;
  for (size_t index = 0; index < open.rows.size(); ++index) {
    Sequence& sequence = sequences_[open.rows[index]];
    const int32_t before = std::exchange(sequence.length, sequence.end());
    if (!keep_counts.empty()) Shorten(sequence, before + keep_counts[index]);
    CloseFullPages(sequence, &named);
  }
  for (const auto& [group, page, digest] : named) pools_[group].Publish(page, digest);
  for (const int32_t row : open.rows) ReleaseBehindWindow(sequences_[row]);
  EndStep(open);
  steps_.erase(found);
  return absl::OkStatus();
}

absl::Status BlockManager::Abort(StepId step) {
  const auto found = steps_.find(step);
  if (found == steps_.end()) return UnknownStepError(step);
  const OpenStep& open = found->second;
  for (const int32_t row : open.rows) Shorten(sequences_[row], sequences_[row].length);
  for (const PageCopy& copy : open.copies) {
    Table& table = sequences_[copy.row].tables[copy.group];
    pools_[copy.group].Release(std::exchange(table.pages.back(), copy.source));
    table.handed_out = std::min(table.handed_out, static_cast<int32_t>(table.pages.size()) - 1);
    Charge(sequences_[copy.row], -1);
  }
  EndStep(open);
  steps_.erase(found);
  return absl::OkStatus();
}

void BlockManager::Cancel(const Reservation& reservation) {
  for (const TableRun& run : reservation.table_runs) {
    sequences_[run.row].tables[run.group].handed_out = run.column;
  }
  Abort(reservation.step).IgnoreError();  // The step is open, so this cannot fail.
}

void BlockManager::EndStep(const OpenStep& step) {
  for (const int32_t row : step.rows) {
    sequences_[row].in_step = false;
    if (sequences_[row].id == SequenceId{}) Remove(row);
  }
}

// ---- Pages ----

void BlockManager::Shorten(Sequence& sequence, int32_t length) {
  const int32_t kept = PagesFor(length, page_size_);
  for (int32_t group = 0; group < num_groups(); ++group) {
    Table& table = sequence.tables[group];
    for (auto column = static_cast<int32_t>(table.pages.size());
         column > std::max(kept, table.first_live);) {
      ReleasePage(sequence, group, --column);
    }
    table.pages.resize(kept);
    table.first_live = std::min(table.first_live, kept);
    table.handed_out = std::min(table.handed_out, kept);
  }
  sequence.length = length;
  sequence.writable_end = 0;
  sequence.tokens.Truncate(length);
}

void BlockManager::ReleaseBehindWindow(Sequence& sequence) {
  for (int32_t group = 0; group < num_groups(); ++group) {
    const int32_t first_visible = FirstVisiblePage(group, sequence.length);
    for (Table& table = sequence.tables[group]; table.first_live < first_visible;) {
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
  for (const PagePool& pool : pools_) in_use += pool.in_use();
  totals_.peak_pages_in_use = std::max(totals_.peak_pages_in_use, in_use);
}

CacheStats BlockManager::Stats() const {
  CacheStats stats = totals_;
  for (const PagePool& pool : pools_) {
    const PageCounts& counts = stats.groups.emplace_back(pool.counts());
    stats.pages.total += counts.total;
    stats.pages.in_use += counts.in_use;
    stats.pages.cached += counts.cached;
    stats.pages.free += counts.free;
    stats.evicted_pages += pool.evictions();
  }
  stats.sequences = std::ssize(sequences_) - std::ssize(vacant_rows_);
  stats.open_steps = std::ssize(steps_);
  return stats;
}

}  // namespace quire
