// A narrow piece's queries, held in a warp's registers.

#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/common/query_rows.h"
#include "kernels/cuda/common/scoring.cuh"
#include "kernels/cuda/narrow/products.cuh"

namespace quire::cuda {

// The rows of a piece that one warp has: those of one head, from `first_row` on.
struct WarpRows {
  const Piece& piece;
  int kv_head;
  int first_row;

  QUIRE_DEVICE QueryRow At(const AttendParams& params, int row) const {
    return RowOf(params, piece, kv_head, first_row + row);
  }
};

// Holds kSteps steps of 16 dims.
template <typename Math, int kSteps>
class DecodeQuery {
 public:
  // locate(row, step) is the address of a step. The dims from `dims` on are zeros.
  template <typename Locate>
  QUIRE_DEVICE DecodeQuery(const AttendParams& params, const WarpRows& rows, int dims,
                           Locate locate) {
    const float factor = ScoreFactor(params, rows.kv_head);
#pragma unroll
    for (int r = 0; r < Math::kRowTiles; ++r) {
      const int index = (kRowsPerMma * r) + (Lane() / 4);
      const QueryRow row = rows.At(params, index);
      const int dims_left = rows.first_row + index < rows.piece.rows ? dims - Math::QueryDim(0) : 0;
      Pair pairs[kSteps][2];
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) {
        const int dim = Math::QueryDim(i % 2) - Math::QueryDim(0);
        const char* address = locate(row, i / 2) + (Math::QueryDim(0) * (sizeof(Pair) / 2));
        Load((16 * (i / 2)) + dim < dims_left, address + (dim * (sizeof(Pair) / 2)),
             pairs[i / 2][i % 2]);
      }
      const float unit = Keep(params.shape.query_type, r, pairs);
#pragma unroll
      for (int i = 0; i < 2; ++i) {
        factors_[r][i] = kConverts ? factor * FromLane(unit, 4 * Math::Row(0, i)) : factor;
      }
    }
  }

  QUIRE_DEVICE const typename Math::Operand& operator[](int step) const { return steps_[step]; }

  // Turns products with these queries into scores. They are rounded here, as the maxima are, so
  // that a huge score less an equal maximum is 0.
  QUIRE_DEVICE void Scale(typename Math::Scores& scores) const {
#pragma unroll
    for (auto& block : scores) {
#pragma unroll
      for (int r = 0; r < Math::kRowTiles; ++r) {
#pragma unroll
        for (int i = 0; i < 4; ++i) block[r][i] = __fmul_rn(block[r][i], factors_[r][i % 2]);
      }
    }
  }

 private:
  static constexpr bool kConverts = Math::kFp8 || Math::kFloatQuery;
  using Pair = std::conditional_t<Math::kFloatQuery, float2, uint32_t>;

  static QUIRE_DEVICE void Load(bool exists, const char* address, uint32_t& pair) {
    pair = LoadIf(exists, address, 0);
  }
  static QUIRE_DEVICE void Load(bool exists, const char* address, float2& pair) {
    pair = {__uint_as_float(LoadIf(exists, address, 0)),
            __uint_as_float(LoadIf(exists, address + 4, 0))};
  }

  static QUIRE_DEVICE float2 Widen(Element /*type*/, float2 pair) { return pair; }
  static QUIRE_DEVICE float2 Widen(Element type, uint32_t pair) { return Unpack(type, pair); }

  // Keeps row tile r, and returns what 1 stands for in the lane's row.
  QUIRE_DEVICE float Keep(Element type, int r, const Pair (&pairs)[kSteps][2]) {
    if constexpr (kConverts) {
      float largest = 0;
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) {
        const float2 pair = Widen(type, pairs[i / 2][i % 2]);
        largest = fmaxf(largest, fmaxf(fabsf(pair.x), fabsf(pair.y)));
      }
      const auto [scale, unit] = HalfScaleFor(MaxOverLanes<1, 4>(largest));
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) {
        const float2 pair = Widen(type, pairs[i / 2][i % 2]);
        uint32_t terms[Math::kTerms];
        Math::PackTerms(pair.x * scale, pair.y * scale, terms);
#pragma unroll
        for (int term = 0; term < Math::kTerms; ++term) steps_[i / 2][r][term][i % 2] = terms[term];
      }
      return unit;
    } else {
#pragma unroll
      for (int i = 0; i < 2 * kSteps; ++i) steps_[i / 2][r][0][i % 2] = pairs[i / 2][i % 2];
      return 1;
    }
  }

  typename Math::Operand steps_[kSteps];
  float factors_[Math::kRowTiles][2];
};

}  // namespace quire::cuda
