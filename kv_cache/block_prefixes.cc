// BlockManager: finding prefixes, and publishing them.

#include <algorithm>
#include <iterator>
#include <utility>

#include "absl/container/inlined_vector.h"
#include "kv_cache/block_manager.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace quire {

BlockManager::Match BlockManager::MatchPrefix(absl::Span<const TokenId> prompt,
                                              const Origin& origin) const {
  Match match = {.names = {namer_.Root(origin, namer_.LikelySettings(origin))}};
  if (!options_.share_prefixes) return match;
  const auto usable = static_cast<int32_t>(
      std::clamp<int64_t>(std::ssize(prompt) - 1, 0, options_.max_sequence_length));
  // Where each group's latest run of pages without a gap begins.
  struct Run {
    int32_t on_device = 0;
    int32_t anywhere = 0;
  };
  absl::InlinedVector<Run, 2> runs(num_groups());
  bool can_recover = true;  // A gap matters only until the window has passed it.
  for (int32_t pages = 1; pages <= usable / page_size_ && can_recover; ++pages) {
    const int32_t begin = (pages - 1) * page_size_;
    const Digest name =
        namer_.Extend(match.names.back(), origin, begin, prompt.subspan(begin, page_size_));
    if (name == kUnnamed) break;
    match.names.push_back(name);
    bool on_device = true;
    bool anywhere = true;
    for (int32_t group = 0; group < num_groups(); ++group) {
      Run& run = runs[group];
      if (pools_[group].device().Find(name) == kNoPage) {
        run.on_device = pages;
        if (!pools_[group].IsOnHost(name)) run.anywhere = pages;
      }
      // A window of one key needs no page, but a prefix that nobody computed is not a hit.
      const int32_t needed = std::min(FirstVisiblePage(group, begin + page_size_), pages - 1);
      on_device &= run.on_device <= needed;
      anywhere &= run.anywhere <= needed;
      can_recover &= run.anywhere <= FirstVisiblePage(group, usable);
    }
    if (on_device) match.device_pages = pages;
    if (anywhere) match.pages = pages;
  }
  return match;
}

int32_t BlockManager::Lookup(absl::Span<const TokenId> prompt, const PrefixScope& scope,
                             absl::Span<const Content> content) const {
  if (!ValidateContent(content, options_.max_sequence_length).ok()) return 0;
  return MatchPrefix(prompt, namer_.MakeOrigin(scope, content)).pages * page_size_;
}

// In the sequence's tables, kNoPage stands for a page that only the host has.
absl::Status BlockManager::CheckRoomForMatch(const Sequence& sequence) const {
  QUIRE_RETURN_IF_ERROR(CheckVacancy());
  QUIRE_RETURN_IF_ERROR(CheckQuota(sequence.quota.get(), LivePages(sequence)));
  for (int32_t group = 0; group < num_groups(); ++group) {
    const int64_t pages = std::ranges::count_if(sequence.tables[group].live(), [&](PageId page) {
      return page == kNoPage || pools_[group].device().IsIdle(page);
    });
    QUIRE_RETURN_IF_ERROR(CheckAvailable("the prompt's cached prefix", group, pages));
  }
  return absl::OkStatus();
}

void BlockManager::HoldMatch(const Match& match, Sequence& sequence) {
  Charge(sequence, LivePages(sequence));
  for (int32_t group = 0; group < num_groups(); ++group) {
    SequenceTable& table = sequence.tables[group];
    TieredPool& pool = pools_[group];
    for (const PageId page : table.live()) {  // First, so that no load evicts one of them.
      if (page != kNoPage) pool.Retain(page);
    }
    for (int32_t column = table.first_live; column < match.pages; ++column) {
      PageId& page = table.pages[column];
      if (page == kNoPage) page = pool.Load(match.names[column + 1]);
      sequence.last_load = std::max(sequence.last_load, pool.LastLoad(page));
    }
  }
}

absl::StatusOr<Admission> BlockManager::Admit(absl::Span<const TokenId> prompt,
                                              const AdmitOptions& options) {
  if (std::ssize(prompt) > options_.max_sequence_length) {
    return InvalidArgument("prompt has %d tokens, but max_sequence_length is %d; shorten it",
                           prompt.size(), options_.max_sequence_length);
  }
  QUIRE_RETURN_IF_ERROR(ValidateContent(options.content, options_.max_sequence_length));
  Sequence sequence;
  sequence.quota = options.quota;
  sequence.origin =
      std::make_shared<const Origin>(namer_.MakeOrigin(options.scope, options.content));
  sequence.settings = namer_.LikelySettings(*sequence.origin);
  const Match match = MatchPrefix(prompt, *sequence.origin);
  const int32_t length = sequence.length = match.pages * page_size_;
  for (int32_t group = 0; group < num_groups(); ++group) {
    SequenceTable table = {.pages = std::vector<PageId>(match.pages, kNoPage),
                           .first_live = FirstVisiblePage(group, length)};
    for (int32_t column = table.first_live; column < match.pages; ++column) {
      table.pages[column] = pools_[group].device().Find(match.names[column + 1]);
    }
    sequence.tables.push_back(std::move(table));
  }
  QUIRE_RETURN_IF_ERROR(CheckRoomForMatch(sequence));

  HoldMatch(match, sequence);
  sequence.tokens.SetRoot(match.names[0]);
  sequence.tokens.Append(prompt.first(length));
  sequence.tokens.Close(length, match.names[match.pages]);
  const SequenceId id = Insert(std::move(sequence));
  totals_.admitted_tokens += std::ssize(prompt);
  totals_.cached_tokens += length;
  totals_.host_tokens += length - match.device_pages * page_size_;
  FinishImaginaryCopies();
  return Admission{.sequence = id, .cached_tokens = length};
}

void BlockManager::CloseFullPages(Sequence& sequence, std::vector<NamedPage>* named) {
  const absl::Span<const TokenId> open = sequence.tokens.open();
  if (std::ssize(open) < page_size_) return;
  const int32_t count = static_cast<int32_t>(open.size()) / page_size_ * page_size_;
  Digest name = sequence.tokens.digest();
  for (int32_t first = 0; options_.share_prefixes && first < count; first += page_size_) {
    const int32_t position = sequence.tokens.closed() + first;
    name = position + page_size_ > sequence.shared_end
               ? kUnnamed
               : namer_.Extend(name, *sequence.origin, position, open.subspan(first, page_size_));
    if (name == kUnnamed) break;
    for (int32_t group = 0; named != nullptr && group < num_groups(); ++group) {
      const SequenceTable& table = sequence.tables[group];
      if (position < table.FirstHeldPosition(page_size_)) continue;
      named->push_back({group, table.pages[position / page_size_], name});
      pools_[group].device().Prefetch(named->back().page, name);
    }
  }
  sequence.tokens.Close(count, name);
}

void BlockManager::Publish(absl::Span<const NamedPage> named) {
  for (const auto& [group, page, digest] : named) pools_[group].Publish(page, digest);
}

void BlockManager::DropPrefixes(std::optional<std::string_view> tenant) {
  namer_.Drop(tenant);
  if (tenant) return;
  for (TieredPool& pool : pools_) pool.UnpublishAll();
  for (Sequence& sequence : sequences_) sequence.shared_end = 0;
}

}  // namespace quire
