// The kernels' arguments. Strides count bytes.

#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/common/segments.h"
#include "kernels/cuda/portable.h"
#include "kernels/cuda/work.h"

namespace quire::cuda {

// kPacked is FP8 in a format that a Packing describes.
enum class Element : uint8_t { kHalf, kBFloat16, kFloat, kFp8, kPacked };

constexpr const char* NameOf(Element type) {
  switch (type) {
    case Element::kHalf:
      return "fp16";
    case Element::kBFloat16:
      return "bf16";
    case Element::kFloat:
      return "fp32";
    case Element::kFp8:
      return "fp8";
    case Element::kPacked:
      return "packed fp8";
  }
  return {};
}

QUIRE_PORTABLE constexpr int BytesOf(Element type) {
  if (type == Element::kFloat) return 4;
  return type == Element::kHalf || type == Element::kBFloat16 ? 2 : 1;
}

// No length exceeds it, so that a position plus a window fits 32 bits.
inline constexpr int32_t kUnbounded = (1 << 30) - 1;

struct Indices {
  const void* data;
  bool is_int64;

  QUIRE_PORTABLE explicit operator bool() const { return data != nullptr; }
  QUIRE_PORTABLE const char* AddressOf(int64_t index) const {
    return static_cast<const char*>(data) + (index << (is_int64 ? 3 : 2));
  }
  QUIRE_PORTABLE int64_t operator[](int64_t index) const {
    return is_int64 ? static_cast<const int64_t*>(data)[index]
                    : static_cast<const int32_t*>(data)[index];
  }
};

struct Shape {
  int32_t kv_heads;
  Divisor group;  // Query heads per KV head.
  int32_t key_dim;
  int32_t value_dim;
  Element query_type;
  Element kv_type;
  bool latent;
};

// Of one token and KV head in the cache.
QUIRE_PORTABLE constexpr int HeadElements(const Shape& shape) {
  return shape.key_dim + (shape.latent ? 0 : shape.value_dim);
}
QUIRE_PORTABLE constexpr int HeadBytes(const Shape& shape) {
  return HeadElements(shape) * BytesOf(shape.kv_type);
}

// A thread that writes to a cache stores this many elements at a time.
inline constexpr int kStoreWidth = 8;

QUIRE_PORTABLE int StoresPerHead(const Shape& shape) { return HeadElements(shape) / kStoreWidth; }

// A causal mask is a window with right = 0. Under a tree mask the window is only a bound, and
// Scoring has the real one.
struct Mask {
  int32_t left = kUnbounded;
  int32_t right = kUnbounded;
  // A context shard holds `run` positions of every `period`, starting at `offset`.
  Divisor run;
  Divisor period;
  int32_t offset = 0;
  const KeyRange* ranges = nullptr;  // For each token, if the batch has them.
};

// [tokens, heads, ...], or [sequences, tokens, heads, ...] if sequence_stride is not 0.
struct RowTensor {
  char* data;
  int64_t token_stride;
  int64_t head_stride;
  int64_t sequence_stride;
};

// How the entries of a page table become page numbers. A pointer is a page number with a page
// stride of one byte, and a ragged tensor has pages of one token and no table.
struct Paging {
  Divisor page_size;
  Divisor entries_per_page;  // 1, or the page size in a table of slots.
  // Entries outside [first_entry, first_entry + entry_count) are not followed.
  uint64_t first_entry;
  uint64_t entry_count;
};

// A step's batch. An array that is absent is not int64.
struct BatchView {
  int32_t sequences;
  int32_t tokens;
  int32_t even_tokens;  // Of each sequence, without q_offsets.
  int32_t max_query_len;
  Indices q_offsets;
  Indices kv_lens;
  int32_t kv_len_offset;
  int32_t window_left;
  int32_t keys_per_entry;
  // A sequence's entries are a range of `offsets` if that is set, and otherwise a row.
  int32_t entries;
  int32_t row_count;
  int32_t width;
  int64_t row_stride;
  Paging paging;  // Without the pool's size.
  Indices key_entries;
  Indices value_entries;
  Indices offsets;
  Indices rows;
  Indices q_lens;
  Indices kv_starts;
  Indices total_lens;  // Of a context shard.
};

struct PagedTensor {
  Indices entries;
  char* data;
  int64_t page_stride;
  int64_t token_stride;
  int64_t head_stride;
  int32_t row_bytes;
  int32_t scale_stride;
  const float* scales;
};

struct Cache {
  Paging paging;
  PagedTensor keys;
  PagedTensor values;     // The keys again, if latent.
  uint32_t pool_entries;  // The most that a Sequence may need.
  // Rows are not aligned to 16 bytes, but to 8, which only FP8 may be, or an indexer's to 4.
  bool half_aligned;
};

// A row that holds its own scales: FP8 elements, and then any others in bf16. All 0 for a plain
// one.
struct Packing {
  int32_t fp8_elements;
  int32_t group;        // Elements to a scale.
  int32_t tail_offset;  // Of the bf16 elements.
  int32_t scale_bytes;
  float least_scale;
  bool exponents;   // A scale is the exponent byte of a float, and not a whole one.
  bool after_rows;  // A page's scales follow all its rows. Otherwise they follow the FP8 elements.
};

struct NewTokens {
  RowTensor keys;
  RowTensor values;  // If latent, each key's elements from value_dim on.
};

// What happens to q.k besides the mask.
struct Scoring {
  float scale;  // These three are in log2 units.
  float cap;    // 0 for none.
  float inverse_cap;
  bool has_options;  // There is a cap, a tree mask or slopes.
  const float* slopes;
  int64_t slopes_stride;
  const uint64_t* tree_mask;
  int32_t tree_left;  // The window, which under a tree mask counts in depths.
  int32_t tree_right;
  const float* sinks;
};

// A narrow piece's rows are dealt to 1, 2 or 4 warps.
inline constexpr int kTeamSizes = 3;

// One way to deal a narrow kernel's clusters; see planner/direct.h.
struct DirectLayout {
  int32_t head_shift;
  Divisor head_runs;  // Each tile of rows has so many.
  Divisor slots;
  // So many tiles are worth no more parts than tiles * parts_per_tile, nor sqrt(tiles * balance).
  float parts_per_tile;
  float balance;
  int32_t uncut_tiles;  // No more are worth no cut at all.
};

// For a call without a planner.
struct DirectModel {
  int32_t row_tiles;  // Of the longest sequence that the plan takes; 0 if the call is planned.
  int32_t tile_rows;
  Divisor tile_keys;
  int32_t team_shift;
  int32_t cluster_shift;
  // The first is for even lengths of up to `few_tiles` in all. The second has more slots.
  DirectLayout layouts[2];  // NOLINT(modernize-avoid-c-arrays): for device code.
  float few_tiles;

