// BlockManager: steps, from their reservation to their end.

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "absl/strings/str_format.h"
#include "kv_cache/block_manager.h"
#include "kv_cache/cache_options.h"
#include "kv_cache/draft_tree.h"
#include "kv_cache/step_ranges.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace quire {
namespace {

absl::Status CheckOneEach(const char* field, size_t values, size_t entries) {
  if (values == 0 || values == entries) return absl::OkStatus();
  return InvalidArgument("%s has %d values, but the step has %d entries; give one each", field,
                         values, entries);
}

absl::Status CheckKept(const StepBatch& batch, const Kept& kept) {
  QUIRE_RETURN_IF_ERROR(CheckOneEach("keep_counts", kept.counts.size(), batch.rows.size()));
  QUIRE_RETURN_IF_ERROR(CheckOneEach("paths", kept.paths.size(), batch.rows.size()));
  if (kept.counts.empty() && kept.paths.empty() && batch.tree_mask.empty()) return absl::OkStatus();
  for (size_t index = 0; index < batch.rows.size(); ++index) {
    const int32_t tokens = batch.q_offsets[index + 1] - batch.q_offsets[index];
    absl::Span<const uint64_t> mask = batch.tree_mask;
    if (!mask.empty()) mask = mask.subspan(batch.q_offsets[index], tokens);
    const int32_t count = kept.counts.empty() ? tokens : kept.counts[index];
    QUIRE_RETURN_IF_ERROR(kept.paths.empty() ? CheckKeepCount(index, count, mask, tokens)
                                             : CheckPath(index, kept.paths[index], mask, tokens));
  }
  return absl::OkStatus();
}

// Arrays that were not read count as unchanged.
Settings SettingsOf(const StepSettings& step, size_t entry, const Sequence& sequence) {
  if (step.arrays.empty()) return {step.numbers, sequence.settings.arrays};
  return {step.numbers, step.arrays[step.arrays.size() == 1 ? 0 : entry]};
}

}  // namespace

absl::Status UnknownStepError(StepId step) {
  return absl::NotFoundError(absl::StrFormat("step %d has ended or never began; begin a new one",
                                             static_cast<uint64_t>(step)));
}

// ---- Beginning ----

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
    if (!entries[index].spans.empty()) {
      const absl::Status spans = CheckSpans(options_, entries[index], sequence.length);
      if (!spans.ok()) return blame(spans);
    }
    total += count;
    if (sequence.length + count >= sequence.writable_end) {  // It will fill a page or start one.
      for (const SequenceTable& table : sequence.tables) {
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
         pools_[group].device().IsShared(sequence.tables[group].pages.back());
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
    QUIRE_RETURN_IF_ERROR(CheckAvailable("the step", group, by_group[group]));
  }
  return absl::OkStatus();
}

void BlockManager::Reserve(int32_t row, int32_t group, Reservation& reservation) {
  Sequence& sequence = sequences_[row];
  SequenceTable& table = sequence.tables[group];
  TieredPool& pool = pools_[group];
  const auto allocate = [&] {
    const PageId page = pool.Allocate();
    sequence.last_load = std::max(sequence.last_load, pool.LastLoad(page));
    return page;
  };
  const auto held = static_cast<int32_t>(table.pages.size());
  if (MustCopyLastPage(sequence, group)) {
    const PageId source = std::exchange(table.pages.back(), allocate());
    reservation.copies.push_back({group, row, source, table.pages.back()});
    table.handed_out = std::min(table.handed_out, held - 1);
    Charge(sequence, 1);
  } else if (sequence.length % page_size_ > 0) {
    pool.Unpublish(table.pages.back());  // It was full before a truncation.
  }
  const int32_t pages = PagesFor(sequence.end(), page_size_);
  for (int32_t column = held; column < pages; ++column) table.pages.push_back(allocate());
  if (pages > held) Charge(sequence, pages - held);

  if (const int32_t from = std::max(table.handed_out, table.first_live); from < pages) {
    reservation.table_runs.push_back({group, row, from, absl::MakeSpan(table.pages).subspan(from)});
    table.handed_out = pages;
  }
}

absl::StatusOr<Reservation> BlockManager::BeginStep(absl::Span<const StepEntry> entries) {
  const auto batch = std::make_shared<StepBatch>();
  QUIRE_RETURN_IF_ERROR(CheckEntries(entries));
  QUIRE_ASSIGN_OR_RETURN(batch->tree_mask, JoinTreeMasks(entries));
  if (!batch->tree_mask.empty()) QUIRE_RETURN_IF_ERROR(CheckTreeWithoutRanges(options_, entries));
  QUIRE_RETURN_IF_ERROR(CheckRoom(entries));

  Reservation reservation;
  reservation.step = static_cast<StepId>(attempts_);
  reservation.batch = batch;
  batch->q_offsets.resize(entries.size() + 1);
  batch->kv_lens.resize(entries.size());
  batch->rows.resize(entries.size());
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
    reservation.awaits_loads |= sequence.last_load > progress_.loaded;
    reservation.needs_settings |= !sequence.settled;
    batch->q_offsets[index + 1] = batch->q_offsets[index] + static_cast<int32_t>(tokens.size());
    batch->kv_lens[index] = sequence.end();
    batch->rows[index] = row;
  }
  if (std::ranges::any_of(options_.groups, MayHaveRanges)) {
    for (const LayerGroup& group : options_.groups) {
      batch->key_ranges.push_back(KeyRangesOf(group, entries, batch->kv_lens));
    }
  }
  totals_.copied_pages += std::ssize(reservation.copies);
  NotePeak();
  steps_[reservation.step] = {.batch = batch, .copies = reservation.copies};
  return reservation;
}

