// The arguments of attention: what is fixed per model, per graph, per step and per layer.
//
// Every type here is a plain view that owns nothing. Pointers refer to the memory of the backend's
// device, and strides count elements. The last axis of every tensor is contiguous.

#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>

namespace quire {

enum class DType : uint8_t { kFloat16, kBFloat16, kFloat32, kFloat8E4M3 };

constexpr int SizeOf(DType type) {
  switch (type) {
    case DType::kFloat8E4M3:
      return 1;
    case DType::kFloat16:
    case DType::kBFloat16:
      return 2;
    case DType::kFloat32:
      return 4;
  }
  return 0;
}

// A queue of device work: a cudaStream_t on CUDA, where null is the default stream. The host
// ignores it and finishes each call before returning.
struct Stream {
  void* handle = nullptr;
};

// Scratch memory that the caller lends to one plan. Aligned to kWorkspaceAlignment.
struct Workspace {
  void* data = nullptr;
  size_t bytes = 0;
};

inline constexpr size_t kWorkspaceAlignment = 16;

// An array of int32 or int64, so that an engine's index tensors are read as they are.
struct IndexArray {
  const void* data = nullptr;
  bool is_int64 = false;

  constexpr IndexArray() = default;
  // NOLINTBEGIN(google-explicit-constructor): a typed pointer is an IndexArray.
  constexpr IndexArray(const int32_t* values) : data(values) {}
  constexpr IndexArray(const int64_t* values) : data(values), is_int64(true) {}
  // NOLINTEND(google-explicit-constructor)

  constexpr explicit operator bool() const { return data != nullptr; }

  // REQUIRES: the array is in host memory.
  int64_t operator[](int64_t index) const {
    return is_int64 ? static_cast<const int64_t*>(data)[index]
                    : static_cast<const int32_t*>(data)[index];
  }
};

// ---- Per model ----

// How a sequence's keys are found. PageTable says which of its fields each form reads.
enum class PageTableForm : uint8_t { kTable, kCsr, kPointers, kRagged };

// The query at position p sees keys p - left ..= p + right. -1 is unbounded.
struct Window {
  int32_t left = -1;
  int32_t right = -1;

  friend bool operator==(const Window&, const Window&) = default;
};

// How a latent cache of one KV head packs a token. All but kPlain need a kv_type of kFloat8E4M3, so
// that strides count bytes, and hold their own scales. docs/sparse.md has the layouts.
enum class CacheFormat : uint8_t {
  kPlain,      // Every element is a kv_type.
  kLatent656,  // DeepSeek V3.2: key_dim 576 and value_dim 512.
  kLatent584,  // DeepSeek V4: both dims 512.
  kIndex132,   // An indexer's keys: both dims 128. Its plan runs TopKeys and not Attend.
};

// With max_entries 0, a query attends to every key that its mask allows.
struct SelectionShape {
  int32_t max_entries = 0;  // For each query token. It is TopKeys' k.
  int32_t span = 1;         // Entry e names the keys from e * span to e * span + span - 1.
  // Entries name slots of the cache, which no mask hides, and the batch has no table or kv_lens.
  // Otherwise they name positions in the sequence.
  bool slots = false;
  int32_t max_extra_entries = 0;  // Of AttendArgs::extra.

  friend bool operator==(const SelectionShape&, const SelectionShape&) = default;
};

// One group of layers that share a shape and a mask.
struct AttentionConfig {
  int32_t query_heads = 0;
  int32_t kv_heads = 0;  // Query head h reads KV head h / (query_heads / kv_heads).
  int32_t key_dim = 0;
  int32_t value_dim = 0;
  // Absorbed MLA: a token's value is the first value_dim elements of its key.
  bool latent = false;
  DType query_type = DType::kBFloat16;  // Also of new keys and values, and see OutputType.
  DType kv_type = DType::kBFloat16;
  PageTableForm table_form = PageTableForm::kTable;
  int32_t page_size = 16;  // Tokens. Unused with kRagged.
  // Query i sits at position p = i + kv_len - q_len and, if causal, sees only keys j <= p.
  bool causal = true;
  Window window = {};
  // A token's output has the same bits whatever else is in the batch, whatever the limits, and
  // wherever its sequence was cut into chunks.
  bool batch_invariant = false;
  CacheFormat kv_format = CacheFormat::kPlain;
  SelectionShape selection = {};

  friend bool operator==(const AttentionConfig&, const AttentionConfig&) = default;
};

// ---- Per graph ----

// The largest batch that a plan must take.
struct BatchLimits {
  int32_t max_sequences = 0;
  int32_t max_tokens = 0;     // Query tokens of all sequences together.
  int32_t max_query_len = 0;  // Query tokens of one sequence.
  int32_t max_kv_len = 0;     // Only sizes the workspace: a longer sequence is computed in full.

