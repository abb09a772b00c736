// Online softmax over tiles of keys, for the query rows of one or more KV heads.

#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cpu/rows.h"
#include "kernels/cpu/simd.h"
#include "kernels/cpu/tile.h"

namespace quire::cpu {

inline constexpr size_t kScratchAlignment = 64;

enum class Body : uint8_t { kDecode, kPrefill, kPairPrefill };

// The faster of the bodies that take any number of rows.
Body PrefillBody(const Simd& simd, const HeadShape& shape);
// The fastest body for a sequence with so many rows on each KV head.
Body ChooseBody(const Simd& simd, const HeadShape& shape, int64_t rows);

// A view of borrowed memory. Set every row, attend to tiles in turn, then read the rows.
//
// With a prefill body, a row's result has the same bits whatever other rows the block holds,
// provided that tiles end at the same keys. No tile crosses a multiple of kTileKeys.
class RowBlock {
 public:
  static size_t Bytes(const HeadShape& shape, Body body, int heads, int rows);

  // `memory` holds Bytes and is aligned to kScratchAlignment. Its contents do not matter.
  // REQUIRES: `heads` and `rows` suit the body, as in Simd.
  RowBlock(const Simd& simd, const HeadShape& shape, Body body, int heads, int rows, float soft_cap,
           std::byte* memory);

  // REQUIRES: `scale` is the same for all rows of a head.
  void SetRow(int head, int row, const float* query, float scale, const RowMask& mask);

  // As Simd::Body.
  void Attend(const KeyTile& tile, const KeyTile& next, float* tile_scratch) {
    attend_(state_, tile, next, tile_scratch);
  }

  // Copies the row's weighted sum of values to `total`.
  Mass ReadRow(int head, int row, float* total) const;

 private:
  // Where the row's first element is, in panels of `dim` elements a row.
  int64_t RowOffset(int row, int dim) const;

  void PairQuery(int row, const float* query);

  BlockState state_;
  Body body_;
  Simd::Body attend_ = nullptr;
  int panel_rows_ = 0;
};

}  // namespace quire::cpu
