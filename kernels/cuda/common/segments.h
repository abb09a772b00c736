// Fixed places at which a wide piece's keys are divided. Each segment's result is computed from
// nothing, and the results are added in order, either by one block or by the merge.
//
// That gives a row the same bits whether its segments run on one block or on many, which is how a
// batch-invariant plan can use the whole card. It also bounds the error of the tensor cores, which
// truncate as they add.

#pragma once

#include <cstdint>

#include "kernels/cuda/portable.h"
#include "kernels/cuda/work.h"

namespace quire::cuda {

// Counts in tiles. The first 16 segments have 1 << shortest_shift each. From there the length
// doubles after every 8, up to 1 << kLongestShift.
struct Segments {
  static constexpr int32_t kLongestShift = 9;

  int32_t shortest_shift;  // 0 if keys are not divided.

  QUIRE_PORTABLE explicit operator bool() const { return shortest_shift != 0; }

  QUIRE_PORTABLE int32_t IndexOf(int32_t tile) const {
    const int32_t doublings = Doublings(BitWidth(tile >> shortest_shift) - 4);
    return (8 * doublings) + (tile >> (shortest_shift + doublings));
  }

  QUIRE_PORTABLE int32_t FirstTileOf(int32_t index) const {
    const int32_t doublings = Doublings((index / 8) - 1);
    return (index - (8 * doublings)) << (shortest_shift + doublings);
  }

  // The end of the segment that holds `key`, or `end` if that comes first.
  QUIRE_PORTABLE int32_t EndAfter(int32_t key, int32_t tile_keys, int32_t end) const {
    if (!*this) return end;
    return Min(FirstTileOf(IndexOf(key / tile_keys) + 1) * tile_keys, end);
  }

 private:
  QUIRE_PORTABLE int32_t Doublings(int32_t wanted) const {
    return Clamp(wanted, 0, kLongestShift - shortest_shift);
  }
};

QUIRE_PORTABLE WidePiece FirstSegmentOf(const Piece& whole, Segments segments, int32_t tile_keys) {
  WidePiece piece = {whole, whole.key_end, 0};
  piece.key_end = segments.EndAfter(piece.key_begin, tile_keys, piece.whole_end);
  return piece;
}

// REQUIRES: key_end < whole_end.
QUIRE_PORTABLE void MoveToNextSegment(WidePiece& piece, Segments segments, int32_t tile_keys) {
  piece.key_begin = piece.key_end;
  piece.key_end = segments.EndAfter(piece.key_begin, tile_keys, piece.whole_end);
  piece.resumes = 1;
}

}  // namespace quire::cuda
