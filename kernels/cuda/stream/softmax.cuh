// A reader's running softmax, in the layout of products.cuh. Whatever is the same for all of a
// row's keys is worked out once, by the lane of that number, and shuffled to where it is needed.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/faults.cuh"
#include "kernels/cuda/common/scoring.cuh"
#include "kernels/cuda/stream/products.cuh"

namespace quire::cuda {

// For the row that has the lane's number.
struct LaneRow {
  QUIRE_DEVICE LaneRow(const AttendParams& params, const Piece& piece, int kv_head)
      : kv_head(kv_head),
        visible(VisibleKeys(params, piece, Lane())),
        seen_by_all{__reduce_max_sync(kAllLanes, visible.begin),
                    __reduce_min_sync(kAllLanes, visible.end)},
        factor(ScoreFactor(params, kv_head)) {}

  int kv_head;
  KeyRange visible;
  KeyRange seen_by_all;
  float factor;
  float max = -kInfinity;
};

template <typename Config, int kRows>
class StreamSoftmax {
 public:
  using Products = StreamProducts<Config, kRows>;
  using Scores = typename Products::Scores;
  using Output = typename Products::Output;

  QUIRE_DEVICE StreamSoftmax(const AttendParams& params, const Piece& piece, LaneRow& row,
                             const ReaderMemory<Config>& memory, int warp)
      : params_(params), piece_(piece), row_(row), memory_(memory), warp_(warp) {
    ForEachColumn([&](int c) {
      factors_[c] = Config::kFp8 ? FromLane(row.factor, RowOf(c)) : row.factor;
      sums_[c] = EmptySum(params, piece);
    });
  }

