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

// ALiBi and the tree mask, for one row.
class RowBias {
 public:
  QUIRE_DEVICE RowBias(const Scoring& scoring, const Sequence& sequence, const QueryRow& row)
      : position_(row.query.position), first_draft_(sequence.kv_len - sequence.q_len) {
    if (scoring.slopes != nullptr) {
      slope_ = kLog2E * scoring.slopes[(row.query.sequence * scoring.slopes_stride) + row.head];
    }
    if (scoring.tree_mask != nullptr && sequence.q_len <= kTreeBits) {
      hidden_ = ~scoring.tree_mask[row.query.token];
    }
  }

  QUIRE_DEVICE float Apply(const Mask& mask, float score, int key) const {
    const auto bit = static_cast<uint32_t>(key - first_draft_);
    if (bit < kTreeBits && ((hidden_ >> bit) & 1) != 0) return -kInfinity;
    return fmaf(-slope_, static_cast<float>(abs(position_ - PositionOf(mask, key))), score);
  }

 private:
  static constexpr int kTreeBits = 64;

  int position_;
  int first_draft_;
  float slope_ = 0;
  uint64_t hidden_ = 0;
};

// A row keeps its maximum until a score passes it by this much. Weights then stay below 256, the
// final division corrects them, and the output seldom needs rescaling.
inline constexpr float kMaxSlack = 8;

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