// ---- Ending ----

absl::Status BlockManager::CheckSettings(const StepBatch& batch, const StepSettings& settings) {
  absl::Status status;
  for (size_t index = 0; index < batch.rows.size(); ++index) {
    const Sequence& sequence = sequences_[batch.rows[index]];
    if (sequence.settled || sequence.length == 0) continue;
    const Settings used = SettingsOf(settings, index, sequence);
    if (used == sequence.settings) continue;
    namer_.NoteSettings(*sequence.origin, used);  // So that the remedy works.
    status.Update(absl::FailedPreconditionError(absl::StrFormat(
        "entry %d continues %d found or imported tokens that were computed with another %s, so its "
        "outputs are wrong; abort, free it and admit its prompt again",
        index, sequence.length,
        used.numbers != sequence.settings.numbers ? "scale or soft cap"
                                                  : "set of FP8 scales, sinks or ALiBi slopes")));
  }
  return status;
}

void BlockManager::ApplySettings(Sequence& sequence, const Settings& settings) {
  if (!sequence.settled) {
    if (sequence.length == 0) sequence.tokens.SetRoot(namer_.Root(*sequence.origin, settings));
    namer_.NoteSettings(*sequence.origin, settings);
    sequence.settled = true;
  } else if (settings != sequence.settings) {
    sequence.shared_end = 0;  // No one setting stands for its tokens any more.
  }
  sequence.settings = settings;
}

void BlockManager::GatherPath(Sequence& sequence, absl::Span<const int32_t> path) {
  const std::vector<int32_t> rounds = MoveRounds(path);
  for (int32_t place = 0; place < std::ssize(path); ++place) {
    if (path[place] == place) continue;
    const int32_t from = sequence.length + path[place];
    const int32_t to = sequence.length + place;
    sequence.tokens.Move(from, to);
    for (int32_t group = 0; storage_ == Storage::kOwned && group < num_groups(); ++group) {
      const auto slot = [&](int32_t position) {
        return sequence.tables[group].pages[position / page_size_] * page_size_ +
               position % page_size_;
      };
      moves_.push_back({rounds[place], group, slot(from), slot(to)});
    }
  }
}

absl::Status BlockManager::Commit(StepId step, const Kept& kept, const StepSettings& settings) {
  const auto found = steps_.find(step);
  if (found == steps_.end()) return UnknownStepError(step);
  const StepBatch& batch = *found->second.batch;
  QUIRE_RETURN_IF_ERROR(CheckKept(batch, kept));
  QUIRE_RETURN_IF_ERROR(CheckSettings(batch, settings));

  for (const PageCopy& copy : found->second.copies) {
    pools_[copy.group].Release(copy.source);
    Charge(sequences_[copy.row], -1);
  }
  // Publishing waits for the second pass, so that the index's cache misses overlap.
  std::vector<NamedPage> named;
  for (size_t index = 0; index < batch.rows.size(); ++index) {
    Sequence& sequence = sequences_[batch.rows[index]];
    ApplySettings(sequence, SettingsOf(settings, index, sequence));
    int32_t length = sequence.end();
    if (!kept.counts.empty()) length = sequence.length + kept.counts[index];
    if (!kept.paths.empty()) {
      GatherPath(sequence, kept.paths[index]);
      length = sequence.length + static_cast<int32_t>(kept.paths[index].size());
    }
    sequence.length = length;
    if (length < sequence.end()) {
      Shorten(sequence, length);
      sequence.DisownLaterContent();
    }
    CloseFullPages(sequence, &named);
  }
  Publish(named);
  for (const int32_t row : batch.rows) ReleaseBehindWindow(sequences_[row]);
  EndStep(step);
  return absl::OkStatus();
}

absl::Status BlockManager::Abort(StepId step) {
  const auto found = steps_.find(step);
  if (found == steps_.end()) return UnknownStepError(step);
  const OpenStep& open = found->second;
  for (const int32_t row : open.batch->rows) Shorten(sequences_[row], sequences_[row].length);
  for (const PageCopy& copy : open.copies) {
    SequenceTable& table = sequences_[copy.row].tables[copy.group];
    pools_[copy.group].Release(std::exchange(table.pages.back(), copy.source));
    table.handed_out = std::min(table.handed_out, static_cast<int32_t>(table.pages.size()) - 1);
    Charge(sequences_[copy.row], -1);
  }
  EndStep(step);
  return absl::OkStatus();
}

void BlockManager::Cancel(const Reservation& reservation) {
  for (const TableRun& run : reservation.table_runs) {
    sequences_[run.row].tables[run.group].handed_out = run.column;
  }
  Abort(reservation.step).IgnoreError();  // The step is open, so this cannot fail.
}

void BlockManager::EndStep(StepId step) {
  const auto ended = steps_.extract(step);
  for (const int32_t row : ended.mapped().batch->rows) {
    sequences_[row].in_step = false;
    if (sequences_[row].id == SequenceId{}) Remove(row);
  }
  FinishImaginaryCopies();
}

}  // namespace quire
