// Where a narrow block's warps meet at the end of a piece. Each hands in its rows through a free
// stage of its ring, and any thread can then add up four columns over several warps, or over the
// blocks of a cluster.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/results.cuh"
#include "kernels/cuda/narrow/limits.h"
#include "kernels/cuda/ptx/cluster.cuh"
#include "kernels/cuda/ptx/grid.cuh"

namespace quire::cuda {

// Four columns of one row of what a warp has handed in.
struct Cell {
  int warp;
  int row;
  int column;
};

// Lives in shared memory. A warp's rows have kColumns columns.
class WarpResults {
 public:
  template <int kColumns, typename Rows>
  QUIRE_DEVICE void HandIn(const Rows& rows, int warp, char* memory, uint32_t offset) {
    if (Lane() == 0) offsets_[warp] = offset;
    auto* values = reinterpret_cast<float*>(memory + offset);
    rows.Export(
        [&](int row, RowTotal total) { totals_[warp][row] = block_totals_[warp][row] = total; },
        [&](int row, int column, float value) { values[IndexOf<kColumns>(row, column)] = value; });
  }

  // Over `count` warps, `step` apart. REQUIRES: a barrier since HandIn; `count` is 1, 2, 4 or 8.
  template <int kColumns>
  QUIRE_DEVICE Partial Sum(char* memory, Cell cell, int step, int count) const {
    // Unrolled for each count, so that all the loads are in flight together.
    if (count == 8) return SumOf<kColumns, 8>(memory, cell, step);
    if (count == 4) return SumOf<kColumns, 4>(memory, cell, step);
    return count == 2 ? SumOf<kColumns, 2>(memory, cell, step)
                      : SumOf<kColumns, 1>(memory, cell, 0);
  }

  // Replaces a warp's result with the whole block's, for the cluster to read.
  template <int kColumns>
  QUIRE_DEVICE void Keep(char* memory, Cell cell, const Partial& sum) {
    ValuesOf<kColumns>(memory, cell) = sum.output;
    if (cell.column == 0) block_totals_[cell.warp][cell.row] = sum.total;
  }

  // REQUIRES: every block has handed in at the same offsets, and the cluster has met since.
  template <int kColumns>
  QUIRE_DEVICE Partial SumOverCluster(char* memory, Cell cell, int blocks) const {
    const float4& values = ValuesOf<kColumns>(memory, cell);
    const auto& total = reinterpret_cast<const float2&>(block_totals_[cell.warp][cell.row]);
    Partial parts[kMaxClusterBlocks];
#pragma unroll
    for (int rank = 0; rank < kMaxClusterBlocks; ++rank) {
      if (rank >= blocks) continue;
      const float2 other = LoadFromBlock(rank, total);
      parts[rank] = {{other.x, other.y}, LoadFromBlock(rank, values)};
    }
    Partial sum;
    sum.Add(parts);
    return sum;
  }

  // For the thread that learns something from other blocks to tell the rest of its own.
  int32_t news[3];

 private:
  // The XOR keeps the lanes of a store in different banks.
  template <int kColumns>
  static QUIRE_DEVICE int IndexOf(int row, int column) {
    return (row * kColumns) + (column ^ ((row & 6) * 4));
  }

  template <int kColumns>
  QUIRE_DEVICE float4& ValuesOf(char* memory, Cell cell) const {
    auto* values = reinterpret_cast<float*>(memory + offsets_[cell.warp]);
    return reinterpret_cast<float4&>(values[IndexOf<kColumns>(cell.row, cell.column)]);
  }

  template <int kColumns, int kCount>
  QUIRE_DEVICE Partial SumOf(char* memory, Cell cell, int step) const {
    Partial parts[kCount];
#pragma unroll
    for (int i = 0; i < kCount; ++i, cell.warp += step) {
      parts[i] = {totals_[cell.warp][cell.row], ValuesOf<kColumns>(memory, cell)};
    }
    if (kCount == 1) return parts[0];
    Partial sum;
    sum.Add(parts);
    return sum;
  }

  RowTotal totals_[kMaxNarrowWarps][kMaxWarpRows];
  RowTotal block_totals_[kMaxNarrowWarps][kMaxWarpRows];
  uint32_t offsets_[kMaxNarrowWarps];
};
static_assert(sizeof(WarpResults) <= kWarpResultsBytes);

}  // namespace quire::cuda
