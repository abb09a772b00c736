// The end of a row: merging its parts, adding its sink, and storing it.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/page_walk.h"
#include "kernels/cuda/common/query_rows.h"
#include "kernels/cuda/common/scoring.cuh"
#include "kernels/cuda/ptx/copy.cuh"
#include "kernels/cuda/ptx/grid.cuh"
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
template <int kBatch, int kRows>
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
    for (int r = 0; r < kRows; ++r) sums[r].Add(batch[r]);
  }
}

// Over the lanes that hold the same columns.
QUIRE_DEVICE void AddAcrossLanes(Partial& sum, int first_mask) {
#pragma unroll 1
  for (int mask = first_mask; mask < kWarpSize; mask *= 2) {
    const Partial other[] = {
        ShuffleWords(sum, [mask](uint32_t word) { return FromLaneXor(word, mask); })};
    sum.Add(other);
  }
}

QUIRE_DEVICE float LseOf(const AttendParams& params, RowTotal total) {
  return total.sum == 0 ? params.empty_lse : kLn2 * (total.max + Log2(total.sum));
}

// Null if the call wants none.
QUIRE_DEVICE float* LseAddress(const AttendParams& params, const QueryRow& row) {
  if (params.lse.data == nullptr) return nullptr;
  return reinterpret_cast<float*>(AddressOf(params.lse, row));
}

// What finishes a row. None of it depends on the keys, so it can be fetched while they are.
class RowEnd {
 public:
  QUIRE_DEVICE RowEnd(const AttendParams& params, const QueryRow& row, int kv_head)
      : lse_(LseAddress(params, row)),
        sink_(params.scoring.sinks == nullptr ? -kInfinity : params.scoring.sinks[row.head]),
        value_scale_(ScaleOf(params.cache.values, kv_head)),
        output_scale_(params.output_scale == nullptr ? 1 : *params.output_scale) {}

  // Adds the sink, stores the LSE if asked, and returns the factor for the row's output.
  QUIRE_DEVICE float Finish(const AttendParams& params, RowTotal total, bool stores_lse) const {
    const float sink = __fmul_rn(kLog2E, sink_);
    const float factor = value_scale_ * Rebase(total, fmaxf(total.max, sink));
    total.sum += Exp2(sink - Baseline(total.max));
    if (stores_lse && lse_ != nullptr) *lse_ = LseOf(params, total);
    return total.sum == 0 ? 0 : factor * Reciprocal(total.sum * output_scale_);
  }

 private:
  float* lse_;
  float sink_;
  float value_scale_;
  float output_scale_;
};

QUIRE_DEVICE float4 Scaled(float4 four, float factor) {
  return {four.x * factor, four.y * factor, four.z * factor, four.w * factor};
}

QUIRE_DEVICE float4 AddScaled(float4 sum, float4 more, float weight) {
  return {fmaf(weight, more.x, sum.x), fmaf(weight, more.y, sum.y), fmaf(weight, more.z, sum.z),
          fmaf(weight, more.w, sum.w)};
}

// Stores groups of four columns of `row`, kStep columns apart. Nothing is stored from `end` on.
template <int kStep, int kCount>
QUIRE_DEVICE void StoreFours(Element type, char* row, int column, int end,
                             const float4 (&fours)[kCount]) {
  const auto store = [&](auto narrow) {
    auto* to = reinterpret_cast<decltype(narrow(fours[0]))*>(row) + (column >> 2);
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      if (i * kStep < end - column) StoreGlobal(to + (i * kStep / 4), narrow(fours[i]));
    }
  };
  if (type == Element::kBFloat16) {
    store([](float4 four) {
      return uint2{Pack<Element::kBFloat16>(four.x, four.y),
                   Pack<Element::kBFloat16>(four.z, four.w)};
    });
  } else if (type == Element::kFloat) {
    store([](float4 four) { return four; });
  } else if (type == Element::kHalf) {
    store([](float4 four) {
      return uint2{Pack<Element::kHalf>(four.x, four.y), Pack<Element::kHalf>(four.z, four.w)};
    });
  } else {
    store([](float4 four) { return PackFp8(four.x, four.y) | (PackFp8(four.z, four.w) << 16); });
  }
}

QUIRE_DEVICE void StoreColumns(const AttendParams& params, const QueryRow& row, int column,
                               float4 sums, float factor) {
  StoreFours<0>(params.output_type, AddressOf(params.output, row), column, column + 4,
                {Scaled(sums, factor)});
}

QUIRE_DEVICE void StoreOutput(const AttendParams& params, const QueryRow& row, int kv_head,
                              int column, const Partial& result) {
  StoreColumns(params, row, column, result.output,
               RowEnd(params, row, kv_head).Finish(params, result.total, column == 0));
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
