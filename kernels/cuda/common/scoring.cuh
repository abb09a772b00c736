// What every kernel does to a score between q.k and the softmax. Scores are in log2 units.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/mask.h"
#include "kernels/cuda/common/page_walk.h"
#include "kernels/cuda/common/query_rows.h"
#include "kernels/cuda/ptx/math.cuh"

namespace quire::cuda {

// From q.k, with k as it is stored, to a score.
QUIRE_DEVICE float ScoreFactor(const AttendParams& params, int kv_head) {
  return params.scoring.scale * ScaleOf(params.cache.keys, kv_head);
}

// Comes before any mask, because tanh(-inf) is finite.
QUIRE_DEVICE float SoftCap(const Scoring& scoring, float score) {
  return scoring.cap * Tanh(score * scoring.inverse_cap);
}

// ALiBi for one row, over the keys from `first_key` on.
class Alibi {
 public:
  // REQUIRES: there are slopes.
  QUIRE_DEVICE Alibi(const AttendParams& params, const QueryRow& row, int first_key)
      : slope_(
            kLog2E *
            params.scoring.slopes[(row.query.sequence * params.scoring.slopes_stride) + row.head]),
        position_(static_cast<float>(row.query.position - first_key)) {}

  // The same for every row. Positions are relative so that floats hold them exactly.
  static QUIRE_DEVICE float KeyPosition(const Mask& mask, int first_key, int key) {
    return static_cast<float>(PositionOf(mask, key) - first_key);
  }

  QUIRE_DEVICE float Apply(float score, float key_position) const {
    return fmaf(-slope_, fabsf(position_ - key_position), score);
  }

 private:
  float slope_;
  float position_;
};

// Bit b says whether the tree mask hides key `first_key + b` from a query.
// REQUIRES: there is a tree mask.
QUIRE_DEVICE uint32_t HiddenKeys(const Scoring& scoring, const Sequence& sequence,
                                 const Query& query, int first_key) {
  constexpr int kTreeBits = 64;
  const int shift = first_key - (sequence.kv_len - sequence.q_len);
  if (sequence.q_len > kTreeBits || shift <= -32 || shift >= kTreeBits) return 0;
  const uint64_t hidden = ~scoring.tree_mask[query.token];
  return static_cast<uint32_t>(shift < 0 ? hidden << -shift : hidden >> shift);
}

// A row keeps its maximum until a score passes it by this much. Weights then stay within fp16, the
// final division corrects them, and the output seldom needs rescaling.
inline constexpr float kMaxSlack = 12;
// A weight up to this is certain to come from a score within the slack.
inline constexpr float kSafeWeight = 4000;

QUIRE_DEVICE float NextMax(float max, float score) { return score > max + kMaxSlack ? score : max; }

// What to subtract from scores. While a row has seen nothing, -inf - -inf would be NaN.
QUIRE_DEVICE float Baseline(float max) { return max == -kInfinity ? 0 : max; }

// Moves a row's total to a new maximum, and returns the factor for its output.
QUIRE_DEVICE float Rebase(RowTotal& total, float max) {
  const float factor = max == total.max ? 1 : Exp2(total.max - max);
  total = {max, total.sum * factor};
  return factor;
}

}  // namespace quire::cuda
