// What the cache knows of one sequence, apart from the contents of its pages.

#pragma once

#include <algorithm>
#include <cstdint>
#include <limits>
#include <memory>
#include <vector>

#include "absl/container/inlined_vector.h"
#include "absl/types/span.h"
#include "kv_cache/page_namer.h"
#include "kv_cache/page_pool.h"
#include "kv_cache/token_history.h"
#include "quire/kv_cache_types.h"

namespace quire {

// One sequence's pages in one group.
struct SequenceTable {
  std::vector<PageId> pages;  // By position. Those before first_live are no longer held.
  int32_t first_live = 0;
  int32_t handed_out = 0;  // Live entries before this one have been in a TableRun as they are.
  // An import from another page size can leave the first live page without its first tokens.
  int32_t first_written = 0;

  int32_t FirstHeldPosition(int32_t page_size) const {
    return std::max(first_live * page_size, first_written);
  }
  absl::Span<const PageId> live() const { return absl::MakeSpan(pages).subspan(first_live); }
};

struct Sequence {
  SequenceId id = {};  // Zero unless it has a row and has not been freed.
  bool in_step = false;
  // Whether a step of its own has used `settings`. Until then they are those of what it found.
  bool settled = false;
  int32_t length = 0;  // Committed tokens.
  // Up to this length it writes to last pages that are its own, unpublished and handed out, so
  // most decode steps need not look at any page. 0 if that is not known.
  int64_t writable_end = 0;
  uint64_t last_attempt = 0;  // The last BeginStep that named it, to catch a second mention.
  uint64_t last_load = 0;     // The last TierBatch that loads into one of its pages.
  Settings settings;
  TokenHistory tokens;  // Full committed pages are closed. An open step's tokens are included.
  // No page that ends after this position is named.
  int32_t shared_end = std::numeric_limits<int32_t>::max();
  absl::InlinedVector<SequenceTable, 2> tables;
  std::shared_ptr<const Origin> origin;
  std::shared_ptr<PageQuota> quota;

  int32_t end() const { return tokens.size(); }

  // What it appends from now on need not be the content that it was admitted with.
  void DisownLaterContent() {
    const absl::Span<const OwnedContent> later = origin->ContentFrom(length);
    if (!later.empty()) shared_end = std::min(shared_end, std::max(length, later[0].position));
  }
};

}  // namespace quire
