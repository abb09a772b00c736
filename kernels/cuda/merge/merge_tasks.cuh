// Finishes the rows that pieces left in parts, on many blocks of a grid.
//
// The reads are few and far apart, so what counts is having them all in flight. With few parts, a
// lane takes four columns of several rows. With many, it takes one row, and lanes divide the parts.

#pragma once

#include "kernels/cuda/common/records.cuh"
#include "kernels/cuda/common/results.cuh"
#include "kernels/cuda/ptx/grid.cuh"

namespace quire::cuda {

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
template <int kLoads, int kRows, bool kInOrder, typename WaitForParts>
QUIRE_DEVICE void MergeItems(const AttendParams& params, const WorkCounts& counts, int part_shift,
                             int block, int warp, int warps, WaitForParts wait_for_parts) {
  const int tasks = counts.merge_tasks;
  const int lanes = kWarpSize >> part_shift;
  const int column_groups = CeilDiv(params.shape.value_dim << part_shift, 4 * kWarpSize);
  const int first_part = Lane() >> (5 - part_shift);
  const int items = tasks * column_groups * CeilDiv(counts.most_rows, kRows);
  struct Item {
    MergeRows rows;
    PartList list;  // Lane i has the task's list i.
    int row;
    int column;
  };
  const auto describe = [&](int index) -> Item {
    const int rest = index / column_groups;
    const MergeTask& task = params.work.merge_tasks[rest % tasks];
    return {LoadRecord(&task.rows), LoadRecord(&task.lists[Min(Lane(), kPrefixLevels)]),
            rest / tasks * kRows, 4 * ((index % column_groups * lanes) + (Lane() & (lanes - 1)))};
  };
  // Few items are spread over many SMs.
  const int busy_warps = Min(warps, CeilDiv(items, static_cast<int>(gridDim.x)));
  int index = warp < busy_warps ? (block * busy_warps) + warp : items;
  Item next = describe(index);
  const int stride = wait_for_parts() * busy_warps;
#pragma unroll 1
  while (index < items) {
    const auto [task, own_list, row, column] = next;
    index += stride;
    if (index < items) next = describe(index);
    if (row >= task.rows) continue;

    const int rows = column < params.shape.value_dim ? task.rows - row : 0;
    const int lists = Min(__popc(__ballot_sync(kAllLanes, own_list.count > 0)), 1 + kPrefixLevels);
    Partial sums[kRows];
#pragma unroll 1
    for (int list = 0; list < lists; ++list) {
      AddParts<kLoads / kRows, kInOrder>(params, WordsFromLane(own_list, list), first_part,
                                         1 << part_shift, row, rows, column, sums);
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

// By `warps` warps of some blocks, which are numbered from 0. Each warp calls wait_for_parts()
// once, as late as it can, and that returns how many blocks there are. kMayOrder says whether
// AttendParams::merges_in_order can be set. A lane has kLoads loads in flight. REQUIRES: there are
// tasks.
template <bool kMayOrder, int kLoads = 16, typename WaitForParts>
QUIRE_DEVICE void RunMergeTasks(const AttendParams& params, const WorkCounts& counts, int block,
                                int warp, int warps, WaitForParts wait_for_parts) {
  const int fours = counts.merge_tasks * counts.most_rows * (params.shape.value_dim / 4);
  if (kMayOrder && params.merges_in_order) [[unlikely]] {
    MergeItems<kLoads / 2, 1, true>(params, counts, 0, block, warp, warps, wait_for_parts);
  } else if (counts.most_parts <= 8 && fours > warps * kWarpSize * gridDim.x) {
    MergeItems<kLoads, 4, false>(params, counts, 0, block, warp, warps, wait_for_parts);
  } else {
    int part_shift = 0;
    while (part_shift < 3 && kLoads << part_shift < counts.most_parts) ++part_shift;
    MergeItems<kLoads, 1, false>(params, counts, part_shift, block, warp, warps, wait_for_parts);
  }
}

}  // namespace quire::cuda
