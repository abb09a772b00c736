// Stores a warp's 16 rows of a wide piece straight from registers. The four lanes of a row first
// trade columns, so that each store writes 16 bytes.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/results.cuh"
#include "kernels/cuda/wide/queue.cuh"
#include "kernels/cuda/wide/tile_rows.cuh"

namespace quire::cuda {

// Of two lanes that differ in bit kMask, the lower ends with both `first`s, and the other with both
// `second`s.
template <int kMask, typename T>
QUIRE_DEVICE void Trade(int lane, T& first, T& second) {
  const bool upper = (lane & kMask) != 0;
  const T received = FromLaneXor(upper ? first : second, kMask);
  first = upper ? received : first;
  second = upper ? second : received;
}

template <typename Rows, int kCount>
QUIRE_DEVICE void StorePartialRow(const AttendParams& params, const Piece& piece, Rows& rows, int r,
                                  const float (&output)[kCount], int first_column) {
  const int lane = LaneHere();
  const int row = rows.row(r);
  const int columns = row < piece.rows ? params.shape.value_dim : 0;
  const int column = first_column + (8 * (lane % 2)) + (2 * (lane & 2));
  const int partial_row = piece.partial_row + row;
  if (column == 0 && columns > 0) params.work.partial_totals[partial_row] = rows.total(r);
  float* to = PartialOutput(params, partial_row) + column;
#pragma unroll
  for (int i = 0; i < kCount; i += 8) {
    const float* own = &output[i + (2 * r)];
    float4 four = {own[0], own[1], own[4], own[5]};
    Trade<1>(lane, four.x, four.z);
    Trade<1>(lane, four.y, four.w);
    if (column + (2 * i) < columns) *reinterpret_cast<float4*>(to + (2 * i)) = four;
  }
}

template <Element kType, typename Rows, int kCount>
QUIRE_DEVICE void StoreFinalRow(const AttendParams& params, const Piece& piece, Rows& rows, int r,
                                const float (&output)[kCount], int first_column) {
  const int lane = LaneHere();
  const int row = rows.row(r);
  const int columns = row < piece.rows ? params.shape.value_dim : 0;
  const int column = first_column + (8 * (lane % 4));
  const QueryRow query = WideRowOf(params, piece, row);
  const float factor =
      FinishRow(params, query, piece.kv_head, rows.total(r), column == 0 && columns > 0);
  char* to = AddressOf(params.output, query) + (2 * column);
#pragma unroll
  for (int i = 0; i < kCount; i += 16) {
    const auto pair = [&](int j) {
      const float* own = &output[i + (4 * j) + (2 * r)];
      return Pack<kType>(own[0] * factor, own[1] * factor);
    };
    uint4 eight = {pair(0), pair(1), pair(2), pair(3)};
    Trade<1>(lane, eight.x, eight.y);
    Trade<1>(lane, eight.z, eight.w);
    Trade<2>(lane, eight.x, eight.z);
    Trade<2>(lane, eight.y, eight.w);
    if (column + (2 * i) < columns) *reinterpret_cast<uint4*>(to + (4 * i)) = eight;
  }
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
