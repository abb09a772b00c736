// The layout of every shared tile: panels of 128-byte rows, each row's 16-byte chunks permuted by
// its number. Tensor copies write it, wgmma reads it, and ldmatrix has no bank conflicts on it.

#pragma once

#include <cstdint>

#include "kernels/cuda/portable.h"

namespace quire::cuda {

// A tile starts on a multiple of eight rows.
inline constexpr int kPanelBytes = 128;
inline constexpr int kTileAlignment = 8 * kPanelBytes;
inline constexpr int kChunkBytes = 16;
inline constexpr int kPanelChunks = kPanelBytes / kChunkBytes;

template <int kRows>
QUIRE_PORTABLE constexpr uint32_t ChunkOffset(uint32_t row, uint32_t chunk) {
  return ((chunk / kPanelChunks) * (kRows * kPanelBytes)) + (row * kPanelBytes) +
         (((chunk ^ row) % kPanelChunks) * kChunkBytes);
}

// The chunk that is `rows` and `chunks` on from the one at `address`, at the cost of one XOR when
// both are constants.
// REQUIRES: the tile is aligned to 128 bytes, `rows` is a multiple of 8, and adding `chunks` within
// a panel carries nowhere.
template <int kRows>
QUIRE_PORTABLE constexpr uint32_t ChunkAfter(uint32_t address, uint32_t rows, uint32_t chunks) {
  return (address ^ ((chunks % kPanelChunks) * kChunkBytes)) +
         (((chunks / kPanelChunks) * (kRows * kPanelBytes)) + (rows * kPanelBytes));
}

// Where a lane points ldmatrix to read a 16 x 16 block as four matrices, the second of which is
// below the first, or beside it.
template <int kRows>
QUIRE_PORTABLE constexpr uint32_t BlockDownward(uint32_t lane) {
  return ChunkOffset<kRows>(lane % 16, lane / 16);
}

template <int kRows>
QUIRE_PORTABLE constexpr uint32_t BlockAcross(uint32_t lane) {
  return ChunkOffset<kRows>((lane % 8) + (8 * (lane / 16)), (lane / 8) % 2);
}

}  // namespace quire::cuda
