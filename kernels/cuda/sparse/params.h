// What the sparse kernels take besides AttendParams, whose mask they leave to the plan's Tokens.

#pragma once

#include <cstdint>

#include "kernels/cuda/params.h"

namespace quire::cuda {

// Each token's keys in one cache.
struct KeyList {
  Cache cache;
  RowTensor entries;  // Without them, the list is every key that the token's mask allows.
  RowTensor counts;
  Divisor span;
  int32_t length;  // In keys: `span` for each entry.
  int32_t slots;   // How many the cache has, or kNone if the entries are positions.
};

// How a call is divided. A piece is one token, KV head, tile of rows and part of the lists.
struct SparseSplit {
  Divisor parts;
  Divisor row_tiles;
  int32_t tile_rows;
  int32_t pieces;
  int32_t merge_shift;  // So many times are the merge's lanes halved, to share a row's parts.
};

inline constexpr int kSparseLists = 2;

struct SparseParams {
  // Null if every sequence has `even_tokens` and the entries are slots: there is then no plan.
  const Token* tokens;
  Divisor even_tokens;
  Divisor kv_heads;
  SparseSplit split;
  Packing packing;
  RowTensor max_scores;
  bool lse_omits_sinks;
  KeyList lists[kSparseLists];  // NOLINT(modernize-avoid-c-arrays): for device code.
};

// A lane of the merge has so many parts in flight.
inline constexpr int kSparseMergeLoads = 8;

// The merge gives each row this many warps.
QUIRE_PORTABLE int32_t MergeWarps(const Shape& shape, const SparseSplit& split) {
  return CeilDiv(shape.value_dim << split.merge_shift, 4 * kWarpSize);
}

}  // namespace quire::cuda