  friend bool operator==(const BatchLimits&, const BatchLimits&) = default;
};

// ---- Per step ----

// Finds page j of sequence s, which holds positions j * page_size onwards.
//
//   kTable     entries[row(s) * row_stride + j]
//   kCsr       entries[offsets[s] + j]
//   kPointers  key_pages and value_pages at [row(s) * row_stride + j]
//   kRagged    no pages: position j is token offsets[s] + j of K and V
//
// row(s) is rows[s], or s without `rows`. An entry that no query can see is never followed.
struct PageTable {
  IndexArray entries = {};
  const void* const* key_pages = nullptr;
  const void* const* value_pages = nullptr;  // Unused by a latent cache.

  // kTable and kPointers.
  int64_t row_stride = 0;
  int32_t width = 0;  // Entries in a row.
  IndexArray rows = {};
  int32_t num_rows = 0;  // Bounds `rows`; unused without it.
  // kTable only: a row has one entry per token, holding that token's slot. Page j is then
  // entries[row(s) * row_stride + j * page_size] / page_size.
  bool holds_slots = false;

  // kCsr and kRagged.
  IndexArray offsets = {};  // [num_sequences + 1], ascending.
  int64_t num_entries = 0;  // kCsr: the length of `entries`.
};

// Decode context parallelism: this rank holds every position p with
// (p / interleave) % world_size == rank, packed in order. Masks and ALiBi use whole-sequence
// positions. It excludes kv_starts, a tree mask and new keys.
struct ContextShard {
  int32_t rank = 0;
  int32_t world_size = 1;
  int32_t interleave = 1;
  IndexArray total_lens = {};  // [num_sequences]: the keys of all ranks. Needed if world_size > 1.
};

inline constexpr int kMaxTreeTokens = 64;

// For each query token, the first and the last key that it sees, in place of `causal` and `window`.
// Neither decreases along a sequence. They exclude a tree mask and a shard.
struct KeyRanges {
  IndexArray first = {};  // [num_tokens]
  IndexArray last = {};

  constexpr explicit operator bool() const { return first || last; }
};

// The sequences of one step. The arrays stay valid and unchanged until the step's last Attend has
// run.
struct Batch {
  int32_t num_sequences = 0;
  // Rows of Q. Those that belong to no sequence are padding: never read, never written.
  int32_t num_tokens = 0;
  // [num_sequences + 1], ascending. Without it, each sequence has num_tokens / num_sequences.
  IndexArray q_offsets = {};
  // Optional [num_sequences]: only the first so many of a sequence's rows are queries.
  IndexArray q_lens = {};
  // [num_sequences]: keys in the cache, this step's included. kCsr and kRagged may omit it, and a
  // sequence then fills its range of `offsets`.
  IndexArray kv_lens = {};
  int32_t kv_len_offset = 0;  // Added to each of kv_lens, for callers who count before appending.
  // Optional [num_sequences]: positions below it are left padding, which no query sees.
  IndexArray kv_starts = {};
  PageTable pages = {};
  // Optional [num_tokens], for sequences of at most kMaxTreeTokens queries. Bit b of a token's word
  // says whether it sees key kv_len - q_len + b, in addition to the causal mask and window. The
  // window and ALiBi place a draft at kv_len - q_len plus its depth: how many earlier ones it sees.
  const uint64_t* tree_mask = nullptr;
  ContextShard shard = {};
  KeyRanges key_ranges = {};  // Optional.
};

// ---- Per layer ----

// A [tokens, heads, ...] tensor. Token i of sequence s is at (q_offsets[s] + i) * token_stride or,
// if sequence_stride is not 0, at s * sequence_stride + i * token_stride.
template <typename Element>
struct Rows {
  Element* data = nullptr;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
  int64_t sequence_stride = 0;
};

using InputRows = Rows<const void>;
using OutputRows = Rows<void>;

// The rows of a contiguous [tokens, heads, dim] tensor. An LSE tensor has dim 1.
template <typename Element>
constexpr Rows<Element> DenseRows(Element* data, int64_t heads, int64_t dim) {
  return {.data = data, .token_stride = heads * dim, .head_stride = dim};
}

// K or V of one layer: [pages, page_size, kv_heads, dim], or [tokens, kv_heads, dim] with kRagged.
struct CacheTensor {
  void* data = nullptr;  // Unused with kPointers.
  int64_t page_stride = 0;
  int64_t token_stride = 0;
  int64_t head_stride = 0;
};

// One float per KV head, or one for all with a head_stride of 0. Null means 1.
struct Scales {
  const float* data = nullptr;
  int32_t head_stride = 0;
};

// One layer's cache, borrowed from its owner.
struct KvCache {
  CacheTensor keys = {};
  CacheTensor values = {};  // Unused by a latent cache.
  int64_t num_pages = 0;    // Bounds every page id. With kRagged, the number of tokens.
  // kPointers: bytes added to every page pointer, so that one table can serve many layers.
  int64_t pointer_offset = 0;
  // FP8 only: a stored x means x * scale. A latent cache uses key_scales for both roles.
  Scales key_scales = {};
  Scales value_scales = {};
};

// Keys and values on their way into a cache, in the config's query_type.
struct NewKv {
  InputRows keys = {};
  InputRows values = {};  // Unused by a latent cache.
  // Latent only, optional: elements value_dim onwards of each key. `keys` then holds the rest.
  InputRows key_rope = {};
};

// The keys that each query token attends to. A negative entry, and a key outside the sequence or
// the cache, is skipped. A key that is listed twice counts twice.
struct Selection {
  // [tokens, kv_heads, max_entries]. A head_stride of 0 gives every KV head the same list.
  Rows<const int32_t> entries = {};
  Rows<const int32_t> counts = {};  // Optional [tokens, kv_heads]: only so many entries are read.
};

// More keys under the same softmax, from a second cache of the same shape, types and format.
struct ExtraKeys {
  KvCache cache = {};
  int32_t page_size = 0;     // Unused with kRagged.
  Selection selection = {};  // max_extra_entries slots, each of one key.
};

// A score is scale * q.k, then soft-capped, then biased by ALiBi, then masked.
struct AttendArgs {
  InputRows query = {};
  // Latent only, optional: elements value_dim onwards of each query. `query` then holds the rest.
  InputRows query_rope = {};
  KvCache cache = {};
  OutputRows output = {};
  Rows<float> lse = {};  // Optional. Natural log; includes the sink.
  // The LSE stored for a row that sees no key and has no sink. Its output is 0.
  float empty_lse = -std::numeric_limits<float>::infinity();

