// How a wide kernel's block starts, gets its pieces and ends.

#pragma once

#include <cstdint>

#include "kernels/cuda/merge/merge_tasks.cuh"
#include "kernels/cuda/params.h"
#include "kernels/cuda/ptx/grid.cuh"

namespace quire::cuda {

// After a narrow kernel there is nothing to wait for, and the two run side by side.
QUIRE_DEVICE void BeginWideKernel(const AttendParams& params) {
  PrefetchParams(params);
  if (!params.follows_narrow) WaitForPreviousKernel();
  LetNextKernelStart();
}

// By the block's kWarps multiplying warps, once it has finished `pieces` pieces and found no more.
// They take their share of any merge, which costs a launch less than a kernel for it would.
template <int kWarps>
QUIRE_DEVICE void EndWideKernel(const AttendParams& params, const WorkCounts& counts, int warp,
                                int pieces) {
  constexpr int kBarrier = 8;
  if (counts.merge_tasks == 0) {
    // Whoever waits for this kernel must find the narrow one finished too.
    if (params.follows_narrow && blockIdx.x == 0) WaitForPreviousKernel();
    return;
  }
  const bool leads = warp == 0 && Lane() == 0;
  const bool has_pieces = counts.wide_pieces > 0;
  QueueCounters& queue = *params.work.queue;
  SyncAt(kBarrier, kWarps * kWarpSize);
  if (leads && pieces > 0) AddAndRelease(&queue.finished_pieces, pieces);
  RunMergeTasks(params, counts, warp, kWarps, [&] {
    if (params.follows_narrow) WaitForPreviousKernel();
    if (leads && has_pieces) AcquireWhenEqual(&queue.finished_pieces, counts.wide_pieces);
    SyncAt(kBarrier, kWarps * kWarpSize);
  });
  if (leads && has_pieces && atomicInc(&queue.merging_blocks, gridDim.x - 1) == gridDim.x - 1) {
    queue.finished_pieces = 0;
  }
}

// A warp copies the block's next piece into `slot`, or one of no rows if none is left. The first
// time, it also copies the step's counts.
QUIRE_DEVICE void TakePiece(const AttendParams& params, bool is_first, WorkCounts& counts,
                            Piece& slot) {
  constexpr int kWords = sizeof(Piece) / sizeof(uint4);
  const Work& work = params.work;
  const int lane = LaneHere();
  const int blocks = static_cast<int>(gridDim.x);
  const auto read = [&](int index) {
    return __ldcg(reinterpret_cast<const uint4*>(work.wide_pieces + index) + (lane % kWords));
  };
  // Read beside the counts and not after them, in case it is the one.
  int index = static_cast<int>(blockIdx.x);
  uint4 word = is_first ? read(index) : uint4{};
  if (is_first && lane == 0) counts = LoadRecord(work.counts);
  __syncwarp();
  const int pieces = counts.wide_pieces;
  const int dealt = counts.deals_first_pieces != 0 ? blocks : 0;
  if (!is_first || dealt == 0) {
    index = pieces;
    if (pieces > dealt && lane == 0) {
      // Every block draws exactly one ticket too many, and the last one resets the queue.
      index =
          dealt + static_cast<int>(atomicInc(&work.queue->tickets, pieces - dealt + blocks - 1));
    }
    index = FromLane(index, 0);
    if (index < pieces) word = read(index);
  }
  // Stands in for the wait, which would have dropped what L1 holds of an earlier step.
  if (is_first && params.follows_narrow && index < pieces) __threadfence();
  if (lane < kWords) reinterpret_cast<uint4*>(&slot)[lane] = index < pieces ? word : uint4{};
  __syncwarp();
}

// Wide kernels walk a piece's keys backwards, so that the causal edge comes first.
template <int kKeys>
QUIRE_DEVICE int LastTileKey(const Piece& piece) {
  return (piece.key_end - 1) / kKeys * kKeys;
}

}  // namespace quire::cuda
