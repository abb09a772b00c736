// A warp's running softmax and output for a narrow piece, in the layout of products.cuh.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/faults.cuh"
#include "kernels/cuda/common/query_rows.h"
#include "kernels/cuda/common/scoring.cuh"
#include "kernels/cuda/narrow/products.cuh"
#include "kernels/cuda/narrow/query.cuh"

namespace quire::cuda {

// Accumulates kSteps steps of 16 output dims.
template <typename Math, int kSteps, bool kTakesOptions, typename Room = Headroom<Math::kFp8>>
class DecodeRows {
 public:
  using Scores = typename Math::Scores;

  QUIRE_DEVICE DecodeRows(const AttendParams& params, const WarpRows& rows)
      : params_(params), piece_(rows.piece), rows_(rows) {
    seen_by_all_ = {Visible((Math::kRowTiles * kRowsPerMma) - 1).begin, Visible(0).end};
    ForEachRow([&](int r, int i) { totals_[r][i] = {-kInfinity, EmptySum(params, piece_)}; });
  }

  // Takes in the tile of scores that starts at `first_key`, and the values that start at
  // `first_chunk` of a shared tile.
  QUIRE_DEVICE void Add(Scores& scores, int first_key, uint32_t tile, int first_chunk) {
    if (kTakesOptions && params_.scoring.has_options) [[unlikely]] {
      ApplyOptions(scores, first_key);
    }
    ApplyMask(scores, first_key);
    AddMasked(scores, tile, first_chunk);
  }

