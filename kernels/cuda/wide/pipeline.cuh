// How a Hopper block's loader warps hand pieces and tiles to its consumer warpgroups.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/page_walk.h"
#include "kernels/cuda/ptx/barrier.cuh"
#include "kernels/cuda/ptx/grid.cuh"
#include "kernels/cuda/wide/gather.cuh"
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

// Guards one buffer. Both sides count its uses from 0.
struct Handoff {
  Barrier full;
  Barrier empty;

  QUIRE_DEVICE void Initialize(int writers, int readers) {
    full.Initialize(writers);
    empty.Initialize(readers);
  }
  QUIRE_DEVICE void WaitUntilEmpty(int use) { empty.Wait(use - 1); }
  QUIRE_DEVICE void WaitUntilFull(int use) { full.Wait(use); }

  // By each reading warp.
  QUIRE_DEVICE void Release() { empty.ArriveAsWarp(); }
};

// The block's pieces, which every warp reads in turn. The next arrives while one is in use.
// Every lane arrives for itself here: racecheck cannot follow one lane's arrival for a whole warp.
class PieceChannel {
 public:
  QUIRE_DEVICE void Initialize(int warps) {
    for (Handoff& handoff : handoffs_) handoff.Initialize(kWarpSize, warps * kWarpSize);
  }

  // By one warp.
  QUIRE_DEVICE void Fetch(const AttendParams& params, int number) {
    Handoff& handoff = handoffs_[number % 2];
    handoff.WaitUntilEmpty(number / 2);
    TakePiece(params, number == 0, counts_, pieces_[number % 2]);
    handoff.full.Arrive();
  }

  // Null after the last.
  QUIRE_DEVICE const Piece* Acquire(int number) {
    handoffs_[number % 2].WaitUntilFull(number / 2);
    const Piece& piece = pieces_[number % 2];
    return Uniform(piece.rows) == 0 ? nullptr : &piece;
  }

  QUIRE_DEVICE void Release(int number) { handoffs_[number % 2].empty.Arrive(); }

  // Set by the first Fetch.
  QUIRE_DEVICE WorkCounts& counts() { return counts_; }

 private:
  WorkCounts counts_;
  Piece pieces_[2];
  Handoff handoffs_[2];
};

// The part of a tile of K or V that one loader warp fills.
struct TileBuffer {
  const PagedTensor& tensor;
  const TensorMaps::Map& map;
  uint32_t tile;
  Handoff& handoff;  // With one writer.
  int first_panel = 0;
  int extra_panel = kNone;  // One more, anywhere in the tile.
};

// A warp fills kPanels panels of a buffer with the kKeys keys from `first_key` on.
template <Element kType, int kKeys, int kPanels>
class TileLoader {
 public:
  // Tensor copies take whole boxes, so a tile that reaches outside the sequence is gathered: what
  // lies there may be NaN, or on a page that does not exist.
  static QUIRE_DEVICE void Load(const AttendParams& params, int box_tokens,
                                const TileBuffer& buffer, int use, const Piece& piece,
                                int first_key) {
    const Sequence& sequence = piece.sequence;
    if (box_tokens > 0 && first_key >= sequence.first_key && first_key + kKeys <= sequence.kv_len) {
      CopyBoxes(params.cache.paging, box_tokens, buffer, use, piece, first_key);
    } else {
      Gather(params, buffer, use, piece, first_key);
    }
  }

 private:
  static constexpr int kPanelStride = kKeys * kPanelBytes;

