#include "backend/cuda/direct.h"

#include <algorithm>
#include <cstdint>

#include "backend/cuda/shape.h"
#include "kernels/cuda/narrow/limits.h"
#include "kernels/cuda/planner/direct.h"

namespace quire {
namespace {

// That one block can merge in well under a microsecond.
constexpr int kMergedBytes = 32 << 10;
// A block takes several times as long over these as the planner would take.
constexpr int kLongKeys = 2048;

// Without a planner there are no merge tasks, so only blocks that merge together share the work.
float MergeSteps(const cuda::Shape& shape, const cuda::Tile& tile, const cuda::Gpu& gpu) {
  const int mergers = tile.merging == cuda::Merging::kTogether ? gpu.sms : 1;
  return static_cast<float>(shape.value_dim * sizeof(float)) /
         static_cast<float>(mergers * tile.readers * tile.keys * HeadBytes(shape));
}

class NarrowDeal {
 public:
  NarrowDeal(const cuda::Shape& shape, const BatchLimits& limits, const KernelSelection& selection,
             const cuda::Gpu& gpu)
      : shape_(shape),
        model_(selection.narrow_model),
        gpu_(gpu),
        has_clusters_(gpu.Has(cuda::kClusters) &&
                      selection.narrow.tile.merging != cuda::Merging::kTogether),
        span_blocks_(SpanBlocks(shape, limits, selection.narrow.tile, gpu)),
        uncut_steps_(selection.narrow.tile.uncut_steps),
        merge_steps_(MergeSteps(shape, selection.narrow.tile, gpu)),
        is_long_(limits.max_kv_len > kLongKeys),
        sequences_(limits.max_sequences),
        row_tiles_(cuda::CeilDiv(limits.max_query_len * shape.group.value(), model_.tile_rows)),
        rows_(std::min(limits.max_query_len * shape.group.value(), model_.tile_rows)),
        team_shift_(cuda::BitWidth((rows_ - 1) / model_.warp_rows)),
        max_head_shift_(std::clamp(model_.reader_shift - team_shift_, 0, model_.max_head_shift)) {
    while (span_blocks_ > 1 && IsCrowded()) span_blocks_ /= 2;
  }

  DirectRun Choose() const {
    const int shift = ClusterShift();
    const int clusters = ClustersOf(shift);
    if (Pieces(max_head_shift_) > clusters || (shift == 0 && !model_.merges)) return {};
    if (IsCrowded()) return {};
    // With heads taken together, a long sequence can be dealt more of the card.
    const cuda::DirectLayout even = LayoutFor(clusters, shift);
    const cuda::DirectLayout roomy = LayoutFor(clusters / 4, shift);
    constexpr int kFewSteps = 8;
    const int few_tiles = (kFewSteps * gpu_.sms << model_.reader_shift) / shape_.kv_heads;
    return {.model = {.row_tiles = row_tiles_,
                      .tile_rows = model_.tile_rows,
                      .tile_keys = model_.tile_keys,
                      .team_shift = team_shift_,
                      .cluster_shift = shift,
                      .layouts = {even, roomy},
                      .few_tiles = static_cast<float>(few_tiles)},
            .blocks = clusters * span_blocks_ << shift,
            .span_blocks = span_blocks_};
  }

 private:
  int ClustersOf(int shift) const { return gpu_.ClustersOf(span_blocks_ << shift); }
  int Pieces(int head_shift) const {
    return sequences_ * row_tiles_ * (shape_.kv_heads >> head_shift);
  }

  // With few clusters to spare, uneven lengths would cost more than the planner does.
  bool IsCrowded() const {
    return is_long_ && sequences_ > 1 && 2 * Pieces(max_head_shift_) > ClustersOf(0);
  }

