// One call of attention in words: what it computes, and how its arguments lie in memory.

#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <limits>
#include <optional>
#include <string>
#include <vector>

#include "quire/types.h"

namespace quire::conformance {

inline constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Keys up to `end`, after those of the prefix that it lies behind. Names are distinct at all
// levels.
struct InnerPrefix {
  int name = 0;
  int end = 0;
};

struct Sequence {
  int q_len = 1;
  int kv_len = 0;  // Of all ranks together.
  int kv_start = 0;
  // Sequences that name one prefix have the same first `prefix_len` keys, in the same pages.
  int prefix = 0;
  int prefix_len = 0;
  std::optional<int> identity = {};  // Decides its contents. Without it, its place in the batch.
  std::array<InnerPrefix, 2> inner_prefixes = {};
  int first_token = 0;   // As a chunk of a prompt, it has that prompt's queries from this one on.
  bool refused = false;  // Its arguments get spoilt: it must append nothing, and its rows be NaN.

  // The name of the prefix that holds `position`.
  std::optional<int> PrefixAt(int64_t position) const;
};

// One key or value on KV head 0, all of whose bytes are `byte`, which is NaN in the cache's type.
struct StoredNan {
  int sequence = 0;
  int position = 0;
  bool in_value = false;
  uint8_t byte = 0xFF;
};

// A mixed batch has flat rows, peaked rows, and rows that single out one key at the edge of a mask.
enum class Scores : uint8_t { kMixed, kFlat, kPeaked };
enum class Sharing : uint8_t { kNone, kShared, kSeparate };
enum class Poison : uint8_t { kNaN, kInfinity, kZero };

// A packed format has its pages aligned, tight, padded as vLLM's are, or with gaps between tokens.
enum class CacheLayout : uint8_t {
  kTokenMajor,      // [page, token, head, dim], K and V apart.
  kHeadMajor,       // [page, head, token, dim], K and V apart.
  kInterleaved,     // [page, token, head, K then V], with a gap after each page.
  kHeadsOutermost,  // [head, page, token, K then V].
};

enum class RowLayout : uint8_t {
  kDense,        // [token, head, dim].
  kSliced,       // The same with gaps, as in a slice of a fused projection.
  kHeadMajor,    // [head, token, dim].
  kPerSequence,  // [sequence, head, token, dim].
};

// Which of q_offsets and q_lens the batch has.
enum class QueryIndex : uint8_t { kOffsets, kNeither, kLengths, kBoth };

// How key ranges follow from a query's position p, and from Ranges::size.
enum class RangeRule : uint8_t {
  kNone,
  kCausal,
  kUnmasked,
  kImagesInWindow,   // Gemma 4: a window of `size`, and the rest of the query's image.
  kWholeImages,      // Gemma 3: also the part of its image that lies behind the window.
  kChunks,           // Llama 4.
  kCausalDocuments,  // Packed documents of about `size` tokens.
  kDocuments,        // The same, each seen whole.
  kCompressed,       // DeepSeek V4: a key for each `size` tokens, once they are complete.
  kSweep,            // About `size` keys that have nothing to do with p. Some ranges are empty.
  kExtremes,         // The least and the largest numbers that the arrays hold.
};

struct Ranges {
  RangeRule rule = RangeRule::kNone;
  int size = 1;
};

enum class ListForm : uint8_t {
  kRough,      // With -1 anywhere, wild and hidden entries, repeats, and empty tiles and rows.
  kShuffled,   // Distinct keys that the token sees, and then -1.
  kAscending,  // The same in order, as TopKeys gives them.
};

// The lists of a config with a selection, and what goes with them.
struct Lists {
  ListForm form = ListForm::kRough;
  bool shared = false;              // Among KV heads.
  Sharing counts = Sharing::kNone;  // Among a sequence's lists.
  bool max_scores = false;
  bool lse_omits_sinks = false;
  int extra_page_size = 16;
};

// What the scores of TopKeys are like. All but kRandom are exact in fp32, however they are summed.
enum class IndexScores : uint8_t {
  kExact,  // Of small integers, with weights of either sign.
  kNegative,
  kRandom,
  kEqual,
  kZero,  // Of either sign.
  kThreeLevels,
  kAscending,
  kDescending,
  kSawtooth,
  kClose,  // They differ only in their last twelve bits.
  kFarApart,
  kNotFinite,  // Mostly NaN, with infinities and zeros.
};

struct Expected {
  float output = 0;
  float lse = 0;
};

// Contents whose result can be worked out by hand. Each number fills its row, except that in a
// latent cache the query and key fill only the elements that are no part of the value.
struct Literal {
  float query = 0;
  std::function<float(int position)> key = [](int) { return 0.0F; };
  std::function<float(int position, int kv_head)> value;
  std::function<Expected(int sequence, int token, int head)> expected;
  float sink = 0;
  float key_scale = 1;
  float value_scale = 1;
};

// The least sizes of a batch's tensors, so that other batches fit the same addresses.
struct Capacity {
  int tokens = 0;
  int table_width = 0;  // Pages.
  int pages = 0;
};

struct Scenario {
  AttentionConfig config;
  std::vector<Sequence> sequences;
  uint64_t seed = 1;
  Scores scores = Scores::kMixed;
  std::optional<Literal> literal = {};
  // If positive, key 0 scores about so many nats above the rest in every row, and has the value 0.
  float first_key_lead = 0;
  float value_mean = 0;
  std::optional<StoredNan> nan = {};

