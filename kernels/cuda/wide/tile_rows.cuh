// A warp's running softmax over 16 rows of a wide piece, the same under mma.sync and wgmma.
//
// With g = lane / 4 and t = lane % 4, a lane's accumulator i belongs to row g + 8 * (i / 2 % 2) and
// column 8 * (i / 4) + 2t + i % 2.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/faults.cuh"
#include "kernels/cuda/common/query_rows.h"
#include "kernels/cuda/common/scoring.cuh"
#include "kernels/cuda/ptx/grid.cuh"
#include "kernels/cuda/ptx/math.cuh"
#include "kernels/cuda/wide/soft_cap.cuh"

namespace quire::cuda {

// With kFp8 the products are in fp16, and each row of Q may have a unit of its own.
template <bool kFp8 = false>
class TileRows {
 public:
  QUIRE_DEVICE TileRows(const AttendParams& params, const Piece& piece, int first_row)
      : params_(params), piece_(piece), first_row_(first_row) {
    const KeyRange both = Intersect(Visible(0), Visible(1));
    seen_by_all_ = {__reduce_max_sync(kAllLanes, both.begin),
                    __reduce_min_sync(kAllLanes, both.end)};
    const float factor = ScoreFactor(params, piece.kv_head);
    plain_ = !AnyLane(params.scoring.has_options || !(factor > 0));
    for (float& each : factors_) each = factor;
    totals_[0] = totals_[1] = {-kInfinity, EmptySum(params, piece)};
  }

  // Says what 1 stands for in the lane's two rows of Q.
  QUIRE_DEVICE void SetUnits(float first, float second) {
    static_assert(kFp8);
    factors_[0] *= first;
    factors_[1] *= second;
  }

  // Whether the piece has no options. Theirs is a lot of code, and a loop that jumped over it would
  // miss the instruction cache, so a kernel has a loop for each answer.
  QUIRE_DEVICE bool is_plain() const { return plain_; }

  // The lane's two rows, within the piece.
  QUIRE_DEVICE int row(int r) const { return first_row_ + (LaneHere() / 4) + (8 * r); }
  QUIRE_DEVICE RowTotal& total(int r) { return totals_[r]; }

  // Turns a tile of q.k into weights, packed as the left operand of the next product: four
  // registers for every 16 keys. If it raises a maximum, the output needs rescaling before they are
  // added to it.
  //
  // Most tiles raise none, so it does not look for their maxima. It uses the old ones, and starts
  // again only if the weights' sum shows that one of them may be too large.
  // REQUIRES: kIsPlain == is_plain().
  template <Element kType, bool kIsPlain, int kCount>
  QUIRE_DEVICE void Weigh(float (&scores)[kCount], int first_key, uint32_t (&weights)[kCount / 2]) {
    bool is_careful = !kIsPlain || !has_maxima_ || first_key < seen_by_all_.begin ||
                      first_key + (2 * kCount) > seen_by_all_.end;
    // Without options, the scale is left to the FMA that feeds the exponential.
    const float factors[2] = {kIsPlain ? Factor(0) : 1, kIsPlain ? Factor(1) : 1};
    float sums[2];
#pragma unroll 1
    for (;; is_careful = true) {
      float baselines[2] = {totals_[0].max, totals_[1].max};
      if (is_careful) {
        if (!kIsPlain) ApplyOptions(scores, first_key);
        ApplyMask(scores, first_key);
        RaiseToScores(scores, factors);
        for (int r = 0; r < 2; ++r) baselines[r] = Baseline(totals_[r].max);
        if (kIsPlain && !has_maxima_) SubtractHugeMaxima(scores, baselines);
      }
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        const int r = RowOf(i);
        const float low = Exp2(fmaf(scores[i], factors[r], -baselines[r]));
        const float high = Exp2(fmaf(scores[i + 1], factors[r], -baselines[r]));
        sums[r] = i < 4 ? low + high : sums[r] + (low + high);
        weights[i / 2] = Pack<kType>(low, high);
      }
      if (is_careful || !AnyLane(fmaxf(sums[0], sums[1]) > Room::kSafeWeight)) break;
    }
    totals_[0].sum += sums[0];
    totals_[1].sum += sums[1];
  }

  // Moves the rows to maxima that are no lower. REQUIRES: no rescale is due.
  QUIRE_DEVICE void Raise(float first_max, float second_max) {
    rescale_[0] = Rebase(totals_[0], first_max);
    rescale_[1] = Rebase(totals_[1], second_max);
    needs_rescale_ = AnyLane(rescale_[0] != 1 || rescale_[1] != 1);
    has_maxima_ = !AnyLane(fmaxf(fabsf(first_max), fabsf(second_max)) >= kHuge);
  }

  QUIRE_DEVICE bool needs_rescale() const { return needs_rescale_; }

  template <int kCount>
  QUIRE_DEVICE void Rescale(float (&output)[kCount]) {
    needs_rescale_ = false;
#pragma unroll
    for (int i = 0; i < kCount; ++i) output[i] *= rescale_[RowOf(i)];
  }

  // Until this, each lane's sums cover its own columns.
  QUIRE_DEVICE void FinishSums() {
#pragma unroll
    for (RowTotal& total : totals_) total.sum = SumOverLanes<1, 4>(total.sum);
  }

 private:
  using Room = Headroom<kFp8>;
  static constexpr float kHuge = 0x1p21F;

  static QUIRE_DEVICE constexpr int RowOf(int i) { return (i / 2) % 2; }
  static QUIRE_DEVICE constexpr int ColumnOf(int i) { return (8 * (i / 4)) + (i % 2); }
  static QUIRE_DEVICE int LaneKey(int first_key) { return first_key + (2 * (LaneHere() % 4)); }