  int ClusterShift() const {
    if (!has_clusters_) return 0;
    const int most = cuda::BitWidth(cuda::kMaxClusterBlocks) - 1;
    if (model_.merges) {
      // Results are small, so the aim is a cluster for each piece, and no second merge.
      int shift = most;
      while (shift > 0 && Pieces(0) > ClustersOf(shift)) --shift;
      return shift;
    }
    // Results are large, so the aim is to use every SM, and yet leave each little to merge.
    const int result_bytes = rows_ * shape_.value_dim * static_cast<int>(sizeof(float));
    int shift = 1;
    while (shift < most && Pieces(0) <= ClustersOf(shift + 1) &&
           (ClustersOf(shift) / Pieces(0) * result_bytes) >> shift > kMergedBytes) {
      ++shift;
    }
    return shift;
  }

  cuda::DirectLayout LayoutFor(int most_pieces, int cluster_shift) const {
    int head_shift = 0;
    while (head_shift < max_head_shift_ && Pieces(head_shift) > most_pieces) ++head_shift;
    const int runs = shape_.kv_heads >> head_shift;
    const int tiles = span_blocks_ << (model_.reader_shift - head_shift + cluster_shift);
    const auto step_tiles = static_cast<float>(tiles);
    const float part_steps = static_cast<float>(rows_ << head_shift) * merge_steps_ /
                             static_cast<float>(1 << cluster_shift);
    // After a cluster's own merge, a second one costs as much as a step or two.
    const float least_steps = cluster_shift > 0 ? 2 : 1;
    return {.head_shift = head_shift,
            .head_runs = cuda::Divisor(runs),
            .slots = cuda::Divisor(ClustersOf(cluster_shift) / (runs * row_tiles_)),
            .parts_per_tile = 1 / (step_tiles * least_steps),
            .balance = 1 / (step_tiles * part_steps),
            .uncut_tiles = tiles * uncut_steps_};
  }

  const cuda::Shape& shape_;
  const cuda::NarrowModel& model_;
  const cuda::Gpu& gpu_;
  bool has_clusters_;
  int span_blocks_;
  int uncut_steps_;
  float merge_steps_;  // For one row of one part.
  bool is_long_;
  int sequences_;
  int row_tiles_;
  int rows_;  // Of a piece.
  int team_shift_;
  int max_head_shift_;
};

// Pieces are neither cut nor sorted, so this is for a few short prompts of about one length.
DirectRun DealWide(const cuda::Shape& shape, const BatchLimits& limits,
                   const KernelSelection& selection) {
  constexpr int kShortKeys = 1024;
  const cuda::Tile& tile = selection.wide.tile;
  const int blocks = selection.wide_model.blocks;
  const int64_t row_tiles =
      cuda::CeilDiv<int64_t>(int64_t{limits.max_query_len} * shape.group.value(), tile.rows);
  const int64_t pieces = row_tiles * limits.max_sequences * shape.kv_heads;
  const bool is_even =
      int64_t{limits.max_sequences} * limits.max_query_len <= 2LL * limits.max_tokens;
  const bool is_short =
      limits.max_kv_len <= std::max<int64_t>(kShortKeys, 2LL * limits.max_query_len);
  if (!tile.runs_direct || !is_even || !is_short ||
      pieces > int64_t{cuda::kMaxDirectPieces} * blocks) {
    return {};
  }
  return {.model = {.row_tiles = static_cast<int32_t>(row_tiles),
                    .tile_rows = tile.rows,
                    .tile_keys = cuda::Divisor(tile.keys),
                    .layouts = {{.head_runs = cuda::Divisor(shape.kv_heads)}}},
          .role = cuda::Role::kWide,
          .blocks = static_cast<int>(std::min<int64_t>(pieces, blocks))};
}

}  // namespace

DirectRun ChooseDirectRun(const AttentionConfig& config, const BatchLimits& limits,
                          const KernelSelection& selection, const cuda::Gpu& gpu) {
  if (config.batch_invariant || limits.max_sequences > cuda::kMaxDirectSequences) return {};
  const cuda::Shape shape = ShapeOf(config);
  const int64_t rows = int64_t{limits.max_query_len} * shape.group.value();
  if (selection.narrow && rows <= selection.narrow.tile.best_rows) {
    return NarrowDeal(shape, limits, selection, gpu).Choose();
  }
  return selection.wide ? DealWide(shape, limits, selection) : DirectRun();
}

}  // namespace quire
