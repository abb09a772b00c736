#include "kernels/cpu/row_block.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <memory>
#include <tuple>
#include <utility>

namespace quire::cpu {
namespace {

int PaddedRows(Body body, int rows) {
  const int multiple = body == Body::kDecode    ? kPassRows
                       : body == Body::kPrefill ? kMaxPanelRows
                                                : kPairBlock;
  return (rows + multiple - 1) / multiple * multiple;
}

}  // namespace

Body PrefillBody(const Simd& simd, const HeadShape& shape) {
  const bool bf16 =
      shape.query_element == Element::kBFloat16 && shape.kv_element == Element::kBFloat16;
  const bool fits = std::min(shape.key_dim, shape.value_dim) >= simd.lanes;
  return simd.pair_unit != nullptr && bf16 && fits ? Body::kPairPrefill : Body::kPrefill;
}

Body ChooseBody(const Simd& simd, const HeadShape& shape, int64_t rows) {
  const bool whole_vectors = shape.key_dim % simd.lanes == 0 && shape.value_dim % simd.lanes == 0;
  return rows <= kDecodeRows && whole_vectors ? Body::kDecode : PrefillBody(simd, shape);
}

size_t RowBlock::Bytes(const HeadShape& shape, Body body, int heads, int rows) {
  constexpr size_t kMassAndMask = sizeof(Mass) + sizeof(RowMask);
  // Vectors are loaded from the queries and outputs of every body, and a prefill's maxima and
  // sums.
  static_assert(kPassRows * kDimMultiple * sizeof(float) % kScratchAlignment == 0);
  static_assert(kMaxPanelRows * sizeof(float) % kScratchAlignment == 0);
  return size_t{1} * heads * PaddedRows(body, rows) *
         ((shape.key_dim + shape.value_dim) * sizeof(float) + kMassAndMask);
}

RowBlock::RowBlock(const Simd& simd, const HeadShape& shape, Body body, int heads, int rows,
                   float soft_cap, std::byte* memory)
    : state_{.shape = shape,
             .pair_unit = simd.pair_unit,
             .soft_cap = soft_cap,
             .heads = heads,
             .rows = rows,
             .padded_rows = PaddedRows(body, rows)},
      body_(body) {
  switch (body) {
    case Body::kDecode:
      std::tie(attend_, panel_rows_) = std::pair(simd.decode, 1);
      break;
    case Body::kPrefill:
      std::tie(attend_, panel_rows_) = std::pair(simd.prefill, simd.panel_rows);
      break;
    case Body::kPairPrefill:
      std::tie(attend_, panel_rows_) = std::pair(simd.pair_prefill, kPairBlock);
      break;
  }
  const int64_t padded = int64_t{heads} * state_.padded_rows;
  state_.queries = reinterpret_cast<float*>(memory);
  state_.outputs = state_.queries + padded * shape.key_dim;
  state_.sums = state_.outputs + padded * shape.value_dim;
  state_.maxima = state_.sums + padded;
  state_.masks = reinterpret_cast<RowMask*>(state_.maxima + padded);
  // SetRow overwrites the full panels of queries.
  const int64_t full_rows = rows - rows % panel_rows_;
  std::fill(state_.queries + full_rows * shape.key_dim, state_.maxima, 0.0F);
  std::fill_n(state_.maxima, padded, Mass().maximum);
}

int64_t RowBlock::RowOffset(int row, int dim) const {
  const int lane = row % panel_rows_;
  return int64_t{row - lane} * dim + lane;
}

// The query was widened from bf16, so its high halves are exact.
void RowBlock::PairQuery(int row, const float* query) {
  const int dim = state_.shape.key_dim;
  float* destination = state_.queries + RowOffset(row, dim);
  for (int d = 0; d < PadToPairBlock(dim); d += 2, destination += kPairBlock) {
    const Pair pair =
        d < dim ? std::bit_cast<Pair>(query[d]) >> 16 | std::bit_cast<Pair>(query[d + 1]) : 0;
    std::memcpy(destination, &pair, sizeof(pair));
  }
}

void RowBlock::SetRow(int head, int row, const float* query, float scale, const RowMask& mask) {
  row += head * state_.padded_rows;
  std::construct_at(state_.masks + row, mask);
  if (body_ == Body::kPairPrefill) {
    state_.scale = scale;
    return PairQuery(row, query);
  }
  const int64_t dim = state_.shape.key_dim;
  float* destination = state_.queries + RowOffset(row, state_.shape.key_dim);
  for (int64_t d = 0; d < dim; ++d) destination[d * panel_rows_] = query[d] * scale;
}

Mass RowBlock::ReadRow(int head, int row, float* total) const {
  row += head * state_.padded_rows;
  const int64_t dim = state_.shape.value_dim;
  const float* source = state_.outputs + RowOffset(row, state_.shape.value_dim);
  for (int64_t d = 0; d < dim; ++d) total[d] = source[d * panel_rows_];
  return {.maximum = state_.maxima[row], .sum = state_.sums[row]};
}

}  // namespace quire::cpu
