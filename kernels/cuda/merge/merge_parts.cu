// Finishes the rows that the attention kernels left in parts.
//
// The reads are few and far apart, so what counts is having them all in flight. With few parts, a
// lane takes four columns of four rows. With many, it takes one row, and lanes divide the parts.

#include <cstring>

#include "kernels/cuda/common/results.cuh"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/ptx/grid.cuh"

namespace quire::cuda {
namespace {

constexpr int kLoadsInFlight = 16;

// Reads past L1: this kernel reads the plan before it waits.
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
    const Partial other[] = {{{across(sum.total.max), across(sum.total.sum)},
             {across(sum.output.x), across(sum.output.y), across(sum.output.z),
              across(sum.output.w)}}};
    sum.Add(other);
  }
}

// A warp takes kRows rows at a time, and as many columns as `32 >> part_shift` lanes cover.
template <int kRows>
QUIRE_DEVICE void MergeTasks(const AttendParams& params, int tasks, int part_shift) {
  constexpr int kRowGroups = kMergeTaskRows / kRows;
  const int lanes = kWarpSize >> part_shift;
  const int column_groups = CeilDiv(params.shape.value_dim, 4 * lanes);
  const int blocks = static_cast<int>(gridDim.x);
  const int first_part = Lane() / lanes;
#pragma unroll 1
  for (int item = (Warp() * blocks) + static_cast<int>(blockIdx.x);
       item < tasks * kRowGroups * column_groups; item += blocks * (kSimpleThreads / kWarpSize)) {
    const MergeTask task = LoadRecord(params.work.merge_tasks + (item / column_groups % tasks));
    const int row = item / column_groups / tasks * kRows;
    const int column = 4 * ((item % column_groups * lanes) + (Lane() % lanes));
    if (row >= task.rows) continue;
    const int rows = column < params.shape.value_dim ? task.rows - row : 0;
    TRACE(25);
    WaitForPreviousKernel();
    TRACE(26);

    Partial sums[kRows];
#pragma unroll 1
    for (int list = 0; list < 2; ++list) {
      const PartList parts = list == 0 ? PartList(task.shared) : PartList(task.own);
      AddParts<kLoadsInFlight / kRows>(params, parts, first_part, 1 << part_shift, row, rows,
                                       column, sums);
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

__global__ void __launch_bounds__(kSimpleThreads, 2)
    MergeParts(const __grid_constant__ AttendParams params) {
  // The kernel before starts this one only once the plan is complete.
  TRACE(24);
  LetNextKernelStart();
  if (!(params.tune & 2)) PrefetchParams(params);
  const WorkCounts counts = LoadRecord(params.work.counts);
  if (counts.most_parts <= 4) {
    MergeTasks<4>(params, counts.merge_tasks, 0);
  } else {
    int part_shift = 0;
    while (part_shift < 3 && kLoadsInFlight << part_shift < counts.most_parts) ++part_shift;
    MergeTasks<1>(params, counts.merge_tasks, part_shift);
  }
  // Whoever waits for this kernel must find the one before finished too.
  if (blockIdx.x == 0) WaitForPreviousKernel();
  TRACE(27);
}

}  // namespace

Kernel MergePartsKernel() { return AsKernel(MergeParts); }

}  // namespace quire::cuda
