#include "backend/cuda/token_shares.h"

#include <algorithm>
#include <vector>

#include "backend/cuda/selection.h"
#include "backend/cuda/shape.h"
#include "gtest/gtest.h"
#include "kernels/cuda/sparse/pieces.h"
#include "tests/kernels/cuda/host_plan.h"

namespace quire {
namespace {

AttentionConfig Sparse(int32_t heads) {
  return {.query_heads = heads,
          .kv_heads = 1,
          .key_dim = 576,
          .value_dim = 512,
          .latent = true,
          .selection = {.max_entries = 2051, .slots = true, .max_extra_entries = 128}};
}

SparseShares SharesOf(const AttentionConfig& config, int32_t tokens, const cuda::Gpu& gpu) {
  return {config, {tokens, tokens, 1, 1}, MainKernel(config, gpu)->tile, gpu, 0};
}

// For each token and head, how many places of the lists its pieces take.
std::vector<int> PlacesTaken(const AttentionConfig& config, int32_t tokens) {
  const SparseShares shares = SharesOf(config, tokens, kH200);
  char entries = 0;
  cuda::AttendParams params = {.shape = ShapeOf(config)};
  params.batch.tokens = tokens;
  cuda::SparseParams sparse = {.split = shares.Split(tokens)};
  sparse.lists[0] = {.entries = {&entries}, .length = config.selection.max_entries};
  sparse.lists[1] = {.entries = {&entries}, .length = config.selection.max_extra_entries};
  std::vector<int> taken(static_cast<size_t>(tokens) * config.query_heads);
  for (int32_t number = 0; number < sparse.split.pieces; ++number) {
    const cuda::SparsePiece piece = SparsePieceAt(params, sparse, number);
    EXPECT_TRUE(piece.partial_row == cuda::kNone ||
                piece.partial_row + piece.rows <= shares.partial_rows());
    for (int list = 0; list < cuda::kSparseLists; ++list) {
      const cuda::KeyRange share = cuda::ShareOf<64>(sparse, piece, list);
      const int first = (piece.sequence.first_token * config.query_heads) + piece.first_row;
      for (int row = 0; row < piece.rows; ++row) {
        taken[first + row] += std::max(share.end - share.begin, 0);
      }
    }
  }
  return taken;
}

TEST(SparseShares, EveryHeadGetsAllOfBothLists) {
  for (const int32_t heads : {8, 48, 128}) {
    for (const int32_t tokens : {1, 5, 64, 140}) {
      const std::vector<int> taken = PlacesTaken(Sparse(heads), tokens);
      EXPECT_EQ(std::ranges::count(taken, 2051 + 128), tokens * heads) << heads << " " << tokens;
    }
  }
}

TEST(SparseShares, CutListsOnlyToFillTheCard) {
  for (const cuda::Gpu& gpu : {kH200, kSm86}) {
    EXPECT_GT(SharesOf(Sparse(64), 2, gpu).Split(2).pieces, gpu.sms / 2);
    EXPECT_EQ(SharesOf(Sparse(64), 4096, gpu).Split(4096).parts.value(), 1);
  }
  AttentionConfig invariant = Sparse(64);
  invariant.batch_invariant = true;
  EXPECT_EQ(SharesOf(invariant, 2, kH200).Split(2).parts.value(), 1);
}

TEST(IndexerShares, ScratchIsBoundedAndHoldsEveryRow) {
  const AttentionConfig config = {.query_heads = 64,
                                  .kv_heads = 1,
                                  .key_dim = 128,
                                  .value_dim = 128,
                                  .latent = true,
                                  .kv_type = DType::kFloat8E4M3,
                                  .kv_format = CacheFormat::kIndex132,
                                  .selection = {.max_entries = 2048}};
  for (const int32_t keys : {1, 131072, 1 << 24}) {
    const IndexerShares shares(config, {1, 4096, 4096, keys}, MainKernel(config, kH200)->tile,
                               kH200);
    EXPECT_LE(shares.scratch_words() * sizeof(uint32_t), 160 << 20);
    for (const int32_t tokens : {1, 512, 513, 4096}) {
      cuda::IndexerParams indexer = {};
      const int blocks = shares.Divide(tokens, indexer);
      const int rows =
          indexer.pass == cuda::IndexerPass::kWhole ? blocks * indexer.group_tokens : tokens;
      EXPECT_GE(indexer.stretch_keys.value(), 4096);
      EXPECT_LE(int64_t{rows} * (indexer.best_words + indexer.stretch_keys.value()),
                shares.scratch_words());
    }
  }
}

}  // namespace
}  // namespace quire
