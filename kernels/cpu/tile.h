// What the attention bodies work on: a block of query rows and a tile of keys.

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/cpu/element.h"
#include "kernels/cpu/pair_unit.h"

namespace quire::cpu {

inline constexpr int kTileKeys = 64;
inline constexpr int kDimMultiple = 8;  // Head dims are multiples of this.
inline constexpr int kMaxDim = 1024;
// The most rows and KV heads that the decode body takes.
inline constexpr int kDecodeRows = 8;
inline constexpr int kDecodeHeads = 8;
inline constexpr int kPassRows = 4;  // It takes this many rows at once.
// And this many keys. In the usual layout each is in a memory page of its own, and reading sixteen
// pages side by side is a quarter slower than reading eight.
inline constexpr int kGroupKeys = 8;

// Where the keys, or the values, of a tile lie. Entries past the tile's count repeat the last one,
// so that a body may read whole groups of keys without touching memory outside the sequence.
struct TileRows {
  std::array<const std::byte*, kTileKeys> first_head;
  int64_t head_stride = 0;  // In bytes.
};

// Keys `first` to `first + count - 1` of a sequence, on a block's KV heads.
struct KeyTile {
  int first = 0;
  int count = 0;
  TileRows keys;
  TileRows values;
  std::array<int32_t, kTileKeys> positions;  // For ALiBi.
};

// Which keys one query row sees, and how they are biased.
struct RowMask {
  int32_t first_key = 0;
  int32_t end_key = 0;
  // Bit b hides key tree_base + b.
  uint64_t hidden = 0;
  int32_t tree_base = 0;
  // ALiBi adds -slope * |position - the key's position|.
  float slope = 0;
  int64_t position = 0;
};

struct HeadShape {
  Element query_element = Element::kFloat32;
  Element kv_element = Element::kFloat32;
  int key_dim = 0;
  int value_dim = 0;
  bool latent = false;  // A value is the start of its key.
};

// The running softmax of the same query rows on each of a run of KV heads.
//
// `queries` and `outputs` are stored in panels, [rows / panel_rows][dim][panel_rows]. The decode
// body has panels of one row, which is plain row-major order. Each head's rows are padded to the
// multiple that the body works in, with zero queries whose results are not used. The pair body's
// panels of queries start at the same places, but hold [Pair of dims][panel_rows], not yet scaled.
struct BlockState {
  HeadShape shape;
  const PairUnit* pair_unit = nullptr;  // The pair body alone reads this and `scale`.
  float scale = 1;
  float soft_cap = 0;
  int heads = 0;
  int rows = 0;  // On each head.
  int padded_rows = 0;
  RowMask* masks = nullptr;
  float* queries = nullptr;  // Already scaled.
  float* outputs = nullptr;  // Not yet divided by `sums`.
  float* maxima = nullptr;
  float* sums = nullptr;
};

// One token's indexer heads, in panels as a prefill body's queries are. Both arrays are aligned as
// a block's, and padded with zeros to a multiple of kMaxPanelRows heads.
struct IndexQuery {
  int heads = 0;
  int dim = 0;
  const float* panels = nullptr;
  const float* weights = nullptr;
};

// Floats of scratch that a body needs while it works on one tile.
inline constexpr int kMaxPanelRows = 48;
inline constexpr int kPaddedTileKeys = kTileKeys + kDimMultiple;
inline constexpr int kRowPadding = 16;  // Keeps the rows of a widened tile in different cache sets.
constexpr size_t TileScratchFloats(const HeadShape& shape) {
  return size_t{kPaddedTileKeys} *
         (kMaxPanelRows + shape.key_dim + shape.value_dim + 2 * kRowPadding);
}
static_assert(TileScratchFloats({}) >= size_t{kDecodeHeads} * kDecodeRows * kTileKeys,
              "The decode body keeps the scores of all its heads.");

}  // namespace quire::cpu