  QUIRE_DEVICE float Factor(int r) const { return factors_[kFp8 ? r : 0]; }

  // The FMA does not round its product as the maximum was rounded, and at a huge score the
  // difference alone would overflow. So such a row's maximum is taken off here, after rounding.
  template <int kCount>
  QUIRE_DEVICE void SubtractHugeMaxima(float (&scores)[kCount], float (&baselines)[2]) const {
    const bool is_huge[2] = {fabsf(baselines[0]) >= kHuge, fabsf(baselines[1]) >= kHuge};
    if (!AnyLane(is_huge[0] || is_huge[1])) [[likely]] {
      return;
    }
    const float inverses[2] = {Reciprocal(Factor(0)), Reciprocal(Factor(1))};
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const int r = RowOf(i);
      if (is_huge[r]) scores[i] = (__fmul_rn(scores[i], Factor(r)) - baselines[r]) * inverses[r];
    }
    for (int r = 0; r < 2; ++r) baselines[r] = is_huge[r] ? 0 : baselines[r];
  }

  QUIRE_DEVICE KeyRange Visible(int r) const { return VisibleKeys(params_, piece_, row(r)); }

  template <int kCount>
  QUIRE_DEVICE void RaiseToScores(const float (&scores)[kCount], const float (&factors)[2]) {
    float largest[8];  // Independent chains.
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      largest[i % 8] = i < 8 ? scores[i] : fmaxf(largest[i % 8], scores[i]);
    }
    const auto next_max = [&](int r) {
      const float* own = &largest[2 * r];
      const float score = MaxOverLanes<1, 4>(fmaxf(fmaxf(own[0], own[1]), fmaxf(own[4], own[5])));
      return Room::NextMax(totals_[r].max, __fmul_rn(factors[r], score));
    };
    Raise(next_max(0), next_max(1));
  }

  // Reads what it needs again for every tile, which leaves the plain loop its registers.
  template <int kCount>
  QUIRE_DEVICE void ApplyOptions(float (&scores)[kCount], int first_key) const {
    const Scoring& scoring = params_.scoring;
    const auto factor = [&](int i) { return Factor(RowOf(i)); };
    if (scoring.cap > 0) {
      SoftCapTile(scoring, factor, scores);
    } else {
#pragma unroll
      for (int i = 0; i < kCount; ++i) scores[i] = __fmul_rn(scores[i], factor(i));
    }
    const int key = LaneKey(first_key);
    if (scoring.slopes != nullptr) ApplyAlibi(scores, first_key);
    if (scoring.tree_mask == nullptr) return;
#pragma unroll 1
    for (int r = 0; r < 2; ++r) {
      const Query query = WideRowOf(params_, piece_, row(r)).query;
#pragma unroll 1
      for (int word = 0; 32 * word < 2 * kCount; ++word) {
        const uint32_t hidden = HiddenKeys(scoring, piece_.sequence, query, key + (32 * word));
        if (AnyLane(hidden != 0)) Hide(scores, r, word, hidden);
      }
    }
  }

  template <int kCount>
  QUIRE_DEVICE void ApplyAlibi(float (&scores)[kCount], int first_key) const {
    const Sequence& sequence = piece_.sequence;
    const int key = LaneKey(first_key);
    const Alibi rows[2] = {{params_, WideRowOf(params_, piece_, row(0)), key},
                           {params_, WideRowOf(params_, piece_, row(1)), key}};
    if (params_.scoring.tree_mask == nullptr ||
        first_key + (2 * kCount) <= sequence.kv_len - sequence.q_len) {
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        const float position = Alibi::KeyPosition(params_.mask, key, key + ColumnOf(i));
        scores[i] = rows[RowOf(i)].Apply(scores[i], position);
      }
      return;
    }
#pragma unroll 1
    for (int turn = 0; turn < kCount / 2; ++turn) {
      const int column = (8 * (turn / 2)) + (turn % 2);
      const float place = Alibi::KeyPlace(params_, sequence, key, key + column);
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (ColumnOf(i) == column) scores[i] = rows[RowOf(i)].Apply(scores[i], place);
      }
    }
  }

  // Few tiles meet a tree mask, so its loops stay rolled and this picks the registers.
  template <int kCount>
  static QUIRE_DEVICE void Hide(float (&scores)[kCount], int r, int word, uint32_t hidden) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const uint32_t bits = RowOf(i) == r && ColumnOf(i) / 32 == word ? hidden : 0;
      if ((bits & (1U << (ColumnOf(i) % 32))) != 0) scores[i] = -kInfinity;
    }
  }

  // Selects and never adds, because a hidden score may be NaN.
  template <int kCount>
  QUIRE_DEVICE void ApplyMask(float (&scores)[kCount], int first_key) const {
    const int key = LaneKey(first_key);
    if (first_key + (2 * kCount) > seen_by_all_.end) {
      const int ends[2] = {Visible(0).end - key, Visible(1).end - key};
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (ColumnOf(i) >= ends[RowOf(i)]) scores[i] = -kInfinity;
      }
    }
    if (first_key < seen_by_all_.begin) {
      const int begins[2] = {Visible(0).begin - key, Visible(1).begin - key};
#pragma unroll
      for (int i = 0; i < kCount; ++i) {
        if (ColumnOf(i) < begins[RowOf(i)]) scores[i] = -kInfinity;
      }
    }
  }

  const AttendParams& params_;
  const Piece& piece_;
  int first_row_;
  KeyRange seen_by_all_;
  bool plain_;
  float factors_[kFp8 ? 2 : 1];
  RowTotal totals_[2];
  bool has_maxima_ = false;  // Every row has seen a key, and none a huge score.
  bool needs_rescale_ = false;
  float rescale_[2];
};

}  // namespace quire::cuda
