// The merge of one narrow piece's parts: within a cluster through shared memory, and between blocks
// or clusters by whichever finishes last.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/results.cuh"
#include "kernels/cuda/narrow/warp_results.cuh"

namespace quire::cuda {

// A thread takes four columns, in every so many of the rows of all a piece's heads. The blocks of a
// cluster divide those rows.
template <int kDim>
struct OutputShare {
  static constexpr int kRuns = kDim / 4;

  QUIRE_DEVICE OutputShare(const AttendParams& params, const NarrowPiece& piece, int cluster_shift)
      : step(static_cast<int>(blockDim.x) / kRuns) {
    const int rows = piece.rows << piece.head_shift;
    const int each = ((rows - 1) >> cluster_shift) + 1;
    begin = each * (static_cast<int>(blockIdx.x) & ((1 << cluster_shift) - 1));
    end = column < params.shape.value_dim ? Min(begin + each, rows) : 0;
  }

  int column = (ThreadHere() % kRuns) * 4;
  int offset = ThreadHere() / kRuns;  // Of the thread's first row from `begin`.
  int step;
  int begin;
  int end;
};

struct HeadRow {
  int head;
  int row;
};

QUIRE_DEVICE HeadRow SplitRow(const NarrowPiece& piece, int index) {
  // Exact, since both are small.
  const auto head = static_cast<int>((index + 0.5F) * FastInverse(static_cast<float>(piece.rows)));
  return {head, index - (head * piece.rows)};
}

// Counts the parts that have been stored. The planner clears it. Without one it may hold anything,
// so the first part's block writes a tag, and an arrival counts only if it finds that.
class Arrivals {
 public:
  QUIRE_DEVICE Arrivals(const AttendParams& params, const NarrowPiece& piece)
      : tag_(params.direct ? kTag : 0) {
    const int shift = params.direct.cluster_shift;
    index_ = (piece.first_span << shift) + (static_cast<int>(blockIdx.x) & ((1 << shift) - 1));
    word_ = params.work.arrivals + index_;
  }

  // By one thread of every part's block, as it starts.
  QUIRE_DEVICE void Open() const {
    if (tag_ != 0 && index_ == blockIdx.x) StoreRelaxed(word_, tag_);
  }

  // A retry waits only for a block with a lower number to have started.
  QUIRE_DEVICE bool IsLast(int parts) const {
    uint64_t earlier = CountArrival(word_) - tag_;
    for (int tries = 0; earlier >= parts; ++tries) [[unlikely]] {
      if (tries == kMostTries) __trap();
      earlier = CountArrival(word_) - tag_;
    }
    if (earlier + 1 == parts) StoreRelaxed(word_, 0);
    return earlier + 1 == parts;
  }

 private:
  static constexpr uint64_t kTag = 0xA5C3'96E1'7B2D'4F00;
  static constexpr int kMostTries = 1 << 28;

  uint64_t tag_;
  int index_;
  uint64_t* word_;
};

// A thread has kBatch parts of kRows rows in flight.
template <int kBatch, int kRows, typename Share>
QUIRE_DEVICE void MergeParts(const AttendParams& params, const NarrowPiece& piece,
                             const Share& share) {
  const PartList parts = SpanParts(piece.first_span, piece.parts, params.work.slot_rows);
#pragma unroll 1
  for (int first = share.begin + (share.offset * kRows); first < share.end;
       first += share.step * kRows) {
    Partial sums[kRows];
    AddParts<kBatch>(params, parts, 0, 1, first, share.end - first, share.column, sums);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      const auto [head, row] = SplitRow(piece, first + r);
      if (first + r < share.end) StoreOutput(params, piece, head, row, share.column, sums[r]);
    }
  }
}

// REQUIRES: piece.parts > 1, and the block has met since it stored this part.
template <int kDim>
QUIRE_DEVICE void MergeIfLast(const AttendParams& params, const NarrowPiece& piece,
                              WarpResults& results) {
  if (Thread() == 0) results.news[0] = Arrivals(params, piece).IsLast(piece.parts);
  __syncthreads();
  if (results.news[0] == 0) return;
  const OutputShare<kDim> share(params, piece, params.direct.cluster_shift);
  if (piece.parts > 4) {
    MergeParts<16, 1>(params, piece, share);
  } else if (share.end - share.begin > share.step) {
    MergeParts<4, 4>(params, piece, share);
  } else {
    MergeParts<4, 1>(params, piece, share);
  }
}

// Adds up the results that the cluster's blocks hold, each block some of the rows, and stores them.
// locate(head, row, column) is the Cell that has those. Follow it with WaitForCluster before the
// block exits, since the others may still be reading.
template <int kDim, int kColumns, typename Locate>
QUIRE_DEVICE void MergeInCluster(const AttendParams& params, const NarrowPiece& piece,
                                 const WarpResults& results, char* memory, Locate locate) {
  const int shift = params.direct.cluster_shift;
  ArriveInCluster();
  const OutputShare<kDim> share(params, piece, shift);
  WaitForCluster();
#pragma unroll 1
  for (int i = share.begin + share.offset; i < share.end; i += share.step) {
    const auto [head, row] = SplitRow(piece, i);
    StoreResult(
        params, piece, head, row, share.column,
        results.SumOverCluster<kColumns>(memory, locate(head, row, share.column), 1 << shift));
  }
  ArriveInClusterRelaxed();
}

}  // namespace quire::cuda
