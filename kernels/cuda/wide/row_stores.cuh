// Stores row r of a lane's two straight from accumulators, which are laid out as in tile_rows.cuh
// and begin at `first_column`. The row's four lanes first trade columns, so that each store writes
// 16 bytes. Nothing is stored from `columns` on.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/swizzle.h"
#include "kernels/cuda/ptx/copy.cuh"
#include "kernels/cuda/ptx/grid.cuh"
#include "kernels/cuda/ptx/math.cuh"
#include "kernels/cuda/ptx/mma.cuh"

namespace quire::cuda {

// Of two lanes that differ in bit kMask, the lower ends with both `first`s, and the other with both
// `second`s.
template <int kMask, typename T>
QUIRE_DEVICE void Trade(int lane, T& first, T& second) {
  const bool upper = (lane & kMask) != 0;
  const T received = FromLaneXor(upper ? first : second, kMask);
  first = upper ? received : first;
  second = upper ? second : received;
}

template <int kCount>
QUIRE_DEVICE void StoreFloatRow(float* row, int first_column, int columns, int r,
                                const float (&output)[kCount]) {
  const int lane = LaneHere();
  const int column = first_column + (8 * (lane % 2)) + (2 * (lane & 2));
  float* to = row + column;
#pragma unroll
  for (int i = 0; i < kCount; i += 8) {
    const float* own = &output[i + (2 * r)];
    float4 four = {own[0], own[1], own[4], own[5]};
    Trade<1>(lane, four.x, four.z);
    Trade<1>(lane, four.y, four.w);
    if (2 * i < columns - column) StoreGlobal(reinterpret_cast<float4*>(to + (2 * i)), four);
  }
}

// The row is stored in kType, or else in `type`, which is FP8 or, with kMayBeBFloat16, bf16.
template <Element kType, bool kMayBeBFloat16 = false, int kCount>
QUIRE_DEVICE void StoreScaledRow(char* row, int first_column, int columns, int r,
                                 const float (&output)[kCount], float factor,
                                 Element type = kType) {
  uint32_t pairs[kCount / 4];
  const auto pack = [&](auto narrow) {
#pragma unroll
    for (int j = 0; j < kCount / 4; ++j) {
      const float* own = &output[(4 * j) + (2 * r)];
      pairs[j] = narrow(own[0] * factor, own[1] * factor);
    }
  };
  if (type == kType) {
    pack([](float low, float high) { return Pack<kType>(low, high); });
  } else if (kMayBeBFloat16 && type == Element::kBFloat16) {
    pack([](float low, float high) { return Pack<Element::kBFloat16>(low, high); });
  } else {
    pack([](float low, float high) { return PackFp8(low, high); });
  }
  const int lane = LaneHere();
  const int column = first_column + (8 * (lane % 4));
  const bool is_fp8 = type == Element::kFp8;
  char* to = row + (is_fp8 ? column : 2 * column);
#pragma unroll
  for (int j = 0; j < kCount / 4; j += 4) {
    uint4 eight = {pairs[j], pairs[j + 1], pairs[j + 2], pairs[j + 3]};
    Trade<1>(lane, eight.x, eight.y);
    Trade<1>(lane, eight.z, eight.w);
    Trade<2>(lane, eight.x, eight.z);
    Trade<2>(lane, eight.y, eight.w);
    const uint2 bytes = {__byte_perm(eight.x, eight.y, 0x5410),
                         __byte_perm(eight.z, eight.w, 0x5410)};
    const bool exists = 8 * j < columns - column;
    if (exists && !is_fp8) StoreGlobal(reinterpret_cast<uint4*>(to + (16 * j)), eight);
    if (exists && is_fp8) StoreGlobal(reinterpret_cast<uint2*>(to + (8 * j)), bytes);
  }
}

// Stores all the warp's 16 rows through a tile of its own in shared memory, which takes a third of
// the instructions. Lane 4g + r has the address of row g + 8r, or null. With `is_fp8` they are
// narrowed once more on their way out.
template <Element kType, int kCount>
QUIRE_DEVICE void StoreStagedRows(char* address, int columns, const float (&output)[kCount],
                                  const float (&factors)[2], bool is_fp8, uint32_t tile) {
  constexpr int kChunks = kCount / 4;
  const int lane = LaneHere();
  const uint32_t first = tile + BlockDownward<16>(lane);
#pragma unroll
  for (int chunk = 0; chunk < kChunks; chunk += 2) {
    uint32_t pairs[4];
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float* own = &output[(4 * chunk) + (2 * i)];
      pairs[i] = Pack<kType>(own[0] * factors[i % 2], own[1] * factors[i % 2]);
    }
    StoreMatrices(ChunkAfter<16>(first, 0, chunk), pairs);
  }
  __syncwarp();
  const int chunk = lane % kPanelChunks;
  const auto store_four_rows = [&](int rows, auto narrow) {
    const int row = rows + (lane / kPanelChunks);
    char* to = FromLane(address, (4 * (row % 8)) + (rows / 8));
#pragma unroll
    for (int on = 0; on < kChunks; on += kPanelChunks) {
      auto eight = narrow(LoadSharedChunk(tile + ChunkOffset<16>(row, on + chunk)));
      if (to != nullptr && 8 * (on + chunk) < columns) {
        StoreGlobal(reinterpret_cast<decltype(eight)*>(to) + chunk + on, eight);
      }
    }
  };
  if (is_fp8) {
    const auto four = [](uint32_t first, uint32_t second) {
      const float2 low = Unpack<kType>(first);
      const float2 high = Unpack<kType>(second);
      return PackFp8(low.x, low.y) | (PackFp8(high.x, high.y) << 16);
    };
#pragma unroll 1
    for (int rows = 0; rows < 16; rows += 4) {
      store_four_rows(rows,
                      [&](uint4 all) { return uint2{four(all.x, all.y), four(all.z, all.w)}; });
    }
  } else {
#pragma unroll
    for (int rows = 0; rows < 16; rows += 4) store_four_rows(rows, [](uint4 all) { return all; });
  }
  __syncwarp();
}

}  // namespace quire::cuda
