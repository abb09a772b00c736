// How a wide kernel's block starts, gets its pieces and ends.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/faults.cuh"
#include "kernels/cuda/merge/merge_tasks.cuh"
#include "kernels/cuda/params.h"
#include "kernels/cuda/planner/lanes.cuh"
#include "kernels/cuda/ptx/grid.cuh"

namespace quire::cuda {

inline constexpr int kPieceWords = sizeof(WidePiece) / sizeof(uint4);

// Whether the kernel has nothing to do, as is usual after a narrow one. It must then return.
QUIRE_DEVICE bool IsIdle(const AttendParams& params) {
  if (!params.follows_narrow) return false;
  const WorkCounts counts = LoadRecord(params.work.counts);
  if (counts.wide_pieces > 0 || counts.merge_tasks > 0) return false;
  // Whoever waits for this kernel must find the narrow one finished too.
  if (blockIdx.x == 0) WaitForPreviousKernel();
  return true;
}

// One warp copies the step's counts, and the piece that is the block's first if those are dealt.
QUIRE_DEVICE void PreviewQueue(const AttendParams& params, WorkCounts& counts, WidePiece& slot) {
  const Work& work = params.work;
  const int lane = LaneHere();
  const uint4 word =
      __ldcg(reinterpret_cast<const uint4*>(work.wide_pieces + blockIdx.x) + (lane % kPieceWords));
  if (lane == 0) counts = params.direct ? WorkCounts{} : LoadRecord(work.counts);
  if (lane < kPieceWords) reinterpret_cast<uint4*>(&slot)[lane] = word;
  PrefetchToL2(reinterpret_cast<const char*>(work.counters));
  __syncwarp();
}

// After a narrow kernel there is nothing to wait for, and the two run side by side.
QUIRE_DEVICE void BeginWideKernel(const AttendParams& params) {
  PrefetchParams<kPlannedParamBytes>(params);
  if (params.direct) PrefetchBatch(params.batch);
  if (!params.follows_narrow) WaitForPreviousKernel();
  LetNextKernelStart();
}

// By the block's kWarps multiplying warps, once it has finished `pieces` pieces and found no more.
// They take their share of any merge, which costs a launch less than a kernel for it would.
template <int kWarps>
QUIRE_DEVICE void EndWideKernel(const AttendParams& params, const WorkCounts& counts, int warp,
                                int pieces) {
  constexpr int kBarrier = 8;
  if (!params.follows_narrow) {
    HandleFaults(params, counts.pool_entries, (warp * kWarpSize) + Lane(), kWarps * kWarpSize);
  }
  if (counts.merge_tasks == 0) {
    if (params.follows_narrow && blockIdx.x == 0) WaitForPreviousKernel();
    return;
  }
  const bool leads = warp == 0 && Lane() == 0 && counts.wide_pieces > 0;
  Counters& counters = *params.work.counters;
  SyncAt(kBarrier, kWarps * kWarpSize);
  if (leads && pieces > 0) AddAndRelease(&counters.finished_pieces, pieces);
  // Twelve warps have fewer registers each.
  RunMergeTasks<true, kWarps == 12 ? 8 : 16>(
      params, counts, static_cast<int>(blockIdx.x), warp, kWarps, [&] {
        if (params.follows_narrow) WaitForPreviousKernel();
        if (leads) AcquireWhen(&counters.finished_pieces, ~0U, counts.wide_pieces);
        SyncAt(kBarrier, kWarps * kWarpSize);
        return static_cast<int>(gridDim.x);
      });
  if (leads && atomicInc(&counters.merging_blocks, gridDim.x - 1) == gridDim.x - 1) {
    counters.finished_pieces = 0;
  }
}

QUIRE_DEVICE bool HasMoreSegments(const WidePiece& piece) {
  return piece.key_end < piece.whole_end;
}

// By a warp, within shared memory.
QUIRE_DEVICE void CopyPiece(const WidePiece& from, WidePiece& to) {
  if (const int lane = LaneHere(); lane < kPieceWords) {
    reinterpret_cast<uint4*>(&to)[lane] = reinterpret_cast<const uint4*>(&from)[lane];
  }
  __syncwarp();
}

// A warp copies the block's next piece into `slot`, or one of no rows if none is left.
// REQUIRES: the first time, `slot` is as PreviewQueue left it.
QUIRE_DEVICE void TakePiece(const AttendParams& params, bool is_first, const WorkCounts& counts,
                            WidePiece& slot) {
  const int lane = LaneHere();
  const int blocks = static_cast<int>(gridDim.x);
  const int pieces = counts.wide_pieces;
  const int dealt = counts.deals_first_pieces != 0 ? blocks : 0;
  int index = static_cast<int>(blockIdx.x);
  if (!is_first || dealt == 0) {
    index = pieces;
    if (pieces > dealt && lane == 0) {
      // Every block draws exactly one ticket too many, and the last one resets the queue.
      index = dealt + static_cast<int>(
                          atomicInc(&params.work.counters->tickets, pieces - dealt + blocks - 1));
    }
    index = FromLane(index, 0);
    if (index < pieces && lane < kPieceWords) {
      reinterpret_cast<uint4*>(&slot)[lane] =
          __ldcg(reinterpret_cast<const uint4*>(params.work.wide_pieces + index) + lane);
    }
  }
  // Stands in for the wait, which would have dropped what L1 holds of an earlier step.
  if (is_first && params.follows_narrow && index < pieces) __threadfence();
  if (index >= pieces && lane == 0) slot.rows = 0;
  __syncwarp();
}

// Without a planner, warp w works out the block's piece for turn w, and may find that it has none.
QUIRE_DEVICE void WorkOutPieces(const AttendParams& params, WidePiece (&pieces)[kMaxDirectPieces]) {
  const int turn = Warp();
  if (turn >= kMaxDirectPieces) return;
  const DirectWidePlace place(params, static_cast<int32_t>(blockIdx.x),
                              static_cast<int32_t>(gridDim.x), turn);
  WidePiece piece = {};
  if (place.row_tile >= 0) {
    const BatchLanes lanes(params);
    if (turn == 0 && blockIdx.x == 0) lanes.HandleFaults();
    Sequence sequence = lanes[place.sequence];
    if (sequence.pool_entries != kFaulty) {
      if (AnyLane(!ArePagesSound<8>(params, sequence, KeysOf(sequence), Lane(), kWarpSize))) {
        sequence.pool_entries = kFaulty;
      }
      piece = place.PieceOf(params, sequence);
    }
  }
  if (Lane() == 0) pieces[turn] = piece;
}

// Wide kernels walk a piece's keys backwards, so that the causal edge comes first.
template <int kKeys>
QUIRE_DEVICE int LastTileKey(const Piece& piece) {
  return (piece.key_end - 1) / kKeys * kKeys;
}

}  // namespace quire::cuda
