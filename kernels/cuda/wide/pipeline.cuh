// How a Hopper block's loader warps hand pieces and buffers to its consumer warpgroups.

#pragma once

#include <cstdint>

#include "kernels/cuda/ptx/barrier.cuh"
#include "kernels/cuda/ptx/grid.cuh"
#include "kernels/cuda/wide/queue.cuh"

namespace quire::cuda {

inline constexpr int kLoaderWarps = kWarpgroupSize / kWarpSize;

// Shared memory at an address that the compiler must keep. It would otherwise derive it afresh from
// a slow special register, inside the main loop.
template <typename T>
QUIRE_DEVICE T& SharedAs(char* memory) {
  return *static_cast<T*>(
      __cvta_shared_to_generic(Uniform(static_cast<int>(SharedAddress(memory)))));
}

// The block's pieces, segment by segment, which every warp reads in turn. With pieces of one tile,
// the loaders are two ahead of the consumers and are fetching a third.
// Every lane arrives for itself here: racecheck cannot follow one lane's arrival for a whole warp.
template <bool kRunsDirect>
class PieceChannel {
 public:
  QUIRE_DEVICE void Initialize(int warps) {
    for (Handoff& handoff : handoffs_) handoff.Initialize(kWarpSize, warps * kWarpSize);
    turn_ = taken_ = 0;
  }

  // By one warp, before the first Fetch.
  QUIRE_DEVICE void Preview(const AttendParams& params) {
    PreviewQueue(params, counts_, pieces_[0]);
  }

  // By the whole block, once the inputs are ready.
  QUIRE_DEVICE void WorkOut(const AttendParams& params) {
    if constexpr (kRunsDirect) {
      if (!params.direct) return;
      WorkOutPieces(params, own_pieces_);
      __syncthreads();
    }
  }

  // By one warp, which has acquired the piece before.
  template <int kKeys>
  QUIRE_DEVICE void Fetch(const AttendParams& params, uint32_t number) {
    Handoff& handoff = handoffs_[number % kSlots];
    WidePiece& slot = pieces_[number % kSlots];
    const WidePiece& previous = pieces_[(number - 1) % kSlots];
    handoff.WaitUntilEmpty(number / kSlots);
    if (number > 0 && HasMoreSegments(previous)) [[unlikely]] {
      CopyPiece(previous, slot);
      if (LaneHere() == 0) MoveToNextSegment(slot, params.segments, kKeys);
    } else if (kRunsDirect && params.direct) {
      TakeOwnPiece(slot);
    } else {
      TakePiece(params, number == 0, counts_, slot);
      if (LaneHere() == 0 && slot.rows > 0) ++taken_;
    }
    handoff.full.Arrive();
  }

  // Null after the last.
  QUIRE_DEVICE const WidePiece* Acquire(uint32_t number) {
    handoffs_[number % kSlots].WaitUntilFull(number / kSlots);
    const WidePiece& piece = pieces_[number % kSlots];
    return Uniform(piece.rows) == 0 ? nullptr : &piece;
  }

  QUIRE_DEVICE void Release(uint32_t number) { handoffs_[number % kSlots].empty.Arrive(); }

  QUIRE_DEVICE const WorkCounts& counts() const { return counts_; }
  // How many pieces have come from the queue.
  QUIRE_DEVICE int taken() const { return taken_; }

 private:
  static constexpr int kSlots = 4;

  QUIRE_DEVICE void TakeOwnPiece(WidePiece& slot) {
    int turn = turn_;
    while (turn < kMaxDirectPieces && own_pieces_[turn].rows == 0) ++turn;
    __syncwarp();
    if (turn < kMaxDirectPieces) CopyPiece(own_pieces_[turn], slot);
    if (LaneHere() > 0) return;
    if (turn >= kMaxDirectPieces) slot.rows = 0;
    turn_ = turn + 1;
  }

  WorkCounts counts_;
  WidePiece pieces_[kSlots];
  WidePiece own_pieces_[kRunsDirect ? kMaxDirectPieces : 1];
  Handoff handoffs_[kSlots];
  int turn_;
  int taken_;
};

// For consumers that gathered a piece's queries themselves.
QUIRE_DEVICE void FinishOwnQueries(int barrier, int threads) {
  CommitCopies();
  WaitForCopies<0>();
  FenceAsyncProxy();
  SyncAt(barrier, threads);
}

// Returns once the inputs are ready, and the barriers that one thread sets up with initialize().
template <typename Channel, typename Initialize>
QUIRE_DEVICE void BeginPipeline(const AttendParams& params, const TensorMaps& maps, Channel& pieces,
                                Initialize initialize) {
  if (Thread() == 0) {
    initialize();
    FenceAsyncProxy();
  } else if (Thread() == kWarpSize && maps.box_tokens > 0) {
    PrefetchTensorMap(maps.keys);
    PrefetchTensorMap(maps.values);
  } else if (Thread() / kWarpSize == 2) {
    pieces.Preview(params);
  }
  BeginWideKernel(params);
  __syncthreads();
  pieces.WorkOut(params);
}

}  // namespace quire::cuda
