#include <algorithm>
#include <cstdint>
#include <random>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "tests/kernels/cuda/host_plan.h"
#include "tests/kernels/cuda/rehearsal.h"

namespace quire {
namespace {

constexpr AttentionConfig kLatent = {
    .query_heads = 16, .kv_heads = 1, .key_dim = 576, .value_dim = 512, .latent = true};

PlannedStep RandomStep(int seed) {
  std::mt19937 random(seed);
  const auto pick = [&](std::initializer_list<int32_t> values) {
    return values.begin()[random() % values.size()];
  };
  PlannedStep step = {.gpu = pick({0, 0, 1}) == 0 ? kH200 : kSm86,
                      .forced_parts = pick({0, 0, 0, 1, 7}),
                      .may_be_direct = pick({0, 0, 1}) == 1};
  AttentionConfig& config = step.config;
  config.kv_heads = pick({1, 2, 3, 8});
  config.query_heads = config.kv_heads * pick({1, 4, 7, 24});
  config.key_dim = config.value_dim = pick({64, 128, 256});
  if (pick({0, 0, 0, 1}) == 1) {
    config = kLatent;
    config.query_heads = pick({5, 16, 64});
  }
  config.kv_type = pick({0, 0, 1}) == 1 ? DType::kFloat8E4M3 : DType::kBFloat16;
  config.page_size = pick({4, 16, 48});
  config.causal = pick({0, 1, 1}) == 1;
  config.window.left = pick({-1, -1, -1, -1, 0, 700});
  config.batch_invariant = pick({0, 0, 0, 0, 1}) == 1;
  int32_t shared = 0;
  for (int32_t level = pick({0, 1, 2, 5}); level > 0; --level) {
    step.prefixes.push_back({pick({192, 528, 2400}), 1 << step.prefixes.size(), pick({0, 0, 1})});
    shared += step.prefixes.back().keys;
  }
  const int32_t sequences = pick({1, 2, 5, 20, 70});
  const int32_t most_queries = sequences > 20 ? pick({1, 3}) : pick({1, 4, 150});
  const int32_t most_keys = pick({40, 2000, 30000});
  for (int32_t s = 0; s < sequences; ++s) {
    step.q_lens.push_back(pick({0, 1, 1, most_queries, most_queries, 1 + (most_queries / 3)}));
    step.kv_lens.push_back(pick({0, shared, shared, shared}) +
                           static_cast<int32_t>(random() % most_keys));
  }
  return step;
}

PlannedStep Uniform(int32_t sequences, int32_t q_len, int32_t kv_len) {
  return {.q_lens = std::vector(sequences, q_len), .kv_lens = std::vector(sequences, kv_len)};
}

int64_t KeysRead(const std::vector<cuda::NarrowPiece>& span) {
  int64_t keys = 0;
  for (const auto& piece : span) keys += (piece.key_end - piece.key_begin) << piece.head_shift;
  return keys;
}

// On each of eight heads.
int64_t KeysRead(const HostPlan& plan) {
  int64_t keys = 0;
  for (const auto& span : plan.spans) keys += KeysRead(span);
  for (const cuda::WidePiece& piece : plan.wide_pieces) keys += piece.whole_end - piece.key_begin;
  return keys / 8;
}

int64_t BlocksWith(const HostPlan& plan, size_t pieces) {
  return std::ranges::count(plan.spans, pieces, &std::vector<cuda::NarrowPiece>::size) *
         plan.params().span_blocks;
}

TEST(Planner, EveryRowGetsEachOfItsKeysOnce) {
  for (int seed = 0; seed < 300 && !HasFailure(); ++seed) {
    SCOPED_TRACE("seed " + std::to_string(seed));
    Rehearsal(RandomStep(seed)).ExpectEveryKeyOnce();
  }
}

TEST(Planner, BalancesOneLongSequenceAmongShortOnes) {
  PlannedStep step = Uniform(64, 1, 1000);
  step.kv_lens[17] = 100000;
  const int64_t share = ((63 * 1000) + 100000) * 8 / kH200.sms;
  for (const auto& span : HostPlan(step).spans) EXPECT_LT(KeysRead(span), share * 11 / 10);
}

TEST(Planner, GivesEachBlockOnePieceOfASmallBatch) {
  for (const int32_t keys : {8192, 16384}) {
    const HostPlan plan(Uniform(1, 1, keys));
    EXPECT_GE(BlocksWith(plan, 1), 96);
    EXPECT_EQ(BlocksWith(plan, 2), 0);
  }
}

TEST(Planner, TakesTheHeadsOfShortSequencesTogether) {
  EXPECT_EQ(BlocksWith(HostPlan(Uniform(32, 1, 130)), 1), 128);
}

TEST(Planner, GivesEachShortPieceAClusterAndNoMerge) {
  const HostPlan plan(Uniform(1, 1, 1024));
  EXPECT_EQ(BlocksWith(plan, 1), 8 * 4);
  for (const auto& span : plan.spans) EXPECT_TRUE(span.empty() || span.front().parts <= 1);
}

TEST(Planner, ReadsEachKeyOnceForUpTo32Rows) {
  const HostPlan plan(Uniform(8, 8, 4000));
  EXPECT_TRUE(plan.wide_pieces.empty());
  EXPECT_EQ(KeysRead(plan), 8 * 4000);
}

TEST(Planner, CutsAPromptOnlyToFillTheCard) {
  EXPECT_EQ(HostPlan(Uniform(1, 32, 32768)).wide_pieces.size(), 128);
  EXPECT_TRUE(HostPlan(Uniform(1, 8192, 8192)).merge_tasks.empty());
}

TEST(Planner, StartsWithTheLongestPiece) {
  const HostPlan plan({.q_lens = {300, 2000, 900}, .kv_lens = {300, 2000, 900}});
  EXPECT_EQ(plan.wide_pieces.front().key_end, 2000);
  EXPECT_LE(plan.wide_pieces.back().key_end, 128);
}

TEST(Planner, SkipsTheKeysBehindAWindow) {
  PlannedStep step = Uniform(8, 1, 32768);
  step.config.window.left = 4095;
  EXPECT_EQ(KeysRead(HostPlan(step)), 8 * 4096);
}

TEST(Planner, SkipsTheKeysOutsideKeyRanges) {
  PlannedStep decode = Uniform(8, 1, 20000);
  PlannedStep mixed = {.q_lens = {1, 700, 3, 300}, .kv_lens = {9000, 8500, 8193, 300}};
  decode.chunk = mixed.chunk = 8192;
  EXPECT_EQ(KeysRead(HostPlan(decode)), 8 * (20000 % 8192));
  Rehearsal(mixed).ExpectEveryKeyOnce();
}

// 64 sequences have 256 rows, which are two wide tiles.
TEST(Prefixes, AreReadOnceForEachTileOfRows) {
  PlannedStep step = Uniform(64, 1, 8448);
  step.prefixes = {{8192}};
  EXPECT_EQ(KeysRead(HostPlan(step)), (2 * 8192) + (64 * 256));
}

TEST(Prefixes, Nest) {
  PlannedStep step = Uniform(64, 1, 8448);
  step.prefixes = {{1024}, {3072, 4}, {4096, 16}};
  EXPECT_EQ(KeysRead(HostPlan(step)), (2 * 1024) + (4 * 3072) + (16 * 4096) + (64 * 256));
}

TEST(Prefixes, OddRequestsCostOnlyThemselves) {
  PlannedStep step = Uniform(64, 1, 8448);
  step.prefixes = {{8192}};
  for (int32_t odd = 1; odd <= 6; ++odd) step.kv_lens[odd * 9] = odd * 1024;
  EXPECT_LE(KeysRead(HostPlan(step)), (2 * 8192) + (58 * 256) + (21 * 1024));

  step = Uniform(64, 1, 8448);
  step.prefixes = {{1024}, {7168, 1, 1}};
  EXPECT_EQ(KeysRead(HostPlan(step)), (2 * 8192) + (64 * 256) + 7168);
}

TEST(Prefixes, ASmallGroupNeedsNoWideKernel) {
  PlannedStep step = Uniform(4, 1, 8448);
  step.prefixes = {{8192}};
  const HostPlan plan(step);
  EXPECT_EQ(plan.wide_model().blocks, 0);
  EXPECT_EQ(KeysRead(plan), 8192 + (4 * 256));
}

TEST(Invariance, ALongSequenceUsesTheCardAndIsAddedUpAsInAPrompt) {
  PlannedStep decode = Uniform(1, 1, 40000);
  PlannedStep chunk = Uniform(1, 2048, 40000);
  decode.config.batch_invariant = chunk.config.batch_invariant = true;
  EXPECT_GE(HostPlan(decode).wide_pieces.size(), 128);
  EXPECT_TRUE(HostPlan(chunk).merge_tasks.empty());
  EXPECT_EQ(Rehearsal(decode).EdgesOf(0), Rehearsal(chunk).EdgesOf(2047));
}

TEST(Direct, ALongSequenceAmongShortOnesGetsHalfTheCard) {
  for (const AttentionConfig& config : {PlannedStep().config, kLatent}) {
    PlannedStep step = Uniform(8, 1, 100);
    step.config = config;
    step.kv_lens[5] = 100000;
    step.may_be_direct = true;
    const HostPlan plan(step);
    ASSERT_TRUE(plan.params().direct);
    for (const auto& span : plan.spans) {
      EXPECT_LT(KeysRead(span) / plan.params().span_blocks, 100000 * config.kv_heads / 60);
    }
  }
}

TEST(Direct, LeavesToThePlannerLongSequencesThatFillTheCard) {
  for (const int32_t keys : {1000, 30000}) {
    PlannedStep step = Uniform(32, 1, keys);
    step.may_be_direct = true;
    EXPECT_EQ(bool{HostPlan(step).params().direct}, keys == 1000);
  }
}

}  // namespace
}  // namespace quire
