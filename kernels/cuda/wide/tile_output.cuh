// Stores a warp's 16 rows of a wide piece: as output, as a part, or for the next segment.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/results.cuh"
#include "kernels/cuda/wide/queue.cuh"
#include "kernels/cuda/wide/row_stores.cuh"
#include "kernels/cuda/wide/tile_rows.cuh"

namespace quire::cuda {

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

// By `warp` of the block's kWarps multiplying warps. kType is that of the products, and kFolds says
// whether pieces may have segments. With kIsStaged, the output leaves through `staging`.
// REQUIRES: rows.FinishSums() has been called.
template <Element kType, int kWarps, bool kFolds = true, bool kIsStaged = false, bool kFp8,
          int kCount>
QUIRE_DEVICE void StoreTile(const AttendParams& params, const WidePiece& piece, int warp,
                            TileRows<kFp8>& rows, float (&output)[kCount], int first_column = 0,
                            uint32_t staging = 0) {
  if (kFolds && Uniform(piece.resumes) != 0) [[unlikely]] {
    Fold<kWarps * kWarpSize, kCount>(params, warp).AddTo(rows, output);
  }
  if (kFolds && Uniform(HasMoreSegments(piece)) != 0) [[unlikely]] {
    Fold<kWarps * kWarpSize, kCount>(params, warp).Keep(rows, output);
    return;
  }
  // Of the four lanes that have two rows, the first works out where one goes, and the second the
  // other.
  const int lane = LaneHere();
  const int row = rows.row(lane % 2);
  const RowTotal total = lane % 2 == 0 ? rows.total(0) : rows.total(1);
  const bool leads = first_column == 0 && lane % 4 < 2 && row < piece.rows;
  const bool is_final = Uniform(piece.partial_row) == kNone;
  char* address;
  float factor = 1;
  if (is_final) {
    const QueryRow query = WideRowOf(params, piece, row);
    address = AddressOf(params.output, query);
    factor = RowEnd(params, query, piece.kv_head).Finish(params, total, leads);
    if constexpr (kIsStaged) {
      const float factors[2] = {FromLane(factor, lane & ~3), FromLane(factor, (lane & ~3) + 1)};
      StoreStagedRows<kType>(row < piece.rows ? address : nullptr, params.shape.value_dim, output,
                             factors, params.output_type == Element::kFp8, staging);
      return;
    }
  } else {
    address = reinterpret_cast<char*>(PartialOutput(params, piece.partial_row + row));
    if (leads) params.work.partial_totals[piece.partial_row + row] = total;
  }
  // The two rows take turns at one copy of the code.
#pragma unroll 1
  for (int r = 0;; ++r) {
    const int source = (lane & ~3) + r;
    const int columns = rows.row(r) < piece.rows ? params.shape.value_dim : 0;
    char* to = FromLane(address, source);
    if (is_final && !kIsStaged) {
      StoreScaledRow<kType, kFp8>(to, first_column, columns, 0, output, FromLane(factor, source),
                                  params.output_type);
    } else {
      StoreFloatRow(reinterpret_cast<float*>(to), first_column, columns, 0, output);
    }
    if (r == 1) break;
#pragma unroll
    for (int i = 0; i < kCount; i += 4) output[i] = output[i + 2], output[i + 1] = output[i + 3];
  }
}

}  // namespace quire::cuda
