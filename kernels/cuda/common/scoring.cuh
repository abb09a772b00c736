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

// Under a tree mask, the window and ALiBi place a draft by its depth: how many earlier ones it
// sees.
QUIRE_DEVICE int DepthOf(const Scoring& scoring, int token, int index) {
  return __popcll(scoring.tree_mask[token] & ((uint64_t{1} << index) - 1));
}

QUIRE_DEVICE int PlaceOf(const Scoring& scoring, const Query& query) {
  if (scoring.tree_mask == nullptr) return query.position;
  return query.position - query.index + DepthOf(scoring, query.token, query.index);
}

// ALiBi for one row, over the keys from `first_key` on.
class Alibi {
 public:
  // REQUIRES: there are slopes.
  QUIRE_DEVICE Alibi(const AttendParams& params, const QueryRow& row, int first_key)
      : slope_(
            kLog2E *
            params.scoring.slopes[(row.query.sequence * params.scoring.slopes_stride) + row.head]),
        position_(static_cast<float>(PlaceOf(params.scoring, row.query) - first_key)) {}

  // The same for every row. Positions are relative so that floats hold them exactly.
  static QUIRE_DEVICE float KeyPosition(const Mask& mask, int first_key, int key) {
    return static_cast<float>(PositionOf(mask, key) - first_key);
  }

  // The same for a key that may be a draft.
  static QUIRE_DEVICE float KeyPlace(const AttendParams& params, const Sequence& sequence,
                                     int first_key, int key) {
    const int draft = key - (sequence.kv_len - sequence.q_len);
    if (params.scoring.tree_mask != nullptr && draft >= 0 && draft < sequence.q_len) {
      key += DepthOf(params.scoring, sequence.first_token + draft, draft) - draft;
    }
    return KeyPosition(params.mask, first_key, key);
  }

  QUIRE_DEVICE float Apply(float score, float key_position) const {
    return fmaf(-slope_, fabsf(position_ - key_position), score);
  }

 private:
  float slope_;
  float position_;
};

// A word whose lowest `count` bits are set, for any count.
QUIRE_DEVICE uint32_t LowBits(int count) { return __funnelshift_lc(~0U, 0, Max(count, 0)); }

// Bit b says whether a tree mask, or the window under it, hides key `first_key + b` from a query.
// REQUIRES: there is a tree mask.
QUIRE_DEVICE uint32_t HiddenKeys(const Scoring& scoring, const Sequence& sequence,
                                 const Query& query, int first_key) {
  const int first_draft = sequence.kv_len - sequence.q_len;
  const int shift = first_key - first_draft;
  const bool has_drafts = shift > -32 && shift < sequence.q_len;
  uint64_t drafts = has_drafts ? ~scoring.tree_mask[query.token] : 0;
  uint32_t behind = 0;
  if (scoring.tree_left != kUnbounded || scoring.tree_right != kUnbounded) {
    const int place = PlaceOf(scoring, query);
    behind = LowBits(place - scoring.tree_left - first_key);
    const bool reaches_drafts =
        has_drafts && Min(scoring.tree_left, scoring.tree_right) < sequence.q_len;
#pragma unroll 1
    for (int draft = 0; reaches_drafts && draft < sequence.q_len; ++draft) {
      const int ahead = first_draft + DepthOf(scoring, sequence.first_token + draft, draft) - place;
      if (ahead > scoring.tree_right || -ahead > scoring.tree_left) drafts |= uint64_t{1} << draft;
    }
  }
  if (!has_drafts) return behind;
  return behind | static_cast<uint32_t>(shift < 0 ? drafts << -shift : drafts >> shift);
}

// A row's `max` need only keep its weights within fp16, since the final division corrects them. So
// it stays until a score passes it by kSlack, and the output seldom needs rescaling.
template <bool kFp8>
struct Headroom {
  // The products with an FP8 cache are in fp16 even for bf16 queries, whose accuracy counts on
  // small weights. So those start higher in fp16's range.
  static constexpr float kLift = kFp8 ? 7 : 0;
  static constexpr float kSlack = kFp8 ? 15 : 12;
  // A weight up to this is certain to come from a score within the slack.
  static constexpr float kSafeWeight = kFp8 ? 32000 : 4000;

  static QUIRE_DEVICE bool Passes(float score, float max) { return score - max > kSlack; }
  static QUIRE_DEVICE float NextMax(float max, float score) {
    return Passes(score, max) ? score - kLift : max;
  }
};

// For a kernel that reports a row's largest score.
struct NoHeadroom {
  static QUIRE_DEVICE bool Passes(float score, float max) { return score > max; }
  static QUIRE_DEVICE float NextMax(float max, float score) { return fmaxf(max, score); }
};

// What to subtract from scores. While a row has seen nothing, -inf - -inf would be NaN.
QUIRE_DEVICE float Baseline(float max) { return max == -kInfinity ? 0 : max; }

// Moves a row's total to a new maximum, and returns the factor for its output.
QUIRE_DEVICE float Rebase(RowTotal& total, float max) {
  const float factor = max == total.max ? 1 : Exp2(total.max - max);
  total = {max, __fmul_rn(total.sum, factor)};
  return factor;
}

// How two results' outputs are added. It rounds alike wherever it is used.
class Blend {
 public:
  // Adds `later` to `total`.
  QUIRE_DEVICE Blend(RowTotal& total, RowTotal later)
      : earlier_(Rebase(total, fmaxf(total.max, later.max))),
        later_(Exp2(later.max - Baseline(total.max))) {
    total.sum = fmaf(later_, later.sum, total.sum);
  }

  QUIRE_DEVICE float operator()(float earlier, float later) const {
    return fmaf(later_, later, earlier * earlier_);
  }

 private:
  float earlier_;
  float later_;
};

}  // namespace quire::cuda
