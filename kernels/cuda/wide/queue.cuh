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
QUIRE_DEVICE bool IsIdle(const AttendParams& params, const WorkCounts& counts) {
  if (!params.follows_narrow || Uniform(counts.wide_pieces | counts.merge_tasks) != 0) return false;
  // Whoever waits for this kernel must find the narrow one finished too.
  if (blockIdx.x == 0) WaitForPreviousKernel();
  return true;
}

// One warp copies the step's counts, and the piece that is the block's first if those are dealt.
// Its acquiring stands in for the wait, which would have dropped what L1 holds of an earlier step.
QUIRE_DEVICE void PreviewQueue(const AttendParams& params, WorkCounts& counts, WidePiece& slot) {
  constexpr int kCountWords = sizeof(WorkCounts) / sizeof(uint32_t);
  const Work& work = params.work;
  const int lane = LaneHere();
  const uint4 word =
      __ldcg(reinterpret_cast<const uint4*>(work.wide_pieces + blockIdx.x) + (lane % kPieceWords));
  PrefetchToL2(work.counters);
  const uint32_t count =
      LoadAndAcquire(reinterpret_cast<const uint32_t*>(work.counts) + (lane % kCountWords));
  if (lane < kCountWords) reinterpret_cast<uint32_t*>(&counts)[lane] = count;
  if (lane < kPieceWords) reinterpret_cast<uint4*>(&slot)[lane] = word;
  __syncwarp();
}

// After a narrow kernel there is nothing to wait for, and the two run side by side.
QUIRE_DEVICE void BeginWideKernel(const AttendParams& params) {
  if (!params.follows_narrow) WaitForPreviousKernel();
  LetNextKernelStart();
}

// By the block's kWarps multiplying warps, once it has finished `pieces` pieces and found no more.
// They take their share of any merge, which costs a launch less than a kernel for it would.
template <int kWarps, bool kInOrder = true>
QUIRE_DEVICE void EndWideKernel(const AttendParams& params, const WorkCounts& counts, int warp,
                                int pieces) {
  constexpr int kBarrier = 8;
  const bool has_faults = !params.follows_narrow && counts.pool_entries > params.cache.pool_entries;
  if (Uniform(counts.merge_tasks) == 0 && !has_faults) {
    if (params.follows_narrow && blockIdx.x == 0) WaitForPreviousKernel();
    ExitThread();
  }
  if (Uniform(counts.merge_tasks) > 0) {
    const bool leads = warp == 0 && Lane() == 0 && counts.wide_pieces > 0;
    Counters& counters = *params.work.counters;
    SyncAt(kBarrier, kWarps * kWarpSize);
    if (leads && pieces > 0) AddAndRelease(&counters.finished_pieces, pieces);
    RunMergeTasks<kInOrder>(params, counts, static_cast<int>(blockIdx.x), warp, kWarps, [&] {
      if (params.follows_narrow) WaitForPreviousKernel();
      if (warp == 0) AcquireWhen(&counters.finished_pieces, ~0U, counts.wide_pieces);
      SyncAt(kBarrier, kWarps * kWarpSize);
      return static_cast<int>(gridDim.x);
    });
    if (leads && atomicInc(&counters.merging_blocks, gridDim.x - 1) == gridDim.x - 1) {
      counters.finished_pieces = 0;
    }
  }
  if (!has_faults) ExitThread();
  HandleFaults(params, counts.pool_entries, (warp * kWarpSize) + Lane(), kWarps * kWarpSize);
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

// A warp copies the block's piece for `turn` into `slot`, or one of no rows if none is left.
// REQUIRES: for turn 0, `slot` is as PreviewQueue left it.
QUIRE_DEVICE void TakePiece(const AttendParams& params, int turn, const WorkCounts& counts,
                            WidePiece& slot) {
  const WidePiece* queue = params.work.wide_pieces;
  const int lane = LaneHere();
  const int blocks = static_cast<int>(gridDim.x);
  const int pieces = counts.wide_pieces;
  const int dealt = counts.dealt_turns * blocks;
  const int block = static_cast<int>(blockIdx.x);
  int index = DealtIndex(block, blocks, turn);
  if (index >= dealt) {
    index = pieces;
    if (pieces > dealt && lane == 0) {
      // Every block draws exactly one ticket too many, and the last one resets the queue.
      index = dealt + static_cast<int>(
                          atomicInc(&params.work.counters->tickets, pieces - dealt + blocks - 1));
    }
  }
  index = FromLane(index, 0);
  if (lane < kPieceWords) {
    if (index < pieces && (turn > 0 || dealt == 0)) {
      reinterpret_cast<uint4*>(&slot)[lane] = reinterpret_cast<const uint4*>(queue + index)[lane];
    }
    if (const int next = DealtIndex(block, blocks, turn + 1); next < dealt) {
      PrefetchToL1(reinterpret_cast<const uint4*>(queue + next) + lane);
    }
  }
  if (index >= pieces && lane == 0) slot.rows = 0;
  __syncwarp();
}

// Without a planner, warp w works out the block's piece for turn w, and may find that it has none.
QUIRE_DEVICE void WorkOutPieces(const AttendParams& params, WidePiece (&pieces)[kMaxDirectPieces],
                                bool& has_faults) {
  const int turn = Warp();
  if (turn >= kMaxDirectPieces) return;
  const DirectWidePlace place(params, static_cast<int32_t>(blockIdx.x),
                              static_cast<int32_t>(gridDim.x), turn);
  WidePiece piece = {};
  if (place.row_tile >= 0) {
    const BatchLanes lanes(params);
    if (Thread() == 0) has_faults = lanes.has_faults();
    Sequence sequence = lanes[place.sequence];
    if (sequence.pool_entries != kFaulty) {
      if (AnyLane(!ArePagesSound<2>(params, sequence, KeysOf(sequence), Lane(), kWarpSize))) {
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
