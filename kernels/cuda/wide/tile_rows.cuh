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
    const KeyRange visible = VisibleKeys(params, piece, first_row + (LaneHere() % 16));
    seen_by_all_ = {__reduce_max_sync(kAllLanes, visible.begin),
                    __reduce_min_sync(kAllLanes, visible.end)};
    edge_ = LaneHere() < 16 ? visible.begin : visible.end;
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
  // REQUIRES: if kIsPlain, the call has no options.
  template <Element kType, bool kIsPlain, int kCount>
  QUIRE_DEVICE void Weigh(float (&scores)[kCount], int first_key, uint32_t (&weights)[kCount / 2]) {
    bool is_careful = !kIsPlain || !has_maxima_ || first_key < seen_by_all_.begin ||
                      first_key + (2 * kCount) > seen_by_all_.end;
    // Without options, the scale is left to the FMA that feeds the exponential.
    float factors[2] = {kIsPlain ? Factor(0) : 1, kIsPlain ? Factor(1) : 1};
    float sums[2];
#pragma unroll 1
    for (;; is_careful = true) {
      float baselines[2] = {totals_[0].max, totals_[1].max};
      if (is_careful) {
        if (!kIsPlain) ApplyOptions(scores, first_key);
        MaskAndRaise<kIsPlain, kCount>(scores, first_key, factors, 0);
        for (int r = 0; r < 2; ++r) baselines[r] = Baseline(totals_[r].max);
      }
#pragma unroll
      for (int i = 0; i < kCount; i += 2) {
        weights[i / 2] = Exponentiate<kType>(scores, i, factors, baselines, sums);
      }
      if (is_careful || !AnyLane(fmaxf(sums[0], sums[1]) > Room::kSafeWeight)) break;
    }
    totals_[0].sum += sums[0];
    totals_[1].sum += sums[1];
  }

  // The same for a piece's first tile in a call without options, with the same bits. That is the
  // one at the causal edge, and often the only one, so the keys that no row sees are skipped.
  template <Element kType, int kCount>
  QUIRE_DEVICE void WeighFirst(float (&scores)[kCount], int first_key,
                               uint32_t (&weights)[kCount / 2]) {
    constexpr int kRun = kCount % 16 == 0 ? 16 : 8;
    const int seen = __reduce_max_sync(kAllLanes, LaneHere() < 16 ? INT32_MIN : edge_) - first_key;
    float factors[2] = {Factor(0), Factor(1)};
    MaskAndRaise<true, kRun>(scores, first_key, factors, seen);
    needs_rescale_ = false;  // There is no output yet.
    const float baselines[2] = {Baseline(totals_[0].max), Baseline(totals_[1].max)};
    float sums[2];
#pragma unroll
    for (uint32_t& pair : weights) pair = 0;
    ForEachRun<kRun, kCount>(seen, [&](int first) {
#pragma unroll
      for (int i = first; i < first + kRun; i += 2) {
        weights[i / 2] = Exponentiate<kType>(scores, i, factors, baselines, sums);
      }
    });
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

  // Calls visit(first) for the first run of kRun accumulators, and for each other that begins
  // within the tile's first `keys` keys.
  template <int kRun, int kCount, int kFirst = 0, typename Visit>
  static QUIRE_DEVICE void ForEachRun(int keys, Visit visit) {
    visit(kFirst);
    if constexpr (kFirst + kRun < kCount) {
      if (ColumnOf(kFirst + kRun) < keys) ForEachRun<kRun, kCount, kFirst + kRun>(keys, visit);
    }
  }

  // Returns the weights for scores i and i + 1, and adds them to their row's sum.
  template <Element kType, int kCount>
  static QUIRE_DEVICE uint32_t Exponentiate(const float (&scores)[kCount], int i,
                                            const float (&factors)[2], const float (&baselines)[2],
                                            float (&sums)[2]) {
    const int r = RowOf(i);
    const float low = Exp2(fmaf(scores[i], factors[r], -baselines[r]));
    const float high = Exp2(fmaf(scores[i + 1], factors[r], -baselines[r]));
    sums[r] = i < 4 ? low + high : sums[r] + (low + high);
    return Pack<kType>(low, high);
  }

  // Two kinds of row cannot leave their factor to the FMA, and are multiplied here. One that is not
  // positive would turn the mask and the maximum around. And the FMA does not round its product as
  // the maximum was rounded, so that at a huge score the difference alone would overflow.
  template <bool kIsPlain, int kRun, int kCount>
  QUIRE_DEVICE void MaskAndRaise(float (&scores)[kCount], int first_key, float (&factors)[2],
                                 int keys) {
    bool multiplies[2] = {!(factors[0] > 0), !(factors[1] > 0)};
    float maxima[2];
#pragma unroll 1
    for (bool any_multiplies = kIsPlain && AnyLane(multiplies[0] || multiplies[1]);;) {
      if (any_multiplies) [[unlikely]] {
#pragma unroll
        for (int i = 0; i < kCount; ++i) {
          scores[i] = __fmul_rn(scores[i], multiplies[RowOf(i)] ? factors[RowOf(i)] : 1);
        }
        for (int r = 0; r < 2; ++r) factors[r] = multiplies[r] ? 1 : factors[r];
      }
      ApplyMask<kRun>(scores, first_key, keys);
      FindMaxima<kRun>(scores, keys, factors, maxima);
      for (int r = 0; r < 2; ++r) {
        multiplies[r] = factors[r] != 1 && fabsf(Baseline(maxima[r])) >= kHuge;
      }
      any_multiplies = kIsPlain && AnyLane(multiplies[0] || multiplies[1]);
      if (!any_multiplies) break;
    }
    Raise(maxima[0], maxima[1]);
  }

  template <int kRun, int kCount>
  QUIRE_DEVICE void FindMaxima(const float (&scores)[kCount], int keys, const float (&factors)[2],
                               float (&maxima)[2]) const {
    float largest[8];  // Independent chains.
    ForEachRun<kRun, kCount>(keys, [&](int first) {
#pragma unroll
      for (int i = first; i < first + kRun; ++i) {
        largest[i % 8] = i < 8 ? scores[i] : fmaxf(largest[i % 8], scores[i]);
      }
    });
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float* own = &largest[2 * r];
      const float score = MaxOverLanes<1, 4>(fmaxf(fmaxf(own[0], own[1]), fmaxf(own[4], own[5])));
      maxima[r] = Room::NextMax(totals_[r].max, __fmul_rn(factors[r], score));
    }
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
  template <int kRun, int kCount>
  QUIRE_DEVICE void ApplyMask(float (&scores)[kCount], int first_key, int keys) const {
    if (first_key >= seen_by_all_.begin && first_key + (2 * kCount) <= seen_by_all_.end) return;
    // A bit for each of the lane's columns that lies before an edge.
    const auto before = [&](int lane) {
      const int edge = FromLane(edge_, lane + (LaneHere() / 4)) - LaneKey(first_key);
      return LowBits((2 * (edge >> 3)) + Min(edge & 7, 2));
    };
    const uint32_t seen[2] = {before(16) & ~before(0), before(24) & ~before(8)};
    ForEachRun<kRun, kCount>(keys, [&](int first) {
#pragma unroll
      for (int r = 0; r < 2; ++r) {
#pragma unroll
        for (int j = first / 2; j < (first + kRun) / 2; ++j) {
          float& score = scores[(4 * (j / 2)) + (2 * r) + (j % 2)];
          score = (seen[r] & (1U << j)) != 0 ? score : -kInfinity;
        }
      }
    });
  }

  const AttendParams& params_;
  const Piece& piece_;
  int first_row_;
  KeyRange seen_by_all_;
  int edge_;  // Lane i has the first key that row i sees, and lane 16 + i the end of those.
  bool plain_;
  float factors_[kFp8 ? 2 : 1];
  RowTotal totals_[2];
  bool has_maxima_ = false;  // Every row has seen a key, and none a huge score.
  bool needs_rescale_ = false;
  float rescale_[2];
};

}  // namespace quire::cuda
