// The routines that are compiled once for each instruction set.

#pragma once

#include "kernels/cpu/element.h"
#include "kernels/cpu/tile.h"

namespace quire::cpu {

struct Simd {
  // Adds `tile` to the block's running softmax, and prefetches `next`, which may be `tile` again.
  // `scratch` holds TileScratchFloats and, like the block's arrays, is aligned to 64 bytes.
  using Body = void (*)(const BlockState& block, const KeyTile& tile, const KeyTile& next,
                        float* scratch);

  const char* name = nullptr;
  int lanes = 0;       // Floats in a vector.
  int panel_rows = 0;  // Of the prefill body. Divides kMaxPanelRows.

  // REQUIRES: at most kDecodeHeads of kDecodeRows, and head dims that are multiples of `lanes`.
  Body decode = nullptr;
  // REQUIRES: one head.
  Body prefill = nullptr;
  // The same for bf16, or null. REQUIRES: a `pair_unit`, and head dims of at least `lanes`.
  Body pair_prefill = nullptr;
  const PairUnit* pair_unit = nullptr;

  // sums[k] = the sum over heads of weight * max(0, query . key k), for the e4m3 keys of `tile`.
  void (*score_index)(const IndexQuery& query, const KeyTile& tile, float* scratch,
                      float* sums) = nullptr;

  // Convert `count` elements, at any alignment of their own type.
  void (*widen)(Element element, const void* source, int count, float* destination) = nullptr;
  void (*narrow)(Element element, const float* source, int count, void* destination) = nullptr;
};

// The routines for the best instruction set that this processor has.
const Simd& BestSimd();

}  // namespace quire::cpu
