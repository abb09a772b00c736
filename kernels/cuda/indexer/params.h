// What the indexer takes besides AttendParams, whose `output` is the entries that it writes.

#pragma once

#include <cstdint>

#include "kernels/cuda/params.h"

namespace quire::cuda {

// Few tokens cannot fill the card, so one launch spreads their first stretch of keys over all of
// it, and a second chooses. Many tokens take a single launch.
enum class IndexerPass : uint8_t { kWhole, kScoresFirstStretch, kAfterFirstStretch };

// A row of scratch memory holds a token's best scores so far, and then those of one stretch of its
// keys. Stretches begin at multiples of their length.
struct IndexerParams {
  const Token* tokens;
  RowTensor weights;
  uint32_t* scratch;
  int32_t k;
  int32_t best_words;  // k, rounded up to whole cache lines.
  Divisor stretch_keys;
  int32_t group_tokens;  // That share the loads of their keys.
  int32_t pair_shift;    // 1 if two tokens fit the columns of a product.
  IndexerPass pass;

  QUIRE_PORTABLE uint32_t* Row(int32_t row) const {
    return scratch + Times(row, best_words + stretch_keys.value());
  }
};

}  // namespace quire::cuda
