// The handles, options and counters of PagedKvCache.

#pragma once

#include <atomic>
#include <cstddef>
#include <cstdint>
#include <limits>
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
  // a sequence gives up the pages behind its window at each Commit. It has no selection and no
  // packed kv_format.
  AttentionConfig config = {};
  // The model's layer numbers. Each is in one group at most, and one that stores no keys in none.
  std::vector<int32_t> layers = {};
  int32_t num_pages = 0;  // A page holds page_size tokens of every layer in the group.
  // If positive, the query at p sees no key before p - p % chunk, as in Llama 4. Set window.left to
  // chunk - 1 as well, so that earlier pages are given up. It excludes trees of drafts.
  int32_t chunk = 0;
  // A query in one of StepEntry::spans also sees the rest of it, as in Gemma 4's windowed layers.
  // The window still hides the keys behind it.
  bool sees_spans = false;
};

struct CacheOptions {
  std::vector<LayerGroup> groups = {};
  int32_t max_sequences = 1024;  // Alive at once.
  int32_t max_sequence_length = 131072;
  int32_t max_step_tokens = 16384;
  int32_t max_open_steps = 256;
  // Says that token ids determine keys and values, apart from placeholder_ids and the scope.
  bool share_prefixes = false;
  // Ids that stand for an image or a sound. From the first one that no Content covers, a sequence
  // shares no page.
  std::vector<TokenId> placeholder_ids = {};
  // Pinned host memory that keeps the prefixes which the device evicts. Needs share_prefixes.
  size_t host_bytes = 0;
};

// Prefixes are shared only between sequences that agree in all three parts.
struct PrefixScope {
  std::string_view tenant = {};   // Who is asking, as authentication established it.
  std::string_view salt = {};     // The caller's own choice.
  std::string_view adapter = {};  // Whatever else changes keys and values, such as a LoRA's name.
};

inline constexpr size_t kMaxContentItems = 1024;
inline constexpr size_t kMaxContentDigestBytes = 256;

// What a run of placeholders stands for. It enters the name of every page that the run touches.
struct Content {
  int32_t position = 0;  // In the sequence. It may lie beyond the prompt.
  int32_t length = 0;
  std::string_view digest = {};  // Any bytes that differ when the content does, such as a SHA-256.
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
  absl::Span<const Content> content = {};      // In order of position, and disjoint.
};

struct Admission {
  SequenceId sequence = {};
  int32_t cached_tokens = 0;  // The sequence's length: steps continue from this token.
};

struct ImportOptions {
  // The sequence enters this tenant, under the salt that it was exported with.
  std::string_view tenant = {};
  std::string_view adapter = {};  // Must be the one that it was exported with.
  std::shared_ptr<PageQuota> quota = nullptr;
  uint64_t max_bytes = std::numeric_limits<uint64_t>::max();  // Refuses a larger one unread.
};

// Tokens that attend to each other both ways, such as an image's.
struct TokenSpan {
  int32_t position = 0;  // In the sequence.
  int32_t length = 0;
};

// One sequence's part of a step.
struct StepEntry {
  SequenceId sequence = {};
  absl::Span<const TokenId> tokens = {};  // Appended to the sequence, one query each.
  // Optional, for a tree of drafts: a word for each token, in which the bits of its ancestors and
  // its own are set. Parents come before their children. In a step with a tree, no entry has more
  // than kMaxTreeTokens tokens.
  absl::Span<const uint64_t> tree_mask = {};
  // Optional, for groups with sees_spans: in order, disjoint, and each ending among `tokens`. With
  // share_prefixes they hold only placeholder_ids. Not in a step with a tree.
  absl::Span<const TokenSpan> spans = {};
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

  // The host tier, over all groups. Its pages are in use while they are being copied.
  PageCounts host_pages = {};
  int64_t host_tokens = 0;         // Of cached_tokens, those that only the tier made a hit.
  int64_t saved_pages = 0;         // Copied to the host.
  int64_t loaded_pages = 0;        // Copied back.
  int64_t host_evicted_pages = 0;  // Pushed out of the tier.
  int64_t unsaved_pages = 0;       // Of evicted_pages, those that no finished copy kept.

  friend bool operator==(const CacheStats&, const CacheStats&) = default;
};

}  // namespace quire