  static QUIRE_DEVICE void CopyBoxes(const Paging& paging, int box_tokens, const TileBuffer& buffer,
                                     int use, const Piece& piece, int first_key) {
    const int row = LaneHere() * box_tokens;
    int page = 0;
    int token = 0;
    if (row < kKeys) {
      const Indices entries = buffer.tensor.entries;
      const uint64_t entry = ReadEntry(paging, entries, piece.sequence.table, first_key + row);
      // Page -1 is outside the map. A ragged tensor is mapped as one long page.
      const int number = IsInPool(paging, entry) ? static_cast<int>(PageOf(paging, entry)) : -1;
      page = entries ? number : 0;
      token = entries ? paging.page_size.Remainder(first_key + row) : static_cast<int>(entry);
    }
    const int head = piece.kv_head;
    const bool has_extra = buffer.extra_panel != kNone;
    buffer.handoff.WaitUntilEmpty(use);
    if (row == 0) buffer.handoff.full.ArriveExpecting((kPanels + int{has_extra}) * kPanelStride);
    __syncwarp();
    if (row < kKeys) {
      const auto copy = [&](int panel) {
        CopyBox(buffer.tile + (panel * kPanelStride) + (row * kPanelBytes), buffer.map,
                panel * kPanelDims, token, head, page, buffer.handoff.full);
      };
#pragma unroll
      for (int panel = 0; panel < kPanels; ++panel) copy(buffer.first_panel + panel);
      if (has_extra) copy(buffer.extra_panel);
    }
    __syncwarp();
  }

  static QUIRE_DEVICE void Gather(const AttendParams& params, const TileBuffer& buffer, int use,
                                  const Piece& piece, int first_key) {
    constexpr int kRows = kKeys % kWarpSize == 0 ? kWarpSize : 16;
    const PagedTensor& tensor = buffer.tensor;
    int key = first_key + (LaneHere() % kRows);
    uint64_t entry = ReadKeyEntry(params, tensor, piece, key);
    buffer.handoff.WaitUntilEmpty(use);
#pragma unroll 1
    for (uint32_t rows = buffer.tile; rows != buffer.tile + kPanelStride;
         rows += kRows * kPanelBytes) {
      const char* row = FollowEntry(params.cache.paging, tensor, entry, key, piece.kv_head);
      key += kRows;
      entry = ReadKeyEntry(params, tensor, piece, key);
      KeyGather<kKeys, kRows, kPanels>::Start(params, tensor, row, buffer.first_panel, rows);
      if (buffer.extra_panel == kNone) continue;
      KeyGather<kKeys, kRows, 1>::Start(params, tensor, row, buffer.extra_panel, rows);
    }
    CommitCopies();
    WaitForCopies<0>();
    if (params.shape.kv_type == Element::kFp8) {
      WidenInPlace<kType, kPanels * kKeys>(buffer.tile + (buffer.first_panel * kPanelStride),
                                           ByConversion());
      if (buffer.extra_panel != kNone) {
        WidenInPlace<kType, kKeys>(buffer.tile + (buffer.extra_panel * kPanelStride),
                                   ByConversion());
      }
    }
    FenceAsyncProxy();
    buffer.handoff.full.ArriveAsWarp();
  }
};

// For consumers that gathered a piece's queries themselves.
QUIRE_DEVICE void FinishOwnQueries(int barrier, int threads) {
  CommitCopies();
  WaitForCopies<0>();
  FenceAsyncProxy();
  SyncAt(barrier, threads);
}

// Returns once the inputs are ready, and the barriers that one thread sets up with initialize().
// After a narrow kernel there are often no pieces at all: it then returns false without them.
template <typename Initialize>
QUIRE_DEVICE bool BeginPipeline(const AttendParams& params, const TensorMaps& maps,
                                PieceChannel& pieces, Initialize initialize) {
  if (params.follows_narrow) {
    BeginWideKernel(params);
    if (Thread() == 0) pieces.counts() = LoadRecord(params.work.counts);
    __syncthreads();
    if (Uniform(pieces.counts().wide_pieces) == 0) return false;
  }
  if (Thread() == 0) {
    initialize();
    FenceAsyncProxy();
  } else if (Thread() == kWarpSize && maps.box_tokens > 0) {
    PrefetchTensorMap(maps.keys);
    PrefetchTensorMap(maps.values);
  }
  __syncthreads();
  if (!params.follows_narrow) BeginWideKernel(params);
  return true;
}

}  // namespace quire::cuda
