// Finishes the rows that pieces left in parts, on every block of a grid.
//
// The reads are few and far apart, so what counts is having them all in flight. With few parts, a
// lane takes four columns of several rows. With many, it takes one row, and lanes divide the parts.

#pragma once

#include <cstring>

#include "kernels/cuda/common/results.cuh"
#include "kernels/cuda/ptx/grid.cuh"

namespace quire::cuda {

inline constexpr int kMergeLoads = 16;  // That a lane has in flight.

// Reads past L1: the plan may be read before the wait for the previous kernel.
template <typename T>
QUIRE_DEVICE T LoadRecord(const T* record) {
  uint4 words[sizeof(T) / sizeof(uint4)];
#pragma unroll
  for (int i = 0; i < sizeof(T) / sizeof(uint4); ++i) {
    words[i] = __ldcg(reinterpret_cast<const uint4*>(record) + i);
  }
  T value;
  memcpy(&value, words, sizeof(T));
  return value;
}

// Over the lanes that hold the same columns.
QUIRE_DEVICE void AddAcrossLanes(Partial& sum, int first_mask) {
#pragma unroll 1
  for (int mask = first_mask; mask < kWarpSize; mask *= 2) {
    const auto across = [mask](float value) { return FromLaneXor(value, mask); };
    const Partial other[] = {
        {{across(sum.total.max), across(sum.total.sum)},
         {across(sum.output.x), across(sum.output.y), across(sum.output.z), across(sum.output.w)}}};
    sum.Add(other);
  }
}

// An item is kRows rows of a task, and as many columns as `32 >> part_shift` lanes cover.
template <int kRows, typename WaitForParts>
QUIRE_DEVICE void MergeItems(const AttendParams& params, int tasks, int part_shift, int warp,
                             int warps, WaitForParts wait_for_parts) {
  const int lanes = kWarpSize >> part_shift;
  const int column_groups = CeilDiv(params.shape.value_dim << part_shift, 4 * kWarpSize);
  const int first_part = Lane() >> (5 - part_shift);
  const int blocks = static_cast<int>(gridDim.x);
  const int items = tasks * column_groups * (kMergeTaskRows / kRows);
  struct Item {
    MergeTask task;
    int row;
    int column;
  };
  const auto describe = [&](int index) -> Item {
    const int rest = index / column_groups;
    return {LoadRecord(params.work.merge_tasks + (rest % tasks)), rest / tasks * kRows,
            4 * ((index % column_groups * lanes) + (Lane() & (lanes - 1)))};
  };
  int index = (warp * blocks) + static_cast<int>(blockIdx.x);
  Item next = describe(index);
  wait_for_parts();
#pragma unroll 1
  while (index < items) {
    const auto [task, row, column] = next;
    index += warps * blocks;
    if (index < items) next = describe(index);
    if (row >= task.rows) continue;

    const int rows = column < params.shape.value_dim ? task.rows - row : 0;
    Partial sums[kRows];
#pragma unroll 1
    for (int list = task.shared.count > 0 ? 0 : 1; list < 2; ++list) {
      const PartList parts = list == 0 ? PartList(task.shared) : PartList(task.own);
      AddParts<kMergeLoads / kRows>(params, parts, first_part, 1 << part_shift, row, rows, column,
                                    sums);
    }
    if constexpr (kRows == 1) AddAcrossLanes(sums[0], lanes);
    const Sequence sequence = {.index = task.sequence, .first_token = task.first_token};
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (r >= rows || first_part > 0) continue;
      StoreOutput(params, RowOf(params.shape, sequence, task.kv_head, task.first_row + row + r),
                  task.kv_head, column, sums[r]);
    }
  }
}

// By `warps` warps of every block. Each calls wait_for_parts() once, as late as it can.
// REQUIRES: there are tasks.
template <typename WaitForParts>
QUIRE_DEVICE void RunMergeTasks(const AttendParams& params, const WorkCounts& counts, int warp,
                                int warps, WaitForParts wait_for_parts) {
  if (counts.most_parts <= 8 &&
      counts.merge_tasks * params.shape.value_dim > 8 * warps * gridDim.x) {
    MergeItems<4>(params, counts.merge_tasks, 0, warp, warps, wait_for_parts);
  } else {
    int part_shift = 0;
    while (part_shift < 3 && kMergeLoads << part_shift < counts.most_parts) ++part_shift;
    MergeItems<1>(params, counts.merge_tasks, part_shift, warp, warps, wait_for_parts);
  }
}

}  // namespace quire::cuda
