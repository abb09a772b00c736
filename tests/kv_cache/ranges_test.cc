// Chunks and spans, which reach attention as key ranges, and the sparse configs that are refused.

#include <gtest/gtest.h>

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "quire/paged_kv_cache.h"
#include "quire/registry.h"
#include "tests/kv_cache/cache_test.h"
#include "tests/kv_cache/checked_cache.h"
#include "tests/kv_cache/test_backend.h"

namespace quire {
namespace {

constexpr int kDim = 64;
constexpr TokenId kImage = 99;

using Means = std::vector<float>;

// Layer 0 is full, layer 1 has chunks of 6, and layer 2 has a window of 3 and sees spans.
CacheOptions MaskedOptions() {
  CacheOptions options =
      TestOptions({TestGroup({0}, 16), TestGroup({1}, 16, 5), TestGroup({2}, 16, 2)});
  options.groups[1].chunk = 6;
  options.groups[2].sees_spans = true;
  options.placeholder_ids = {kImage};
  for (LayerGroup& group : options.groups) {
    group.config.query_type = group.config.kv_type = DType::kFloat32;
  }
  return options;
}

class RangesTest : public testing::Test {
 protected:
  // Queries are 0 and a value is its position, so a row is the middle of the keys that it sees.
  std::vector<Means> Step(const std::vector<StepEntry>& entries) {
    std::vector<float> values;
    for (const StepEntry& entry : entries) {
      const int32_t length = cache_->Length(entry.sequence).value();
      for (size_t i = 0; i < entry.tokens.size(); ++i) {
        values.insert(values.end(), kDim, static_cast<float>(length + i));
      }
    }
    const std::vector<float> zeros(values.size());
    std::vector<float> output(values.size());
    const InputRows zero_rows = DenseRows<const void>(zeros.data(), 1, kDim);
    const AttendArgs args = {.query = zero_rows,
                             .output = DenseRows<void>(output.data(), 1, kDim),
                             .append = {zero_rows, DenseRows<const void>(values.data(), 1, kDim)}};
    const StepId step = cache_->BeginStep(entries).value();
    std::vector<Means> layers(cache_->num_layers());
    for (int32_t layer = 0; layer < cache_->num_layers(); ++layer) {
      EXPECT_EQ(cache_->Attend(step, layer, args), kOk);
      for (size_t at = 0; at < output.size(); at += kDim) layers[layer].push_back(output[at]);
    }
    EXPECT_EQ(cache_->Commit(step), kOk);
    return layers;
  }

  SequenceId Start() { return cache_->Admit({}).value().sequence; }
  absl::Status Begin(const StepEntry& entry) { return cache_->BeginStep({entry}).status(); }

  std::unique_ptr<AttentionBackend> backend_ = CreateBackend("reference").value();
  std::unique_ptr<PagedKvCache> cache_ = PagedKvCache::Create(*backend_, MaskedOptions()).value();
};

TEST_F(RangesTest, AChunkedGroupSeesOnlyItsChunk) {
  const SequenceId a = Start();
  const SequenceId b = Start();
  Step({{a, Count(0, 10)}});
  const std::vector<Means> layers = Step({{b, Count(20, 2)}, {a, Count(10, 4)}});
  EXPECT_EQ(layers[0], (Means{0, 0.5, 5, 5.5, 6, 6.5}));
  EXPECT_EQ(layers[1], (Means{0, 0.5, 8, 8.5, 12, 12.5}));
  EXPECT_EQ(layers[2], (Means{0, 0.5, 9, 10, 11, 12}));
}

TEST_F(RangesTest, OnlyAGroupThatSeesSpansLooksAhead) {
  const SequenceId a = Start();
  Step({{a, Count(0, 4)}});
  const Tokens tokens = {7, kImage, kImage, kImage, kImage, kImage, 8};
  const std::vector<TokenSpan> spans = {{5, 3}, {8, 2}};
  const std::vector<Means> layers = Step({{a, tokens, {}, spans}});
  EXPECT_EQ(layers[0], (Means{2, 2.5, 3, 3.5, 4, 4.5, 5}));
  EXPECT_EQ(layers[1], (Means{2, 2.5, 6, 6.5, 7, 7.5, 8}));
  EXPECT_EQ(layers[2], (Means{3, 5, 5.5, 6, 7.5, 8, 9}));
}

TEST_F(RangesTest, BadSpansAndTreesAreRefusedByName) {
  const SequenceId a = Start();
  const Tokens tokens = {7, kImage, kImage};
  EXPECT_EQ(Begin({a, tokens, {}, {{1, 3}}}), Invalid("entries[0].spans[0] has position 1"));
  EXPECT_EQ(Begin({a, tokens, {}, {{2, 1}, {1, 1}}}), Invalid("spans[1]"));
  EXPECT_EQ(Begin({a, tokens, {}, {{0, 2}}}), Invalid("placeholder_ids"));
  EXPECT_EQ(Begin({a, tokens, {1, 3, 5}}), Invalid("groups[1].chunk"));
  EXPECT_EQ(Begin({a, tokens, {1, 3, 5}, {{1, 2}}}), Invalid("tree_mask and spans"));
  cache_ = PagedKvCache::Create(*backend_, TestOptions({TestGroup({0}, 4)})).value();
  EXPECT_EQ(Begin({Start(), tokens, {}, {{1, 2}}}), Invalid("sees_spans"));
}

TEST_F(RangesTest, WhatTheCacheOrItsBackendCannotKeepIsRefusedByName) {
  CacheOptions options = MaskedOptions();
  const auto create = [&] { return PagedKvCache::Create(*backend_, options).status(); };
  options.groups[1].chunk = -1;
  EXPECT_EQ(create(), Invalid("groups[1].chunk"));
  options.groups[0].config.selection.max_entries = 4;
  EXPECT_EQ(create(), Invalid("groups[0].config.selection"));
  options.groups[0].config.kv_format = CacheFormat::kLatent656;
  EXPECT_EQ(create(), Invalid("groups[0].config.kv_format is latent656"));
  EXPECT_EQ(FitPages(1 << 20, options), Invalid("kv_format"));

  const auto earlier = MakeTestBackend(TestDevice::kSimulatedGpu).value();
  EXPECT_EQ(PagedKvCache::Create(*earlier, MaskedOptions()).status(),
            (Fails{absl::StatusCode::kUnimplemented, "key_ranges"}));
}

}  // namespace
}  // namespace quire
