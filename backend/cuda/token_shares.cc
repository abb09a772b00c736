#include "backend/cuda/token_shares.h"

#include <algorithm>
#include <limits>

#include "backend/cuda/selection.h"
#include "backend/cuda/shape.h"
#include "kernels/cuda/indexer/spec.h"
#include "kernels/cuda/narrow/limits.h"

namespace quire {
namespace {

// Parts are only made to fill the card, so there is room for so many waves of them.
constexpr int kWavesOfParts = 3;
constexpr int kMostParts = 64;

constexpr int kLineWords = 32;
constexpr int64_t kMostScratchWords = 40 << 20;
constexpr int kStretchMultiple = 256;
constexpr int kLeastStretch = 4096;
constexpr int kMostGroupTokens = 8;

int KeysPerToken(const AttentionConfig& config, const BatchLimits& limits) {
  const SelectionShape& lists = config.selection;
  if (lists.max_entries > 0) return (lists.max_entries * lists.span) + lists.max_extra_entries;
  const int64_t window = config.window.left < 0 ? cuda::kUnbounded : config.window.left + 1LL;
  return static_cast<int>(std::min<int64_t>({window, limits.max_kv_len, cuda::kUnbounded}));
}

}  // namespace

SparseShares::SparseShares(const AttentionConfig& config, const BatchLimits& limits,
                           const cuda::Tile& tile, const cuda::Gpu& gpu, int forced_parts)
    : shape_(ShapeOf(config)),
      tile_(tile),
      rates_(gpu.rates),
      sms_(gpu.sms),
      blocks_(gpu.sms * BlocksPerSm(tile, gpu)),
      is_forced_(forced_parts > 0),
      tiles_(cuda::CeilDiv(KeysPerToken(config, limits), tile.keys)),
      most_parts_(config.batch_invariant
                      ? 1
                      : std::min({tiles_, kMostParts, is_forced_ ? forced_parts : kMostParts})) {
  const int64_t rows = int64_t{limits.max_tokens} * config.query_heads;
  const int64_t room = int64_t{kWavesOfParts} * blocks_ * std::min(tile.rows, shape_.group.value());
  partial_rows_ = most_parts_ > 1 ? std::min(rows * most_parts_, room) : 0;
}

// In microseconds. A tile takes as long whether its rows are used or not, but a piece with fewer
// has less to write.
float SparseShares::Estimate(int64_t tokens, int tile_rows, int parts) const {
  constexpr float kPieceTime = 2;
  constexpr float kMergeTime = 2;
  const int group = shape_.group.value();
  const int64_t pieces = tokens * shape_.kv_heads * cuda::CeilDiv(group, tile_rows) * parts;
  const auto sharers = static_cast<float>(blocks_) / static_cast<float>(sms_);
  const auto flops =
      static_cast<float>(2 * tile_.rows * tile_.keys * (tile_.key_dim + tile_.value_dim));
  const auto bytes = static_cast<float>(2 * tile_.keys * HeadElements(shape_));
  const float step = sharers * std::max(flops / rates_.flops, bytes / rates_.read_bytes);
  const auto row_bytes = static_cast<float>(shape_.value_dim * (parts > 1 ? 4 : 2));
  const float piece =
      kPieceTime + (static_cast<float>(cuda::CeilDiv(tiles_, parts)) * step) +
      (static_cast<float>(std::min(tile_rows, group)) * row_bytes / rates_.written_bytes);
  const float time = static_cast<float>(cuda::CeilDiv<int64_t>(pieces, blocks_)) * piece;
  if (parts == 1) return time;
  const auto merged_rows = static_cast<float>(tokens * shape_.kv_heads * group * parts);
  return time + kMergeTime +
         (merged_rows * row_bytes / rates_.read_bytes / static_cast<float>(sms_));
}

cuda::SparseSplit SparseShares::Split(int32_t tokens) const {
  const int group = shape_.group.value();
  const int64_t rows = int64_t{tokens} * shape_.kv_heads * group;
  const int most_parts =
      static_cast<int>(std::clamp<int64_t>(partial_rows_ / rows, 1, most_parts_));
  int best_rows = tile_.rows;
  int best_parts = most_parts;
  float best_time = is_forced_ ? 0 : std::numeric_limits<float>::infinity();
  for (int tile_rows = tile_.rows; tile_rows >= cuda::kMaxWarpRows; tile_rows /= 2) {
    for (int parts = 1; parts <= most_parts; ++parts) {
      const float time = Estimate(tokens, tile_rows, parts);
      if (time >= best_time) continue;
      best_time = time;
      best_rows = tile_rows;
      best_parts = parts;
    }
  }
  const int row_tiles = cuda::CeilDiv(group, best_rows);
  return {.parts = cuda::Divisor(best_parts),
          .row_tiles = cuda::Divisor(row_tiles),
          .tile_rows = best_rows,
          .pieces = tokens * shape_.kv_heads * row_tiles * best_parts,
          .merge_shift = cuda::BitWidth((best_parts - 1) / cuda::kSparseMergeLoads)};
}

IndexerShares::IndexerShares(const AttentionConfig& config, const BatchLimits& limits,
                             const cuda::Tile& tile, const cuda::Gpu& gpu)
    : k_(config.selection.max_entries),
      best_words_(cuda::RoundUp(k_, kLineWords)),
      pair_shift_(2 * config.query_heads <= cuda::kIndexColumns ? 1 : 0),
      most_group_(std::min((tile.rows / cuda::kIndexColumns) << pair_shift_, kMostGroupTokens)),
      sms_(gpu.sms) {
  // A row for each token, or for each place in every block's group.
  const int64_t rows = limits.max_tokens <= cuda::kIndexerThreads
                           ? limits.max_tokens
                           : std::max(cuda::kIndexerThreads, sms_ * most_group_);
  const int64_t keys =
      cuda::RoundUp<int64_t>(std::max(limits.max_kv_len, kLeastStretch), kStretchMultiple);
  scratch_words_ = std::min(rows * (best_words_ + keys), kMostScratchWords);
}

int IndexerShares::Divide(int32_t tokens, cuda::IndexerParams& indexer) const {
  const bool spreads = tokens <= cuda::kIndexerThreads;
  // Smaller groups leave less of the card idle in the last wave.
  const int group = spreads || tokens >= 2 * sms_ * most_group_ ? most_group_ : most_group_ / 2;
  const int blocks = spreads ? tokens : std::min(cuda::CeilDiv(tokens, group), sms_);
  const int64_t row_words = scratch_words_ / (spreads ? tokens : blocks * group);
  indexer.k = k_;
  indexer.best_words = best_words_;
  indexer.stretch_keys = cuda::Divisor(static_cast<int32_t>(row_words - best_words_) /
                                       kStretchMultiple * kStretchMultiple);
  indexer.group_tokens = group;
  indexer.pair_shift = pair_shift_;
  indexer.pass = spreads ? cuda::IndexerPass::kScoresFirstStretch : cuda::IndexerPass::kWhole;
  return blocks;
}

}  // namespace quire