  // Without it, 1 / sqrt(key_dim). A latent cache requires it: the model's scale is not that.
  std::optional<float> scale = {};
  float soft_cap = 0;            // If positive, a score x becomes soft_cap * tanh(x / soft_cap).
  const float* sinks = nullptr;  // Optional [query_heads]: one more logit, unscaled, of value 0.
  // Optional [query_heads], or one such row per sequence: adds -slope * |p - j|.
  const float* alibi_slopes = nullptr;
  int64_t alibi_sequence_stride = 0;

  // Optional: first written to each sequence's last q_len positions. With q_len > kv_len, the
  // tokens that would fall before position 0 are skipped. Every sequence reads the cache as it is
  // after all these writes.
  NewKv append = {};

  // Optional, one positive value. `output` then holds x / scale in e4m3, rounded to nearest even
  // and saturated, so its strides count bytes. NaN stays NaN. Not for a selection or a packed
  // format.
  const float* output_scale = nullptr;

  // The rest are only for a config with a selection.
  Selection selection = {};
  ExtraKeys extra = {};          // Needed if max_extra_entries is above 0.
  Rows<float> max_scores = {};   // Optional: each row's largest score, or -inf if it has none.
  bool lse_omits_sinks = false;  // The output still includes them.
};

constexpr DType OutputType(const AttentionConfig& config, const AttendArgs& args) {
  return args.output_scale != nullptr ? DType::kFloat8E4M3 : config.query_type;
}

// A sparse model's indexer. Of the keys j that a token's mask allows, it finds the max_entries with
// the largest sum over heads h of weights[h] * max(0, query[h] . key[j]).
struct TopKeysArgs {
  InputRows query = {};  // e4m3. The config's query_type is only that of new keys.
  Rows<const float> weights = {};
  KvCache cache = {};
  // [tokens, 1, max_entries]: ascending positions, and then -1. Ties go to the lower position.
  Rows<int32_t> entries = {};
};

// Stores tokens in a cache. An FP8 cache stores x / scale, rounded to nearest even and saturated.
struct WriteKvArgs {
  AttentionConfig config = {};  // Gives the shape and types. Its table_form is not kPointers.
  NewKv source = {};            // Its sequence strides are 0.
  KvCache cache = {};
  // [num_tokens]: page * page_size + offset. A slot outside the cache, such as -1, is skipped.
  // Duplicates are allowed, and leave that slot unspecified.
  IndexArray slots = {};
  int32_t num_tokens = 0;
};

// Copies whole pages within a cache. No destination is also a source, and a pair with an id
// outside the cache is skipped.
struct CopyPagesArgs {
  AttentionConfig config = {};  // Its table_form is kTable or kCsr.
  KvCache cache = {};
  IndexArray sources = {};
  IndexArray destinations = {};
  int32_t count = 0;
};

// The result of attending to some of a sequence's keys. An LSE of either infinity means none, and
// that part's output is not read.
struct PartialAttention {
  InputRows output = {};
  Rows<const float> lse = {};
};

// Combines two results over disjoint keys. Give a sink to one of them only. `output` and `lse` may
// be those of either part. Sequence strides are 0.
struct MergeArgs {
  DType type = DType::kBFloat16;
  int32_t num_tokens = 0;
  int32_t heads = 0;
  int32_t dim = 0;
  PartialAttention first = {};
  PartialAttention second = {};
  OutputRows output = {};
  Rows<float> lse = {};  // Optional.
  float empty_lse = -std::numeric_limits<float>::infinity();
};

}  // namespace quire