  // The same for scores to which the options and the mask have been applied.
  QUIRE_DEVICE void AddMasked(Scores& scores, uint32_t tile, int first_chunk) {
    RaiseMaxima(scores);
    typename Math::Operand weights[Math::kKeyBlocks];
    typename Math::Units units;
    Weigh(scores, weights, units);
    WithWidening<Math::kFp8>(params_, [&](auto way) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        Math::AddToOutput(tile, first_chunk + (step * Math::kChunksPerStep), weights, units,
                          output_[step], way);
      }
    });
  }

  // Calls put_total(row, total) from one lane of each row, and put_output(row, dim, value).
  template <typename PutTotal, typename PutOutput>
  QUIRE_DEVICE void Export(PutTotal put_total, PutOutput put_output) const {
    ForEachRow([&](int r, int i) {
      const int row = Math::Row(r, i);
      const RowTotal total = {totals_[r][i].max, SumOverLanes<4, kWarpSize>(totals_[r][i].sum)};
      if (Lane() < 4) put_total(row, total);
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        put_output(row, (16 * step) + Math::OutputDim(i), output_[step][r][i]);
        put_output(row, (16 * step) + Math::OutputDim(i + 2), output_[step][r][i + 2]);
      }
    });
  }

 private:
  template <typename Visit>
  static QUIRE_DEVICE void ForEachRow(Visit visit) {
#pragma unroll
    for (int r = 0; r < Math::kRowTiles; ++r) {
      visit(r, 0);
      visit(r, 1);
    }
  }

  // Calls visit(score, key within the tile) for the lane's scores in one row.
  template <typename Visit>
  static QUIRE_DEVICE void ForEachScore(Scores& scores, int r, int i, Visit visit) {
#pragma unroll
    for (int j = 0; j < Math::kKeyBlocks; ++j) {
      visit(scores[j][r][i], Math::Key(j, i));
      visit(scores[j][r][i + 2], Math::Key(j, i + 2));
    }
  }

  QUIRE_DEVICE KeyRange Visible(int row) const {
    return VisibleKeys(params_, piece_, rows_.first_row + row);
  }

  QUIRE_DEVICE void ApplyOptions(Scores& scores, int first_key) const {
    const Scoring& scoring = params_.scoring;
    if (scoring.cap > 0) {
      ForEachRow([&](int r, int i) {
        ForEachScore(scores, r, i, [&](float& score, int) { score = SoftCap(scoring, score); });
      });
    }
    // These two are rare, so the rows take turns at one copy of the code.
    if (scoring.slopes == nullptr && scoring.tree_mask == nullptr) return;
#pragma unroll 1
    for (int turn = 0; turn < 2 * Math::kRowTiles; ++turn) {
      const QueryRow row = rows_.At(params_, Math::Row(turn / 2, turn % 2));
      if (scoring.slopes != nullptr) {
        const Alibi alibi(params_, row, first_key);
#pragma unroll 1
        for (int key = Math::Key(0, 0); key < Math::kKeys; key += 8) {
          const float place = Alibi::KeyPlace(params_, piece_.sequence, first_key, first_key + key);
          ForEachScoreOf(scores, turn, 1U << key,
                         [&](float& score) { score = alibi.Apply(score, place); });
        }
      }
      if (scoring.tree_mask != nullptr) {
        ForEachScoreOf(scores, turn, HiddenKeys(scoring, piece_.sequence, row.query, first_key),
                       [&](float& score) { score = -kInfinity; });
      }
    }
  }

  // Those of the lane's row number `turn`, for the keys whose bits are set.
  template <typename Visit>
  static QUIRE_DEVICE void ForEachScoreOf(Scores& scores, int turn, uint32_t keys, Visit visit) {
    ForEachRow([&](int r, int i) {
      const uint32_t bits = turn == (2 * r) + i ? keys : 0;
      ForEachScore(scores, r, i, [&](float& score, int key) {
        if (((bits >> key) & 1) != 0) visit(score);
      });
    });
  }

  QUIRE_DEVICE void ApplyMask(Scores& scores, int first_key) const {
    if (first_key < seen_by_all_.begin || first_key + Math::kKeys > seen_by_all_.end) {
      ForEachRow([&](int r, int i) {
        const KeyRange visible = Visible(Math::Row(r, i));
        ForEachScore(scores, r, i, [&](float& score, int key) {
          if (!visible.Contains(first_key + key)) score = -kInfinity;
        });
      });
    }
  }

  // In most tiles no row needs a new maximum, and one vote replaces all the shuffles.
  QUIRE_DEVICE void RaiseMaxima(Scores& scores) {
    float largest[Math::kRowTiles][2];
    bool raises = false;
    ForEachRow([&](int r, int i) {
      largest[r][i] = -kInfinity;
      ForEachScore(scores, r, i,
                   [&](float score, int) { largest[r][i] = fmaxf(largest[r][i], score); });
      raises |= Room::Passes(largest[r][i], totals_[r][i].max);
    });
    if (!AnyLane(raises)) return;
    ForEachRow([&](int r, int i) {
      const float max = Room::NextMax(totals_[r][i].max, MaxOverLanes<4, kWarpSize>(largest[r][i]));
      const float factor = Rebase(totals_[r][i], max);
#pragma unroll
      for (auto& step : output_) {
        step[r][i] *= factor;
        step[r][i + 2] *= factor;
      }
    });
  }

  // Behind an attention sink all a tile's weights are tiny, and their two fp16 terms would be
  // subnormal. Returns what 1 stands for.
  static QUIRE_DEVICE float ScaleWeights(Scores& weights, int r, int i) {
    float largest = 0;
    ForEachScore(weights, r, i, [&](float weight, int) { largest = fmaxf(largest, weight); });
    const HalfScale half = HalfScaleFor(MaxOverLanes<4, kWarpSize>(largest));
    ForEachScore(weights, r, i, [&](float& weight, int) { weight *= half.scale; });
    return half.unit;
  }

  QUIRE_DEVICE void Weigh(Scores& scores, typename Math::Operand (&weights)[Math::kKeyBlocks],
                          typename Math::Units& units) {
    ForEachRow([&](int r, int i) {
      const float baseline = Baseline(totals_[r][i].max);
      ForEachScore(scores, r, i, [&](float& score, int) {
        score = Exp2(score - baseline);
        totals_[r][i].sum += score;
      });
      units[r][i] = Math::kFloatQuery ? ScaleWeights(scores, r, i) : 1;
    });
#pragma unroll
    for (int j = 0; j < Math::kKeyBlocks; ++j) {
      ForEachRow([&](int r, int half) {
        uint32_t terms[Math::kTerms];
        Math::PackTerms(scores[j][r][2 * half], scores[j][r][(2 * half) + 1], terms);
#pragma unroll
        for (int term = 0; term < Math::kTerms; ++term) {
          weights[j][r][term][half] = Transpose(terms[term]);
        }
      });
    }
  }

  const AttendParams& params_;
  const Piece& piece_;
  WarpRows rows_;
  KeyRange seen_by_all_;
  RowTotal totals_[Math::kRowTiles][2];  // The sums are over this lane's keys.
  float output_[kSteps][Math::kRowTiles][4] = {};
};

}  // namespace quire::cuda
