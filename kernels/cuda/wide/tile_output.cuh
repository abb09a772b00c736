// Stores a warp's 16 rows of a wide piece: as output, as a part, or for the next segment.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/results.cuh"
#include "kernels/cuda/wide/queue.cuh"
#include "kernels/cuda/wide/row_stores.cuh"
#include "kernels/cuda/wide/tile_rows.cuh"

namespace quire::cuda {

template <typename Rows, int kCount>
QUIRE_DEVICE void StorePartialRow(const AttendParams& params, const Piece& piece, Rows& rows, int r,
                                  const float (&output)[kCount], int first_column) {
  const int row = rows.row(r);
  const int columns = row < piece.rows ? params.shape.value_dim : 0;
  const int partial_row = piece.partial_row + row;
  if (first_column + (LaneHere() % 4) == 0 && columns > 0) {
    params.work.partial_totals[partial_row] = rows.total(r);
  }
  StoreFloatRow(PartialOutput(params, partial_row), first_column, columns, r, output);
}

template <Element kType, typename Rows, int kCount>
QUIRE_DEVICE void StoreFinalRow(const AttendParams& params, const Piece& piece, Rows& rows, int r,
                                const float (&output)[kCount], int first_column) {
  const int row = rows.row(r);
  const int columns = row < piece.rows ? params.shape.value_dim : 0;
  const QueryRow query = WideRowOf(params, piece, row);
  const float factor = FinishRow(params, query, piece.kv_head, rows.total(r),
                                 first_column + (LaneHere() % 4) == 0 && columns > 0);
  StoreScaledRow<kType>(AddressOf(params.output, query), first_column, columns, r, output, factor);
}

// A thread's result for the earlier segments of its block's piece. No other thread reads it.
template <int kThreads, int kCount>
class Fold {
 public:
  QUIRE_DEVICE Fold(const AttendParams& params, int warp)
      : words_(reinterpret_cast<float4*>(params.work.folds) +
               (blockIdx.x * kThreads * (1 + (kCount / 4))) + (warp * kWarpSize) + LaneHere()) {}

  template <typename Rows>
  QUIRE_DEVICE void Keep(Rows& rows, const float (&output)[kCount]) const {
    words_[0] = {rows.total(0).max, rows.total(0).sum, rows.total(1).max, rows.total(1).sum};
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      words_[(1 + (i / 4)) * kThreads] = {output[i], output[i + 1], output[i + 2], output[i + 3]};
    }
  }

  template <typename Rows>
  QUIRE_DEVICE void AddTo(Rows& rows, float (&output)[kCount]) const {
    const float4 kept = words_[0];
    RowTotal totals[2] = {{kept.x, kept.y}, {kept.z, kept.w}};
    const Blend first(totals[0], rows.total(0));
    const Blend second(totals[1], rows.total(1));
    rows.total(0) = totals[0];
    rows.total(1) = totals[1];
#pragma unroll
    for (int i = 0; i < kCount; i += 4) {
      const float4 four = words_[(1 + (i / 4)) * kThreads];
      output[i] = first(four.x, output[i]);
      output[i + 1] = first(four.y, output[i + 1]);
      output[i + 2] = second(four.z, output[i + 2]);
      output[i + 3] = second(four.w, output[i + 3]);
    }
  }

 private:
  float4* words_;
};

// By `warp` of the block's kWarps multiplying warps. kType is that of the products.
// REQUIRES: rows.FinishSums() has been called.
template <Element kType, int kWarps, bool kFp8, int kCount>
QUIRE_DEVICE void StoreTile(const AttendParams& params, const WidePiece& piece, int warp,
                            TileRows<kFp8>& rows, float (&output)[kCount], int first_column = 0) {
  if (Uniform(piece.resumes) != 0) [[unlikely]] {
    Fold<kWarps * kWarpSize, kCount>(params, warp).AddTo(rows, output);
  }
  if (Uniform(HasMoreSegments(piece)) != 0) [[unlikely]] {
    Fold<kWarps * kWarpSize, kCount>(params, warp).Keep(rows, output);
    return;
  }
  const bool is_final = Uniform(piece.partial_row) == kNone;
#pragma unroll
  for (int r = 0; r < 2; ++r) {
    if (!is_final) {
      StorePartialRow(params, piece, rows, r, output, first_column);
    } else if (kFp8 && params.shape.query_type == Element::kBFloat16) {
      StoreFinalRow<Element::kBFloat16>(params, piece, rows, r, output, first_column);
    } else {
      StoreFinalRow<kType>(params, piece, rows, r, output, first_column);
    }
  }
}

}  // namespace quire::cuda