  // Leaves the tile's weights in its stage, and the output ready for them.
  //
  // Most tiles raise no maximum, so it does not look for theirs. It uses the old ones, and starts
  // again only if some warp then finds a score that is too far above.
  QUIRE_DEVICE void Weigh(Scores& scores, int first_key, Output& output) {
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) scores[i] = __fmul_rn(scores[i], factors_[ColumnOf(i)]);
    Adjust(scores, first_key + (16 * warp_));
    Scores weights;
#pragma unroll 1
    for (bool is_careful = !has_maxima_;; is_careful = true) {
      if (is_careful) RaiseMaxima(scores, output);
      float highest = -kInfinity;
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) {
        const float above = scores[i] - baselines_[ColumnOf(i)];
        highest = fmaxf(highest, above);
        weights[i] = Exp2(above);
      }
      Products::StoreWeights(memory_.stage(), warp_, weights);
      const bool passes = !is_careful && Room::Passes(highest, 0);
      if (!SyncAndVote(kReaderMeets + memory_.reader, kWarpgroupSize, passes)) break;
    }
#pragma unroll
    for (int i = 0; i < kRows / 2; ++i) sums_[ColumnOf(i)] += weights[i];
  }

  // The warpgroup must meet before they are read.
  QUIRE_DEVICE void ShareSums() const {
    ForEachColumn([&](int c) { Share(c, SumOverLanes<4, kWarpSize>(sums_[c])); });
  }

  // The row of one of the lane's columns, and the column of an accumulator.
  static QUIRE_DEVICE int RowOf(int c) { return (8 * (c / 2)) + (2 * (Lane() % 4)) + (c % 2); }
  static QUIRE_DEVICE constexpr int ColumnOf(int i) { return (2 * (i / 4)) + (i % 2); }

 private:
  using Room = Headroom<Config::kFp8>;
  static constexpr int kColumns = kRows / 4;

  template <typename Visit>
  static QUIRE_DEVICE void ForEachColumn(Visit visit) {
#pragma unroll
    for (int c = 0; c < kColumns; ++c) visit(c);
  }

  // The accumulator of a column for the lane's first key. That for its second is two further on.
  static QUIRE_DEVICE constexpr int FirstOf(int c) { return (4 * (c / 2)) + (c % 2); }

  QUIRE_DEVICE void Share(int c, float value) const {
    if (Lane() < 4) reinterpret_cast<float*>(&memory_.own.by_warp[RowOf(c)])[warp_] = value;
  }

  // Applies the options and the mask, for the 16 keys from `first_key` on.
  QUIRE_DEVICE void Adjust(Scores& scores, int first_key) const {
    uint32_t hidden = 0;
    if (Config::kTakesOptions && params_.scoring.has_options) {
      hidden = ApplyOptions(scores, first_key);
    } else if (first_key >= row_.seen_by_all.begin && first_key + 16 <= row_.seen_by_all.end) {
      return;
    }
    hidden |= LowBits(row_.visible.begin - first_key) | ~LowBits(row_.visible.end - first_key);
    ForEachColumn([&](int c) {
      const uint32_t bits = FromLane(hidden, RowOf(c)) >> (Lane() / 4);
      if ((bits & 1) != 0) scores[FirstOf(c)] = -kInfinity;
      if ((bits & 0x100) != 0) scores[FirstOf(c) + 2] = -kInfinity;
    });
  }

  // Returns the keys that a tree mask hides from the lane's row.
  QUIRE_DEVICE uint32_t ApplyOptions(Scores& scores, int first_key) const {
    const Scoring& scoring = params_.scoring;
    if (scoring.cap > 0) {
#pragma unroll
      for (int i = 0; i < kRows / 2; ++i) scores[i] = SoftCap(scoring, scores[i]);
    }
    const QueryRow row = cuda::RowOf(params_, piece_, row_.kv_head, LaneHere());
    if (scoring.slopes != nullptr) {
      const Alibi own(params_, row, first_key);
      const float place =
          Alibi::KeyPlace(params_, piece_.sequence, first_key, first_key + (LaneHere() % 16));
      const float places[2] = {FromLane(place, Lane() / 4), FromLane(place, 8 + (Lane() / 4))};
      ForEachColumn([&](int c) {
        const Alibi alibi = WordsFromLane(own, RowOf(c));
        scores[FirstOf(c)] = alibi.Apply(scores[FirstOf(c)], places[0]);
        scores[FirstOf(c) + 2] = alibi.Apply(scores[FirstOf(c) + 2], places[1]);
      });
    }
    if (scoring.tree_mask == nullptr) return 0;
    return HiddenKeys(scoring, piece_.sequence, row.query, first_key);
  }

  QUIRE_DEVICE void RaiseMaxima(const Scores& scores, Output& output) {
    ForEachColumn([&](int c) {
      Share(c, MaxOverLanes<4, kWarpSize>(fmaxf(scores[FirstOf(c)], scores[FirstOf(c) + 2])));
    });
    SyncAt(kReaderMeets + memory_.reader, kWarpgroupSize);
    const float4 each = memory_.own.by_warp[Lane() % kRows];
    const float max = Room::NextMax(row_.max, fmaxf(fmaxf(each.x, each.y), fmaxf(each.z, each.w)));
    const float rescale = max == row_.max ? 1 : Exp2(row_.max - max);
    const bool has_output = AnyLane(row_.max != -kInfinity);
    row_.max = max;
    has_maxima_ = !AnyLane(max == -kInfinity);
    ForEachColumn([&](int c) { baselines_[c] = FromLane(Baseline(max), RowOf(c)); });
    if (!has_output) return;
    ForEachColumn([&](int c) {
      const float factor = FromLane(rescale, RowOf(c));
      sums_[c] *= factor;
#pragma unroll
      for (int block = 0; block < Products::kBlocks; ++block) {
        output[block][FirstOf(c)] *= factor;
        output[block][FirstOf(c) + 2] *= factor;
      }
    });
  }

  const AttendParams& params_;
  const Piece& piece_;
  LaneRow& row_;
  const ReaderMemory<Config>& memory_;
  int warp_;
  bool has_maxima_ = false;  // Every row has seen a key.
  float factors_[kColumns];
  float baselines_[kColumns];
  float sums_[kColumns];  // Over this lane's keys.
};

}  // namespace quire::cuda
