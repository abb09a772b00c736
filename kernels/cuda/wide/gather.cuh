// A warp gathers a wide piece's queries, keys or values into a tile of 16-bit rows.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/page_walk.h"
#include "kernels/cuda/common/query_rows.h"
#include "kernels/cuda/common/row_copy.cuh"
#include "kernels/cuda/ptx/math.cuh"

namespace quire::cuda {

inline constexpr int kPanelDims = kPanelBytes / 2;

// kNoPage for a key that no query of the sequence sees.
QUIRE_DEVICE uint64_t ReadKeyEntry(const AttendParams& params, const PagedTensor& tensor,
                                   const Piece& piece, int key) {
  const Sequence& sequence = piece.sequence;
  return ReadEntry(params.cache.paging, tensor.entries, sequence.table, key,
                   KeyRange{sequence.first_key, sequence.end_key}.Contains(key));
}

template <int kTileRows, int kRows, int kPanels>
struct KeyGather {
  // Starts kPanels panels of kRows rows, from `first_panel` on. Lane r gives row r, or null. FP8
  // lands in the first half of each chunk, and needs WidenInPlace once it has.
  static QUIRE_DEVICE void Start(bool is_fp8, const PagedTensor& tensor, const char* row,
                                 int first_panel, uint32_t rows) {
    using Copy = RowCopy<kTileRows, kRows, kPanels * kPanelChunks, 2>;
    const int skipped = first_panel * (is_fp8 ? kPanelDims : kPanelBytes);
    if (row != nullptr) row += skipped;
    rows += first_panel * kTileRows * kPanelBytes;
    if (is_fp8) {
      Copy::template Start<kChunkBytes / 2, kChunkBytes / 2>(rows, row, tensor.row_bytes - skipped);
    } else {
      Copy::Start(rows, row, tensor.row_bytes - skipped);
    }
  }
};

// For kRows rows of one panel, which this warp gathered and has waited for.
template <Element kType, int kRows, typename Way>
QUIRE_DEVICE void WidenInPlace(uint32_t rows, Way way) {
  constexpr int kWarpBytes = kWarpSize * kChunkBytes;
  constexpr int kBatch = kRows % 16 == 0 ? 4 : 2;
  const uint32_t first = rows + (LaneHere() * kChunkBytes);
  __syncwarp();
#pragma unroll 1
  for (uint32_t at = first; at != first + (kRows * kPanelBytes); at += kBatch * kWarpBytes) {
    uint2 bytes[kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) bytes[i] = LoadShared(at + (i * kWarpBytes));
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const uint2 low = WidenFp8<kType>(bytes[i].x, way);
      const uint2 high = WidenFp8<kType>(bytes[i].y, way);
      StoreShared(at + (i * kWarpBytes), {low.x, low.y, high.x, high.y});
    }
  }
}

// Starts 16 rows of queries on their way into kPanels panels of a tile.
template <int kTileRows, int kPanels>
QUIRE_DEVICE void GatherQueries(const AttendParams& params, const RowTensor& tensor, int dim,
                                const Piece& piece, int first_row, uint32_t tile) {
  const int row = first_row + (LaneHere() % 16);
  const char* source = AddressOf(tensor, WideRowOf(params, piece, row));
  RowCopy<kTileRows, 16, kPanels * kPanelChunks, 2>::Start(
      tile + (first_row * kPanelBytes), row < piece.rows ? source : nullptr, 2 * dim);
}

}  // namespace quire::cuda
