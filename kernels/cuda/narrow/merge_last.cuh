// The merge of one narrow piece's parts: within a cluster through shared memory, and between blocks
// or clusters by whichever finishes last.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/results.cuh"
#include "kernels/cuda/narrow/arrivals.cuh"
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
  if (WarpHere() == 0) {
    const Mergers mergers = Arrivals(params, piece).Join(Waiting::kNone);
    if (Thread() == 0) results.news[0] = mergers.count;
  }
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
