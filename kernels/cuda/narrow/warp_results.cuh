// Where a narrow block's warps meet at the end of a piece. Each hands in its rows through a free
// stage of its ring, and any thread can then add up four columns over several warps.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/results.cuh"
#include "kernels/cuda/narrow/limits.h"
#include "kernels/cuda/ptx/grid.cuh"

namespace quire::cuda {

struct WarpSet {
  int first;
  int step;
  int count;  // 1, 2, 4 or 8.
};

// Lives in shared memory. A warp's rows have kColumns columns.
class WarpResults {
 public:
  template <int kColumns, typename Rows>
  QUIRE_DEVICE void HandIn(const Rows& rows, int warp, char* memory, uint32_t offset) {
    if (Lane() == 0) offsets_[warp] = offset;
    auto* values = reinterpret_cast<float*>(memory + offset);
    rows.Export(
        [&](int row, RowTotal total) { totals_[warp][row] = total; },
        [&](int row, int column, float value) { values[IndexOf<kColumns>(row, column)] = value; });
  }

  // REQUIRES: a barrier since HandIn.
  template <int kColumns>
  QUIRE_DEVICE Partial Sum(const char* memory, WarpSet warps, int row, int column) const {
    const int index = IndexOf<kColumns>(row, column);
    // Unrolled for each count, so that all the loads are in flight together.
    if (warps.count == 8) return SumOf<8>(memory, warps, row, index);
    if (warps.count == 4) return SumOf<4>(memory, warps, row, index);
    return warps.count == 2 ? SumOf<2>(memory, warps, row, index)
                            : SumOf<1>(memory, warps, row, index);
  }

  bool is_last_part;  // For the thread that learns it to tell the others.

 private:
  // The XOR keeps the lanes of a store in different banks.
  template <int kColumns>
  static QUIRE_DEVICE int IndexOf(int row, int column) {
    return (row * kColumns) + (column ^ ((row & 6) * 4));
  }

  template <int kCount>
  QUIRE_DEVICE Partial SumOf(const char* memory, WarpSet warps, int row, int index) const {
    Partial parts[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int warp = warps.first + (i * warps.step);
      const float* values = reinterpret_cast<const float*>(memory + offsets_[warp]) + index;
      parts[i] = {totals_[warp][row], *reinterpret_cast<const float4*>(values)};
    }
    if (kCount == 1) return parts[0];
    Partial sum;
    sum.Add(parts);
    return sum;
  }

  RowTotal totals_[kMaxNarrowWarps][kMaxWarpRows];
  uint32_t offsets_[kMaxNarrowWarps];
};
static_assert(sizeof(WarpResults) <= kWarpResultsBytes);

}  // namespace quire::cuda
