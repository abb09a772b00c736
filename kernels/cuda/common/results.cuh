// The end of a row: merging its parts, adding its sink, and storing it.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/page_walk.h"
#include "kernels/cuda/common/query_rows.h"
#include "kernels/cuda/common/scoring.cuh"
#include "kernels/cuda/ptx/math.cuh"

namespace quire::cuda {

// Four adjacent columns of one row, over some of its keys.
struct Partial {
  RowTotal total = {-kInfinity, 0};
  float4 output = {};

  QUIRE_DEVICE void Raise(float max) {
    const float factor = Rebase(total, fmaxf(total.max, max));
    output = {output.x * factor, output.y * factor, output.z * factor, output.w * factor};
  }

  // REQUIRES: other.total.max <= total.max.
  QUIRE_DEVICE void AddLower(const Partial& other) {
    const float weight = Exp2(other.total.max - Baseline(total.max));
    total.sum = fmaf(weight, other.total.sum, total.sum);
    output = {fmaf(weight, other.output.x, output.x), fmaf(weight, other.output.y, output.y),
              fmaf(weight, other.output.z, output.z), fmaf(weight, other.output.w, output.w)};
  }

  QUIRE_DEVICE void Add(const Partial& other) {
    Raise(other.total.max);
    AddLower(other);
  }
};

QUIRE_DEVICE float* PartialOutput(const AttendParams& params, int partial_row) {
  return params.work.partial_outputs + (int64_t{partial_row} * params.shape.value_dim);
}

QUIRE_DEVICE void StorePartial(const AttendParams& params, int partial_row, int column,
                               const Partial& partial) {
  *reinterpret_cast<float4*>(PartialOutput(params, partial_row) + column) = partial.output;
  if (column == 0) params.work.partial_totals[partial_row] = partial.total;
}

// Reads past L1, since another block wrote it.
QUIRE_DEVICE Partial LoadPartial(const AttendParams& params, int partial_row, int column) {
  const float2 total = __ldcg(reinterpret_cast<float2*>(params.work.partial_totals + partial_row));
  return {{total.x, total.y},
          __ldcg(reinterpret_cast<float4*>(PartialOutput(params, partial_row) + column))};
}

// Adds parts first, first + step, ... of kRows adjacent rows, with kBatch loads a row in flight.
// The order is fixed, so results repeat.
template <int kBatch, int kRows>
QUIRE_DEVICE void AddParts(const AttendParams& params, const PartList& parts, int first, int step,
                           int row, int rows, int column, Partial (&sums)[kRows]) {
#pragma unroll 1
  for (; first < parts.count; first += kBatch * step) {
    Partial batch[kRows][kBatch];
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int part = first + (i * step);
        if (part < parts.count && r < rows) {
          batch[r][i] = LoadPartial(params, parts[part] + row + r, column);
        }
      }
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      float max = -kInfinity;
#pragma unroll
      for (int i = 0; i < kBatch; ++i) max = fmaxf(max, batch[r][i].total.max);
      sums[r].Raise(max);
#pragma unroll
      for (int i = 0; i < kBatch; ++i) sums[r].AddLower(batch[r][i]);
    }
  }
}

// Adds the sink, stores the LSE if asked, and returns the factor that finishes the row's output.
QUIRE_DEVICE float FinishRow(const AttendParams& params, const QueryRow& row, int kv_head,
                             RowTotal total, bool stores_lse) {
  float factor = ScaleOf(params.cache.values, kv_head);
  if (params.scoring.sinks != nullptr) {
    const float sink = kLog2E * params.scoring.sinks[row.head];
    factor *= Rebase(total, fmaxf(total.max, sink));
    total.sum += Exp2(sink - Baseline(total.max));
  }
  if (stores_lse && params.lse.data != nullptr) {
    *reinterpret_cast<float*>(AddressOf(params.lse, row)) =
        total.sum == 0 ? params.empty_lse : kLn2 * (total.max + __log2f(total.sum));
  }
  return total.sum == 0 ? 0 : factor * Reciprocal(total.sum);
}

QUIRE_DEVICE void StoreOutput(const AttendParams& params, const QueryRow& row, int kv_head,
                              int column, const Partial& result) {
  const float factor = FinishRow(params, row, kv_head, result.total, column == 0);
  const float4 values = {result.output.x * factor, result.output.y * factor,
                         result.output.z * factor, result.output.w * factor};
  char* output = AddressOf(params.output, row);
  const Element type = params.shape.query_type;
  if (type == Element::kFloat) {
    reinterpret_cast<float4*>(output)[column / 4] = values;
  } else {
    reinterpret_cast<uint2*>(output)[column / 4] = {Pack(type, values.x, values.y),
                                                    Pack(type, values.z, values.w)};
  }
}

// For `row` of KV head `head`, both counted from a narrow piece's first.
QUIRE_DEVICE void StoreOutput(const AttendParams& params, const Piece& piece, int head, int row,
                              int column, const Partial& result) {
  const int kv_head = piece.kv_head + head;
  StoreOutput(params, RowOf(params.shape, piece.sequence, kv_head, piece.first_row + row), kv_head,
              column, result);
}

// The same, or a partial result if the piece has only some of the row's keys.
QUIRE_DEVICE void StoreResult(const AttendParams& params, const Piece& piece, int head, int row,
                              int column, const Partial& result) {
  if (piece.partial_row == kNone) {
    StoreOutput(params, piece, head, row, column, result);
  } else {
    StorePartial(params, piece.partial_row + (head * piece.rows) + row, column, result);
  }
}

}  // namespace quire::cuda