  QUIRE_PORTABLE explicit operator bool() const { return row_tiles != 0; }
};

struct AttendParams {
  Work work;
  int32_t span_blocks = 1;  // A cluster of so many has one span; see Merging::kTogether.
  Shape shape;
  Cache cache;
  RowTensor query;
  RowTensor query_rope;  // If latent, each query's elements from value_dim on.
  Mask mask;
  Scoring scoring;
  RowTensor output;
  RowTensor lse;
  float empty_lse;
  Element output_type;
  const float* output_scale;  // What 1 stands for in an FP8 output.
  Segments segments;
  bool merges_in_order;  // Part by part, as a block adds segments.
  int32_t stages;        // Of latent decode's ring.
  // The narrow kernel was launched first and has already waited for this call's inputs.
  bool follows_narrow;
  bool narrow_merges;  // It is the call's only kernel, and so does the merge tasks.
  bool converts_fp8;   // By the instruction, where the card has it, and not by shifts.
  // Each 64 bytes cost a miss when they are first read, so those that a planned call hardly needs
  // come last.
  DirectModel direct;
  BatchView batch;
  NewTokens append;
  Fault* first_fault;  // In host memory.
};

inline constexpr int kPlannedParamBytes = offsetof(AttendParams, direct.layouts);

// Descriptors for Hopper's tensor copies, over (dim, token in page, head, page).
struct TensorMaps {
  struct alignas(64) Map {
    uint64_t opaque[16];  // NOLINT(modernize-avoid-c-arrays): device code has no std::array.
  };
  Map keys;
  Map values;
  int32_t box_tokens;  // Tokens per copy; 0 if this cache has no maps.
};

struct WriteParams {
  Shape shape;
  Cache cache;
  NewTokens source;
  Indices slots;
  int32_t tokens;
  Packing packing;
};

struct CopyParams {
  Shape shape;
  Cache cache;
  Indices sources;
  Indices destinations;
  int32_t count;
  Packing packing;
};

struct MergePairParams {
  struct Result {
    RowTensor output;
    RowTensor lse;
  };
  Result first;
  Result second;
  Result merged;
  int32_t tokens;
  int32_t heads;
  int32_t dim;
  Element type;
  float empty_lse;
};

}  // namespace quire::cuda
