// The plan's merge tasks, on many blocks of a grid.

#pragma once

#include "kernels/cuda/common/records.cuh"
#include "kernels/cuda/merge/merge_rows.cuh"
#include "kernels/cuda/ptx/grid.cuh"

namespace quire::cuda {

// By `warps` warps of some blocks, which are numbered from 0. Each warp calls wait_for_parts()
// once, and that returns how many blocks there are. kInOrder is needed if
// AttendParams::merges_in_order may be set. REQUIRES: there are tasks.
template <bool kInOrder = false, typename WaitForParts>
QUIRE_DEVICE void RunMergeTasks(const AttendParams& params, const WorkCounts& counts, int block,
                                int warp, int warps, WaitForParts wait_for_parts) {
  const int blocks = static_cast<int>(gridDim.x);
  const int tasks = Uniform(counts.merge_tasks);
  const MergeLanes lanes(params.shape.value_dim, tasks, Uniform(counts.most_rows),
                         Uniform(counts.most_parts),
                         kInOrder && params.merges_in_order ? 1 : blocks * warps * kWarpSize);
  // A small merge is spread over many SMs.
  const float share = static_cast<float>(lanes.warps()) * FastInverse(static_cast<float>(blocks));
  const int busy_warps = Min(warps, static_cast<int>(share) + 1);
  const int thread = (((block * warps) + warp) * kWarpSize) + LaneHere();
  if (thread < tasks) PrefetchToL2(params.work.merge_tasks + thread);

  const auto task_of = [&](int index) {
    MergeTask task = LoadRecord(params.work.merge_tasks + Min(index, tasks - 1));
    if (index >= tasks) task.rows.rows = 0;
    return task;
  };
  int number = Uniform(warp < busy_warps ? (block * busy_warps) + warp : lanes.warps());
  int stride = 0;
#pragma unroll 1
  do {
    MergeAsWarp<kInOrder>(params, lanes, number, task_of, [&] {
      if (stride == 0) stride = Uniform(wait_for_parts()) * busy_warps;
    });
    number += stride;
  } while (number < lanes.warps());
}

}  // namespace quire::cuda
