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

  // In a fixed order, so that results repeat.
  template <int kCount>
  QUIRE_DEVICE void Add(const Partial (&others)[kCount]) {
    float max = total.max;
#pragma unroll
    for (int i = 0; i < kCount; ++i) max = fmaxf(max, others[i].total.max);
    const float factor = Rebase(total, max);
    output = {output.x * factor, output.y * factor, output.z * factor, output.w * factor};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float weight = Exp2(others[i].total.max - Baseline(max));
      const float4& more = others[i].output;
      total.sum = fmaf(weight, others[i].total.sum, total.sum);
      output = {fmaf(weight, more.x, output.x), fmaf(weight, more.y, output.y),
                fmaf(weight, more.z, output.z), fmaf(weight, more.w, output.w)};
    }
  }

  QUIRE_DEVICE void AddOne(const Partial& other) {
    const Blend blend(total, other.total);
    output = {blend(output.x, other.output.x), blend(output.y, other.output.y),
              blend(output.z, other.output.z), blend(output.w, other.output.w)};
  }
};

QUIRE_DEVICE float* PartialOutput(const AttendParams& params, int partial_row) {
  return params.work.partial_outputs + Times(partial_row, params.shape.value_dim);
}

QUIRE_DEVICE void StorePartial(const AttendParams& params, int partial_row, int column,
                               const Partial& partial) {
  *reinterpret_cast<float4*>(PartialOutput(params, partial_row) + column) = partial.output;
  if (column == 0) params.work.partial_totals[partial_row] = partial.total;
}

// Adds parts first, first + step, ... of the first `rows` of kRows adjacent rows, with kBatch loads
// a row in flight. Reads past L1, since other blocks wrote them.
template <int kBatch, bool kInOrder = false, int kRows>
QUIRE_DEVICE void AddParts(const AttendParams& params, const PartList& parts, int first, int step,
                           int row, int rows, int column, Partial (&sums)[kRows]) {
  const uint32_t row_bytes = params.shape.value_dim * sizeof(float);
  const auto* totals = reinterpret_cast<const float2*>(params.work.partial_totals);
  const auto* outputs = reinterpret_cast<const char*>(params.work.partial_outputs + column);
  if (rows <= 0) return;
#pragma unroll 1
  for (; first < parts.count; first += kBatch * step) {
    // What lies past the end repeats the last and gets no weight, which spares a branch per load.
    Partial batch[kRows][kBatch];
#pragma unroll
    for (int i = 0; i < kBatch; ++i) {
      const int part = first + (i * step);
#pragma unroll
      for (int r = 0; r < kRows; ++r) {
        const uint32_t index = parts[Min(part, parts.count - 1)] + row + Min(r, rows - 1);
        const float2 total = __ldcg(totals + index);
        batch[r][i] = {
            {part < parts.count ? total.x : -kInfinity, total.y},
            __ldcg(reinterpret_cast<const float4*>(outputs + (uint64_t{index} * row_bytes)))};
      }
    }
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if constexpr (kInOrder) {
#pragma unroll
        for (int i = 0; i < kBatch; ++i) sums[r].AddOne(batch[r][i]);
      } else {
        sums[r].Add(batch[r]);
      }
    }
  }
}

QUIRE_DEVICE void StoreLse(const AttendParams& params, const QueryRow& row, RowTotal total) {
  if (params.lse.data == nullptr) return;
  *reinterpret_cast<float*>(AddressOf(params.lse, row)) =
      total.sum == 0 ? params.empty_lse : kLn2 * (total.max + __log2f(total.sum));
}

// Adds the sink, stores the LSE if asked, and returns the factor that finishes the row's output.
QUIRE_DEVICE float FinishRow(const AttendParams& params, const QueryRow& row, int kv_head,
                             RowTotal total, bool stores_lse) {
  float factor = ScaleOf(params.cache.values, kv_head);
  if (params.scoring.sinks != nullptr) [[unlikely]] {
    const float sink = __fmul_rn(kLog2E, params.scoring.sinks[row.head]);
    factor *= Rebase(total, fmaxf(total.max, sink));
    total.sum += Exp2(sink - Baseline(total.max));
  }
  if (stores_lse) StoreLse(params, row, total);
  return total.sum == 0 ? 0 : factor * Reciprocal(total.sum);
}

QUIRE_DEVICE void StoreColumns(const AttendParams& params, const QueryRow& row, int column,
                               float4 sums, float factor) {
  const float4 values = {sums.x * factor, sums.y * factor, sums.z * factor, sums.w * factor};
  char* output = AddressOf(params.output, row);
  const Element type = params.shape.query_type;
  if (type == Element::kFloat) {
    reinterpret_cast<float4*>(output)[column / 4] = values;
  } else {
    reinterpret_cast<uint2*>(output)[column / 4] = {Pack(type, values.x, values.y),
                                                    Pack(type, values.z, values.w)};
  }
}

QUIRE_DEVICE void StoreOutput(const AttendParams& params, const QueryRow& row, int kv_head,
                              int column, const Partial& result) {
  StoreColumns(params, row, column, result.output,
               FinishRow(params, row, kv_head, result.total, column == 0));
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
