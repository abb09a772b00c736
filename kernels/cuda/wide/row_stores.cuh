// Stores row r of a lane's two straight from accumulators, which are laid out as in tile_rows.cuh
// and begin at `first_column`. The row's four lanes first trade columns, so that each store writes
// 16 bytes. Nothing is stored from `columns` on.

#pragma once

#include <cstdint>

#include "kernels/cuda/ptx/grid.cuh"
#include "kernels/cuda/ptx/math.cuh"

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
    if (column + (2 * i) < columns) *reinterpret_cast<float4*>(to + (2 * i)) = four;
  }
}

template <Element kType, int kCount>
QUIRE_DEVICE void StoreScaledRow(char* row, int first_column, int columns, int r,
                                 const float (&output)[kCount], float factor) {
  const int lane = LaneHere();
  const int column = first_column + (8 * (lane % 4));
  char* to = row + (2 * column);
#pragma unroll
  for (int i = 0; i < kCount; i += 16) {
    const auto pair = [&](int j) {
      const float* own = &output[i + (4 * j) + (2 * r)];
      return Pack<kType>(own[0] * factor, own[1] * factor);
    };
    uint4 eight = {pair(0), pair(1), pair(2), pair(3)};
    Trade<1>(lane, eight.x, eight.y);
    Trade<1>(lane, eight.z, eight.w);
    Trade<2>(lane, eight.x, eight.z);
    Trade<2>(lane, eight.y, eight.w);
    if (column + (2 * i) < columns) *reinterpret_cast<uint4*>(to + (4 * i)) = eight;
  }
}

}  // namespace quire::cuda
