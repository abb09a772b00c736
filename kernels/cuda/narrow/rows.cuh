// A warp's running softmax and output for a narrow piece, in the layout of products.cuh.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/query_rows.h"
#include "kernels/cuda/common/scoring.cuh"
#include "kernels/cuda/narrow/products.cuh"

namespace quire::cuda {

// Accumulates kSteps steps of 16 output dims.
template <typename Math, int kSteps>
class DecodeRows {
 public:
  using Scores = typename Math::Scores;

  QUIRE_DEVICE DecodeRows(const AttendParams& params, const Piece& piece, int kv_head)
      : params_(params), piece_(piece), kv_head_(kv_head) {
    seen_by_all_ = {VisibleKeys(params.mask, piece, RowAt(piece.rows - 1).query).begin,
                    VisibleKeys(params.mask, piece, RowAt(0).query).end};
    ForEachRow([&](int r, int i) { totals_[r][i] = {-kInfinity, 0}; });
  }

  // Takes in the tile of scores that starts at `first_key`, and the values that start at
  // `first_chunk` of a shared tile.
  QUIRE_DEVICE void Add(Scores& scores, int first_key, uint32_t tile, int first_chunk) {
    if (params_.scoring.has_options) [[unlikely]] {
      ApplyOptions(scores, first_key);
    }
    ApplyMask(scores, first_key);
    RaiseMaxima(scores);
    typename Math::Operand weights[Math::kKeyBlocks];
    Weigh(scores, weights);
    WithWidening<Math::kFp8>(params_, [&](auto way) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        Math::AddToOutput(tile, first_chunk + (step * Math::kChunksPerStep), weights, output_[step],
                          way);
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

  // Rows past the piece's last repeat that one.
  QUIRE_DEVICE QueryRow RowAt(int row) const {
    return RowOf(params_.shape, piece_.sequence, kv_head_,
                 piece_.first_row + Clamp(row, 0, piece_.rows - 1));
  }

  QUIRE_DEVICE void ApplyOptions(Scores& scores, int first_key) const {
    const Scoring& scoring = params_.scoring;
    if (scoring.cap > 0) {
      ForEachRow([&](int r, int i) {
        ForEachScore(scores, r, i, [&](float& score, int) { score = SoftCap(scoring, score); });
      });
    }
    if (scoring.slopes != nullptr) {
      ForEachRow([&](int r, int i) {
        const Alibi alibi(params_, RowAt(Math::Row(r, i)), first_key);
        ForEachScore(scores, r, i, [&](float& score, int key) {
          score = alibi.Apply(score, Alibi::KeyPosition(params_.mask, first_key, first_key + key));
        });
      });
    }
    if (scoring.tree_mask != nullptr) {
      ForEachRow([&](int r, int i) {
        const uint32_t hidden =
            HiddenKeys(scoring, piece_.sequence, RowAt(Math::Row(r, i)).query, first_key);
        ForEachScore(scores, r, i, [&](float& score, int key) {
          if (((hidden >> key) & 1) != 0) score = -kInfinity;
        });
      });
    }
  }

  QUIRE_DEVICE void ApplyMask(Scores& scores, int first_key) const {
    if (first_key < seen_by_all_.begin || first_key + Math::kKeys > seen_by_all_.end) {
      ForEachRow([&](int r, int i) {
        const KeyRange visible = VisibleKeys(params_.mask, piece_, RowAt(Math::Row(r, i)).query);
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
      raises |= largest[r][i] > totals_[r][i].max + kMaxSlack;
    });
    if (!AnyLane(raises)) return;
    ForEachRow([&](int r, int i) {
      const float max = NextMax(totals_[r][i].max, MaxOverLanes<4, kWarpSize>(largest[r][i]));
      const float factor = Rebase(totals_[r][i], max);
#pragma unroll
      for (auto& step : output_) {
        step[r][i] *= factor;
        step[r][i + 2] *= factor;
      }
    });
  }

  QUIRE_DEVICE void Weigh(Scores& scores, typename Math::Operand (&weights)[Math::kKeyBlocks]) {
    ForEachRow([&](int r, int i) {
      const float baseline = Baseline(totals_[r][i].max);
      ForEachScore(scores, r, i, [&](float& score, int) {
        score = Exp2(score - baseline);
        totals_[r][i].sum += score;
      });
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
  int kv_head_;
  KeyRange seen_by_all_;
  RowTotal totals_[Math::kRowTiles][2];  // The sums are over this lane's keys.
  float output_[kSteps][Math::kRowTiles][4] = {};
};

}  // namespace quire::cuda
