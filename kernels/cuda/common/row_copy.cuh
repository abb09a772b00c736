// A warp gathers rows from anywhere in global memory into a shared tile.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/swizzle.h"
#include "kernels/cuda/params.h"
#include "kernels/cuda/ptx/copy.cuh"
#include "kernels/cuda/ptx/grid.cuh"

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
  // A chunk takes kSourceBytes, in copies of kAlignment bytes.
  template <int kAlignment = kChunkBytes, int kSourceBytes = kChunkBytes,
            Reuse kReuse = Reuse::kLikely>
  static QUIRE_DEVICE void Start(uint32_t rows, const char* source, int row_bytes,
                                 int first_chunk = 0) {
    const int lane = kUnroll < kWarpSize ? LaneHere() : Lane();
    const int chunk = lane % kLanes;
    // Bit `first` says whether the row that this lane reads in that turn exists.
    const uint32_t exist = __ballot_sync(kAllLanes, source != nullptr) >> (lane / kLanes);
    const int bytes_left = row_bytes - (chunk * kSourceBytes);
    // It ends in an XOR so that ptxas cannot keep `rows` apart in a uniform register: with a cache
    // hint, 13.0 encodes that form wrongly.
    const uint32_t first_to =
        (rows + ChunkOffset<kTileRows>(0, first_chunk + chunk) + (lane / kLanes * kPanelBytes)) ^
        (lane / kLanes * kChunkBytes);
#pragma unroll kUnroll
    for (int first = 0; first < kRows; first += kRowsAtOnce) {
      const int row = first + (lane / kLanes);
      const char* from = FromLane(source, row) + (chunk * kSourceBytes);
      // Four rows further on, the swizzle flips the chunk's top bit.
      const uint32_t to = (first_to ^ (first % 8 * kChunkBytes)) + (first * kPanelBytes);
#pragma unroll
      for (int round = 0; round < kRounds; ++round) {
        if ((round + 1) * kLanes > kChunks && (round * kLanes) + chunk >= kChunks) continue;
#pragma unroll
        for (int byte = 0; byte < kSourceBytes; byte += kAlignment) {
          const int offset = (round * kLanes * kSourceBytes) + byte;
          const uint32_t wanted = offset < bytes_left ? exist : 0;
          CopyAsync<kAlignment, kReuse>(to + (round * kTileRows * kPanelBytes) + byte,
                                        from + offset, (wanted & (1U << first)) == 0);
        }
      }
    }
  }

  // The same for rows of a cache that are read once, as they are stored.
  template <Element kKvType>
  static QUIRE_DEVICE void StartStored(const Cache& cache, uint32_t rows, const char* source,
                                       int row_bytes, int first_chunk = 0) {
    if (kKvType == Element::kFp8 && cache.half_aligned) {
      Start<kChunkBytes / 2>(rows, source, row_bytes, first_chunk);
    } else {
      Start<kChunkBytes, kChunkBytes, Reuse::kNever>(rows, source, row_bytes, first_chunk);
    }
  }
};

}  // namespace quire::cuda
