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
  bool lse = true;
  float empty_lse = -kInfinity;
  ContextShard shard = {};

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
  int LongestQuery() const;
  // The positions that this rank holds of a sequence, in order.
  std::vector<int> HeldPositions(int sequence) const;
  // Roughly the multiply-adds of the call.
  int64_t Work() const;
  std::string ToString() const;
};

AttentionConfig Gqa(int query_heads, int kv_heads, int dim, DType type = DType::kFloat16);
AttentionConfig Latent(int query_heads, DType type = DType::kBFloat16);

// Sequences of one query length.
std::vector<Sequence> Uniform(int q_len, const std::vector<int>& kv_lens);
// `count` sequences of seeded lengths, each with at least as many keys as queries.
std::vector<Sequence> Crowd(int count, int longest_query, int longest_context);

}  // namespace quire::conformance
