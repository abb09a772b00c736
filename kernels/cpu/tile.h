// What the attention bodies work on: a block of query rows and a tile of keys.

#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "kernels/cpu/element.h"

namespace quire::cpu {

inline constexpr int kTileKeys = 64;
inline constexpr int kDimMultiple = 8;  // Head dims are multiples of this.
inline constexpr int kMaxDim = 1024;
inline constexpr int kDecodeRows = 8;  // The most rows that the decode body takes.

// Keys `first` to `first + count - 1` of a sequence. Entries past `count` repeat the last one, so
// that a body may read whole groups of keys without touching memory outside the sequence.
struct KeyTile {
  int first = 0;
  int count = 0;
  std::array<const std::byte*, kTileKeys> keys;
  std::array<const std::byte*, kTileKeys> values;
  std::array<int32_t, kTileKeys> positions;  // For ALiBi.
};

// One KV head of a tile: the offsets, in bytes, are added to each of the tile's pointers.
struct HeadTile {
  const KeyTile* tile = nullptr;
  int64_t key_offset = 0;
  int64_t value_offset = 0;

  const std::byte* key(int index) const { return tile->keys[index] + key_offset; }
  const std::byte* value(int index) const { return tile->values[index] + value_offset; }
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
  Element kv_element = Element::kFloat32;
  int key_dim = 0;
  int value_dim = 0;
  bool latent = false;  // A value is the start of its key.
};

// The running softmax of some query rows that share a KV head.
//
// `queries` and `outputs` are stored in panels, [rows / panel_rows][dim][panel_rows]. The decode
// body has panels of one row, which is plain row-major order. Rows past `rows`, up to the multiple
// that the body works in, have zero queries; their results are not used.
struct BlockState {
  HeadShape shape;
  float soft_cap = 0;
  int rows = 0;
  RowMask* masks = nullptr;
  float* queries = nullptr;  // Already scaled.
  float* outputs = nullptr;  // Not yet divided by `sums`.
  float* maxima = nullptr;
  float* sums = nullptr;
};

// Floats of scratch that a body needs while it works on one tile.
inline constexpr int kMaxPanelRows = 48;
inline constexpr int kPaddedTileKeys = kTileKeys + kDimMultiple;
inline constexpr int kRowPadding = 16;  // Keeps the rows of a widened tile in different cache sets.
constexpr size_t TileScratchFloats(const HeadShape& shape) {
  return size_t{kPaddedTileKeys} *
         (kMaxPanelRows + shape.key_dim + shape.value_dim + 2 * kRowPadding);
}

}  // namespace quire::cpu