  std::optional<float> scale = {};
  float soft_cap = 0;
  bool sinks = false;
  Sharing alibi = Sharing::kNone;           // Among sequences.
  Sharing fp8_scales = Sharing::kSeparate;  // Among heads.
  bool tree_mask = false;
  bool append = false;
  float output_scale = 0;  // If positive, the output is e4m3.
  bool lse = true;
  float empty_lse = -kInfinity;
  ContextShard shard = {};
  Ranges ranges = {};
  Lists lists = {};
  IndexScores index_scores = IndexScores::kExact;
  float fp8_gain = 1;        // Multiplies the scales beside an FP8 cache.
  bool free_scales = false;  // A packed format's fp32 scales are no powers of two.

  CacheLayout cache_layout = CacheLayout::kTokenMajor;
  RowLayout row_layout = RowLayout::kDense;
  QueryIndex query_index = QueryIndex::kOffsets;
  Poison poison = Poison::kNaN;  // What unused slots hold.
  bool separate_rope = false;
  bool int64_indices = false;
  bool indirect_rows = false;
  bool holds_slots = false;
  bool omit_kv_lens = false;
  int kv_len_offset = 0;
  bool distant_pages = false;   // Half of the pages lie beyond 4 GiB.
  std::string misaligned = {};  // The tensor that starts one element into its allocation.
  Capacity capacity = {};

  std::optional<BatchLimits> limits = {};  // Without them, the least that fit.
  int kv_splits = 0;
  bool one_call = false;  // AttendOnce stands for Schedule and Attend.

  int size() const { return static_cast<int>(sequences.size()); }
  bool has_ranges() const { return ranges.rule != RangeRule::kNone; }
  bool has_lists() const;
  int Identity(int sequence) const { return sequences[sequence].identity.value_or(sequence); }
  int LongestQuery() const;
  // At least as many keys as a query of the sequence attends to.
  int64_t MostKeys(int sequence) const;
  // The call that would attend only to the second cache of a selection.
  Scenario Extra() const;
  // The positions that this rank holds of a sequence, in order.
  std::vector<int> HeldPositions(int sequence) const;
  // Roughly the multiply-adds of the call.
  int64_t Work() const;
  std::string ToString() const;
};

AttentionConfig Gqa(int query_heads, int kv_heads, int dim, DType type = DType::kFloat16);
AttentionConfig Latent(int query_heads, DType type = DType::kBFloat16);
AttentionConfig Latent(int query_heads, int key_dim, int value_dim, DType type = DType::kBFloat16);
AttentionConfig Packed(int query_heads, CacheFormat format, DType type = DType::kBFloat16);
AttentionConfig Indexer(int heads, int k);
AttentionConfig WithFp8(AttentionConfig config);
AttentionConfig Selecting(AttentionConfig config, const SelectionShape& selection);

// Sequences of one query length.
std::vector<Sequence> Uniform(int q_len, const std::vector<int>& kv_lens);
// `count` sequences of seeded lengths, each with at least as many keys as queries.
std::vector<Sequence> Crowd(int count, int longest_query, int longest_context);

}  // namespace quire::conformance
