// ALiBi and masks, for both bodies. Few scores are masked, so scalar code serves.

#pragma once

#include <algorithm>
#include <cstdint>
#include <cstdlib>
#include <limits>
#include <span>
#include <utility>

#include "kernels/cpu/tile.h"

namespace quire::cpu {

// The first and the end of the tile's keys that any of `rows` sees. If none does, end <= first.
inline std::pair<int, int> KeysSeen(std::span<const RowMask> rows, const KeyTile& tile) {
  int32_t first = std::numeric_limits<int32_t>::max();
  int32_t end = 0;
  for (const RowMask& row : rows) {
    first = std::min(first, row.first_key);
    end = std::max(end, row.end_key);
  }
  return {std::clamp(first - tile.first, 0, tile.count),
          std::clamp(end - tile.first, 0, tile.count)};
}

// Biases and masks one row's scores for keys `begin` to `end - 1` of the tile, which lie `stride`
// apart from `scores` on. A masked score is replaced, not added to, since it may be NaN.
inline void BiasAndMask(const RowMask& row, const KeyTile& tile, int begin, int end, float* scores,
                        int64_t stride) {
  constexpr float kMasked = -std::numeric_limits<float>::infinity();
  const auto score = [=](int key) -> float& { return scores[(key - begin) * stride]; };
  const int first_seen = std::clamp(row.first_key - tile.first, begin, end);
  const int end_seen = std::clamp(row.end_key - tile.first, first_seen, end);
  if (row.slope != 0) {
    for (int key = first_seen; key < end_seen; ++key) {
      score(key) -= row.slope * static_cast<float>(std::abs(row.position - tile.positions[key]));
    }
  }
  for (int key = begin; key < first_seen; ++key) score(key) = kMasked;
  for (int key = end_seen; key < end; ++key) score(key) = kMasked;
  if (row.hidden != 0) {
    const int base = row.tree_base - tile.first;
    for (int key = std::max(first_seen, base); key < end_seen; ++key) {
      if ((row.hidden >> (key - base) & 1) != 0) score(key) = kMasked;
    }
  }
}

}  // namespace quire::cpu
