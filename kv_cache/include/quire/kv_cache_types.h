// The handles, options and counters of PagedKvCache.

#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <string_view>
#include <vector>

#include "absl/types/span.h"
#include "quire/types.h"

namespace quire {

using TokenId = int32_t;

// Handles. 0 is never valid, and one that has ended gives NotFound even once its place is reused.
enum class SequenceId : uint64_t {};
enum class StepId : uint64_t {};

// Layers that share a shape and a mask, and so a page table. Each group has its own pages.
struct LayerGroup {
  // Causal, with table_form kTable and the page_size of every other group. With window.left set,
  // a sequence gives up the pages behind its window at each Commit.
  AttentionConfig config = {};
  // The model's layer numbers. All groups together name 0 .. N-1, each once.
  std::vector<int32_t> layers = {};
  int32_t num_pages = 0;  // A page holds page_size tokens of every layer in the group.
};

struct CacheOptions {
  std::vector<LayerGroup> groups = {};
  int32_t max_sequences = 1024;  // Alive at once.
  int32_t max_sequence_length = 131072;
  int32_t max_step_tokens = 16384;
  int32_t max_open_steps = 256;
  bool share_prefixes = true;
};

// Prefixes are shared only between sequences that agree in all three parts.
struct PrefixScope {
  std::string_view tenant = {};   // Who is asking, as authentication established it.
  std::string_view salt = {};     // The caller's own choice.
  std::string_view adapter = {};  // Whatever else changes keys and values, such as a LoRA's name.
};

// Limits the pages that a set of sequences holds, over all groups. A shared page counts once for
// each holder, so that what one client may do never depends on another. Serves one cache.
class PageQuota {
 public:
  explicit PageQuota(int64_t limit) : limit_(limit) {}

  int64_t limit() const { return limit_; }
  int64_t used() const { return used_.load(std::memory_order_relaxed); }

 private:
  friend class BlockManager;

  const int64_t limit_;
  std::atomic<int64_t> used_ = 0;
};

struct AdmitOptions {
  PrefixScope scope = {};
  std::shared_ptr<PageQuota> quota = nullptr;  // Optional. Forks inherit it.
};

struct Admission {
  SequenceId sequence = {};
  int32_t cached_tokens = 0;  // The sequence's length: steps continue from this token.
};

// One sequence's part of a step.
struct StepEntry {
  SequenceId sequence = {};
  absl::Span<const TokenId> tokens = {};  // Appended to the sequence, one query each.
};

// in_use + cached + free == total.
struct PageCounts {
  int64_t total = 0;
  int64_t in_use = 0;  // Held by a sequence or a step.
  int64_t cached = 0;  // Held by nobody, but findable as a prefix until the room is needed.
  int64_t free = 0;

  friend bool operator==(const PageCounts&, const PageCounts&) = default;
};

struct CacheStats {
  PageCounts pages = {};  // The sum of `groups`.
  std::vector<PageCounts> groups = {};
  int64_t sequences = 0;
  int64_t open_steps = 0;

  // Since the cache was created.
  int64_t peak_pages_in_use = 0;
  int64_t admitted_tokens = 0;  // Of the prompts given to Admit.
  int64_t cached_tokens = 0;    // Those of them that were found.
  int64_t evicted_pages = 0;
  int64_t copied_pages = 0;

  friend bool operator==(const CacheStats&, const CacheStats&) = default;
};

}  // namespace quire
