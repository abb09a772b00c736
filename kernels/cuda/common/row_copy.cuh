// A warp gathers rows from anywhere in global memory into a shared tile.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/page_walk.h"
#include "kernels/cuda/common/query_rows.h"
#include "kernels/cuda/common/swizzle.h"
#include "kernels/cuda/ptx/copy.cuh"
#include "kernels/cuda/ptx/grid.cuh"
#include "kernels/cuda/ptx/math.cuh"

namespace quire::cuda {

// Fills kChunks chunks of kRows rows, in a tile of kTileRows rows. Lane r gives the source of row
// r. A null source, and whatever lies past `row_bytes`, becomes zeros: 0 * NaN would be NaN.
// kUnroll trades registers for speed.
template <int kTileRows, int kRows, int kChunks, int kUnroll = kWarpSize>
struct RowCopy {
  // Eight lanes read one row together, so that a request is a whole cache line.
  static constexpr int kLanes = Min(kChunks, kPanelChunks);
  static constexpr int kRowsAtOnce = kWarpSize / kLanes;
  static constexpr int kRounds = CeilDiv(kChunks, kLanes);
  static_assert(kRows <= kWarpSize && kRows % 8 == 0);

  // Starts the copies. `rows` is the address of the first row, which is a multiple of 8.
  template <int kAlignment = kChunkBytes>
  static QUIRE_DEVICE void Start(uint32_t rows, const char* source, int row_bytes,
                                 int first_chunk = 0) {
    const int lane = kUnroll == 1 ? LaneHere() : Lane();
    const int chunk = lane % kLanes;
    // Bit `first` says whether the row that this lane reads in that turn exists.
    const uint32_t exist = __ballot_sync(kAllLanes, source != nullptr) >> (lane / kLanes);
    const int bytes_left = row_bytes - (chunk * kChunkBytes);
#pragma unroll kUnroll
    for (int first = 0; first < kRows; first += kRowsAtOnce) {
      const int row = first + (lane / kLanes);
      const char* from = FromLane(source, row) + (chunk * kChunkBytes);
      const uint32_t to = rows + ChunkOffset<kTileRows>(row, first_chunk + chunk);
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        if ((round + 1) * kLanes > kChunks && (round * kLanes) + chunk >= kChunks) continue;
#pragma unroll
        for (int byte = 0; byte < kChunkBytes; byte += kAlignment) {
          const int offset = (round * kPanelBytes) + byte;
          const uint32_t wanted = offset < bytes_left ? exist : 0;
          CopyAsync<kAlignment>(to + (round * kTileRows * kPanelBytes) + byte, from + offset,
                                (wanted & (1U << first)) == 0);
        }
      }
    }
  }

  // The same for rows of a cache, as they are stored.
  template <Element kKvType>
  static QUIRE_DEVICE void StartStored(const Cache& cache, uint32_t rows, const char* source,
                                       int row_bytes, int first_chunk = 0) {
    if (kKvType == Element::kFp8 && cache.half_aligned) {
      Start<kChunkBytes / 2>(rows, source, row_bytes, first_chunk);
    } else {
      Start(rows, source, row_bytes, first_chunk);
    }
  }

  // Reads FP8 rows and stores them as kType, before returning.
  template <Element kType>
  static QUIRE_DEVICE void Widen(uint32_t rows, const char* source, int row_bytes) {
    static_assert(kChunks % kPanelChunks == 0);
    constexpr int kSourceChunk = kChunkBytes / 2;
    const int lane = LaneHere();
    const int chunk = lane % kLanes;
#pragma unroll 1
    for (int row = lane / kLanes; row < kRows; row += kRowsAtOnce) {
      const char* from = FromLane(source, row);
      uint2 bytes[kRounds] = {};
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        const int offset = ((round * kLanes) + chunk) * kSourceChunk;
        if (from != nullptr && offset < row_bytes) {
          bytes[round] = *reinterpret_cast<const uint2*>(from + offset);
        }
      }
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        const uint2 low = WidenFp8<kType>(bytes[round].x);
        const uint2 high = WidenFp8<kType>(bytes[round].y);
        StoreShared(rows + ChunkOffset<kTileRows>(row, chunk) + (round * kTileRows * kPanelBytes),
                    {low.x, low.y, high.x, high.y});
      }
    }
  }
};

// Starts kRows keys from `first_key` on their way into 16-bit rows, for a wide kernel. Takes
// kPanels panels of each, from element `first_dim` on.
template <Element kType, int kTileRows, int kRows, int kPanels>
QUIRE_DEVICE void GatherKeys(const AttendParams& params, const PagedTensor& tensor,
                             const Piece& piece, int first_key, int first_dim, uint32_t rows) {
  using Copy = RowCopy<kTileRows, kRows, kPanels * kPanelChunks, 1>;
  const bool widens = params.shape.kv_type == Element::kFp8;
  const int skipped_bytes = widens ? first_dim : 2 * first_dim;
  const int key = first_key + (LaneHere() % kRows);
  const bool exists = KeyRange{piece.sequence.first_key, piece.sequence.kv_len}.Contains(key);
  const char* source =
      FindRow(params.cache.paging, tensor, piece.sequence.table, key, piece.kv_head, exists);
  if (source != nullptr) source += skipped_bytes;
  if (widens) {
    // All the rows are asked for at once here, because Widen can hold only four in registers.
    for (int byte = 0; source != nullptr && byte < Min(kPanels * 64, tensor.row_bytes);
         byte += kPanelBytes) {
      PrefetchToL2(source + byte);
    }
    Copy::template Widen<kType>(rows, source, tensor.row_bytes - skipped_bytes);
  } else {
    Copy::Start(rows, source, tensor.row_bytes - skipped_bytes);
  }
}

// Starts 16 rows of a wide piece's queries on their way into kPanels panels of a tile.
template <int kTileRows, int kPanels>
QUIRE_DEVICE void GatherQueries(const AttendParams& params, const RowTensor& tensor, int dim,
                                const Piece& piece, int first_row, uint32_t tile) {
  const int row = first_row + (LaneHere() % 16);
  const char* source = AddressOf(tensor, WideRowOf(params, piece, row));
  RowCopy<kTileRows, 16, kPanels * kPanelChunks, 1>::Start(
      tile + (first_row * kPanelBytes), row < piece.rows ? source : nullptr, 2 * dim);
}

}  // namespace quire::cuda
