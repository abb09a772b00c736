// How a Hopper block's loader warps hand pieces and buffers to its consumer warpgroups.

#pragma once

#include <cstdint>

#include "kernels/cuda/ptx/barrier.cuh"
#include "kernels/cuda/ptx/grid.cuh"
#include "kernels/cuda/spec.h"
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

// What an instance of a kernel is compiled for.
template <Calls kCalls, Element kKvType, bool kRunsDirect>
struct WideCalls {
  static constexpr bool kTakesOptions = kCalls == Calls::kAny;
  // fp16 always has segments, and so has them in every instance.
  static constexpr bool kHasSegments = kCalls == Calls::kAny || kKvType == Element::kHalf;
  static constexpr bool kMayBeDirect = kRunsDirect && kCalls != Calls::kPlain;

  static QUIRE_DEVICE bool IsDirect(const AttendParams& params) {
    return kMayBeDirect && (kCalls == Calls::kDirect || params.direct);
  }
};

// The block's pieces, segment by segment, which every warp reads in turn. With pieces of one tile,
// the loaders are two ahead of the consumers and are fetching a third.
// Every lane arrives for itself here: racecheck cannot follow one lane's arrival for a whole warp.
template <typename Config>
class PieceChannel {
 public:
  QUIRE_DEVICE void Initialize(int warps) {
    for (Handoff& handoff : handoffs_) handoff.Initialize(kWarpSize, warps * kWarpSize);
    turn_ = taken_ = 0;
  }

  // By one warp, before the first Fetch.
  QUIRE_DEVICE void Preview(const AttendParams& params) {
    if (!Config::IsDirect(params)) PreviewQueue(params, counts_, pieces_[0]);
  }

  // By the whole block, once the inputs are ready.
  QUIRE_DEVICE void WorkOut(const AttendParams& params) {
    if constexpr (Config::kMayBeDirect) {
      if (!Config::IsDirect(params)) return;
      WorkOutPieces(params, own_pieces_, has_faults_);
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
    if (Config::kHasSegments && number > 0 && HasMoreSegments(previous)) [[unlikely]] {
      CopyPiece(previous, slot);
      if (LaneHere() == 0) MoveToNextSegment(slot, params.segments, kKeys);
    } else if (Config::IsDirect(params)) {
      TakeOwnPiece(slot);
    } else {
      TakePiece(params, taken_, counts_, slot);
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

  QUIRE_DEVICE bool IsIdle(const AttendParams& params) const {
    return !Config::IsDirect(params) && cuda::IsIdle(params, counts_);
  }

  // By the kWarps multiplying warps, after the last piece.
  template <int kWarps>
  QUIRE_DEVICE void End(const AttendParams& params, int warp) const {
    if (!Config::IsDirect(params)) {
      EndWideKernel<kWarps, Config::kTakesOptions>(params, counts_, warp, taken_);
    } else if (blockIdx.x == 0 && warp == 0 && has_faults_) {
      HandleBatchFaults(params);
    }
  }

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
  WidePiece own_pieces_[Config::kMayBeDirect ? kMaxDirectPieces : 1];
  Handoff handoffs_[kSlots];
  bool has_faults_;  // In the lengths of a batch without a planner.
  int turn_;
  int taken_;  // From the queue.
};

// For consumers that gathered a piece's queries themselves.
QUIRE_DEVICE void FinishOwnQueries(int barrier, int threads) {
  CommitCopies();
  WaitForCopies<0>();
  FenceAsyncProxy();
  SyncAt(barrier, threads);
}

// Returns once the inputs are ready, and the barriers that one thread sets up with initialize().
// False if the kernel has nothing to do.
template <typename Config, typename Initialize>
QUIRE_DEVICE bool BeginPipeline(const AttendParams& params, const TensorMaps& maps,
                                PieceChannel<Config>& pieces, Initialize initialize) {
  if (Thread() == 0) {
    initialize();
    FenceAsyncProxy();
  } else if (Thread() == kWarpSize && maps.box_tokens > 0) {
    PrefetchTensorMap(maps.keys);
    PrefetchTensorMap(maps.values);
  } else if (Thread() / kWarpSize == 2) {
    pieces.Preview(params);
  }
  if (Config::IsDirect(params)) PrefetchBatch(params.batch);
  BeginWideKernel(params);
  __syncthreads();
  pieces.WorkOut(params);
  return !pieces.IsIdle(params);
}

}  // namespace quire::cuda
