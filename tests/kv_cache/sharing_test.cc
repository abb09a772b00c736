// Who may share a prefix: equal token ids are not enough.

#include <gtest/gtest.h>

#include <cstdint>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "quire/paged_kv_cache.h"
#include "tests/kv_cache/cache_test.h"

namespace quire {
namespace {

constexpr TokenId kImage = 900;

class ContentTest : public testing::Test {
 protected:
  static CacheOptions Options() {
    CacheOptions options = TestOptions({TestGroup({0}, 32)});
    options.placeholder_ids = {800, kImage};
    return options;
  }

  // An image at positions 5 to 10, across the second and third pages.
  const Tokens prompt_ = {1,      2,      3, 4, 5, kImage, kImage, kImage, kImage,
                          kImage, kImage, 6, 7, 8, 9,      10,     11};
  const std::vector<Content> cat_ = {{5, 6, "cat"}};
  const std::unique_ptr<AttentionBackend> backend_ = CreateBackend("reference").value();
  CheckedCache cache_{*backend_, Options()};
};

TEST_F(ContentTest, ACacheSharesNothingUnlessAsked) {
  CheckedCache cache(*backend_, {.groups = {TestGroup({0}, 8)}});
  cache.Prefill(prompt_);
  EXPECT_EQ(cache->Lookup(prompt_), 0);
}

TEST_F(ContentTest, NoPageIsSharedFromABarePlaceholderOn) {
  const SequenceId sequence = cache_.Prefill(prompt_);
  EXPECT_EQ(cache_->Lookup(prompt_), 4);
  EXPECT_EQ(cache_->Lookup(prompt_, {}, cat_), 4);
  ASSERT_EQ(cache_.Truncate(sequence, 5), kOk);
  ASSERT_EQ(cache_.Step({{sequence, Count(6, 4)}}), kOk);
  EXPECT_EQ(cache_->Lookup(Count(1, 9)), 8) << "the image is gone";
}

TEST_F(ContentTest, PagesAreNamedByTheirContent) {
  cache_.Prefill(prompt_, {.content = cat_});
  EXPECT_EQ(cache_->Lookup(prompt_, {}, cat_), 16);
  EXPECT_EQ(cache_->Lookup(prompt_), 4);
  EXPECT_EQ(cache_->Lookup(prompt_, {}, {{5, 6, "dog"}}), 4);
  EXPECT_EQ(cache_->Lookup(prompt_, {}, {{5, 3, "cat"}, {8, 3, "cat"}}), 4);
}

TEST_F(ContentTest, ContentMustCoverEveryPlaceholder) {
  const std::vector<Content> most = {{5, 5, "cat"}};
  cache_.Prefill(prompt_, {.content = most});
  EXPECT_EQ(cache_->Lookup(prompt_, {}, most), 8);
}

TEST_F(ContentTest, WhatFollowsACutOrAForkIsNotTheAdmittedContent) {
  const Tokens rest(prompt_.begin() + 4, prompt_.end());
  const SequenceId cut = cache_.Admit(prompt_, {.content = cat_}).value().sequence;
  ASSERT_EQ(cache_.Step({{cut, Count(1, 4)}}), kOk);
  ASSERT_EQ(cache_.Step({{cache_.Fork(cut).value(), rest}}), kOk);
  ASSERT_EQ(cache_.Step({{cut, {5, kImage}}}), kOk);
  ASSERT_EQ(cache_.Truncate(cut, 4), kOk);
  ASSERT_EQ(cache_.Step({{cut, rest}}), kOk);
  EXPECT_EQ(cache_->Lookup(prompt_, {}, cat_), 4);
}

TEST_F(ContentTest, AnExportCarriesItsContent) {
  CheckedCache other(*backend_, Options());
  ASSERT_TRUE(other.Import(cache_.Export(cache_.Prefill(prompt_, {.content = cat_})).value()).ok());
  EXPECT_EQ(other->Lookup(prompt_, {}, cat_), 16);
  EXPECT_EQ(other->Lookup(prompt_), 4);
}

TEST_F(ContentTest, BadContentNamesItsField) {
  const auto admit = [&](const std::vector<Content>& content) {
    return cache_.Admit(prompt_, {.content = content}).status();
  };
  EXPECT_EQ(admit({{-1, 2, "a"}}), Invalid("content[0].position is -1"));
  EXPECT_EQ(admit({{0, 2, "a"}, {1, 2, "b"}}), Invalid("content[1].position is 1"));
  EXPECT_EQ(admit({{0, 0, "a"}}), Invalid("content[0].length is 0"));
  EXPECT_EQ(admit({{INT32_MAX, INT32_MAX, "a"}}), Invalid("max_sequence_length"));
  EXPECT_EQ(admit({{0, 1, ""}}), Invalid("content[0].digest has 0 bytes"));
}

TEST_P(CacheTest, DroppedPrefixesAreNeverFoundAgain) {
  CheckedCache cache = Make({TestGroup({0}, 4)}, /*host_pages=*/16);
  ASSERT_EQ(cache->Free(cache.Prefill(Count(1, 8))), kOk);
  ASSERT_EQ(cache->Synchronize(), kOk);
  const SequenceId alive = cache.Prefill(Count(20, 4));
  cache->DropPrefixes();
  ASSERT_EQ(cache.Step({{alive, Count(24, 4)}}), kOk);
  ASSERT_EQ(cache->Free(alive), kOk);
  ASSERT_EQ(cache->Synchronize(), kOk);
  EXPECT_EQ(cache->Lookup(Count(1, 9)) + cache->Lookup(Count(20, 9)), 0);
  EXPECT_EQ(cache->Stats().pages.free, 4);
  EXPECT_EQ(cache->Stats().host_pages.free, 16);
  cache.Prefill(Count(1, 8));
  EXPECT_EQ(cache->Lookup(Count(1, 9)), 8);
}

TEST_P(CacheTest, ATenantDropsOnlyItsOwnPrefixes) {
  CheckedCache cache = Make({TestGroup({0}, 8)});
  for (const char* tenant : {"a", "b"}) cache.Prefill(Count(1, 4), {.scope = {tenant}});
  cache->DropPrefixes("a");
  EXPECT_EQ(cache->Lookup(Count(1, 5), {"a"}), 0);
  EXPECT_EQ(cache->Lookup(Count(1, 5), {"b"}), 4);
}

// Steps over an FP8 cache, in which only the settings matter.
class SettingsTest : public CacheTest {
 protected:
  using Change = std::function<void(AttendArgs&)>;
  static constexpr size_t kTensorBytes = 9 * 64 * 2;

  void SetUp() override {
    CacheTest::SetUp();
    if (backend_ == nullptr) return;
    Device& device = backend_->device();
    memory_ = device.Allocate(2 * kTensorBytes + numbers_.size() * sizeof(float)).value();
    ASSERT_EQ(device.Fill(memory_.get(), 0, kTensorBytes, {}), kOk);
    ASSERT_EQ(device.Copy(Number(0), numbers_.data(), numbers_.size() * sizeof(float), {}), kOk);
    cache_ = MakeCache();
  }

  std::unique_ptr<PagedKvCache> MakeCache() {
    LayerGroup group = TestGroup({0}, 64);
    group.config.kv_type = DType::kFloat8E4M3;
    return PagedKvCache::Create(*backend_, TestOptions({group})).value();
  }

  float* Number(int index) {
    return reinterpret_cast<float*>(memory_.get() + 2 * kTensorBytes) + index;
  }

  absl::Status Step(SequenceId sequence, const Tokens& tokens, const Change& change) {
    const InputRows zeros = DenseRows<const void>(memory_.get(), 1, 64);
    AttendArgs args = {.query = zeros,
                       .output = DenseRows<void>(memory_.get() + kTensorBytes, 1, 64),
                       .append = {.keys = zeros, .values = zeros}};
    if (change) change(args);
    const StepId step = cache_->BeginStep({{sequence, tokens}}).value();
    EXPECT_EQ(cache_->Attend(step, 0, args), kOk);
    absl::Status status = cache_->Commit(step);
    if (!status.ok()) status.Update(cache_->Abort(step));
    return status;
  }

  // Returns the tokens that were found.
  absl::StatusOr<int32_t> Serve(const Change& change, const PrefixScope& scope = {}) {
    const auto [sequence, cached] = cache_->Admit(Count(0, 9), {.scope = scope}).value();
    absl::Status status = Step(sequence, Count(cached, 9 - cached), change);
    EXPECT_EQ(cache_->Free(sequence), kOk);
    if (!status.ok()) return status;
    return cached;
  }

  const std::vector<float> numbers_ = {1, 2, 2};
  Buffer memory_;
  std::unique_ptr<PagedKvCache> cache_;
};

INSTANTIATE_TEST_SUITE_P(Backends, SettingsTest, testing::Values("simulated", "cpu", "cuda"),
                         [](const auto& info) { return info.param; });

const Fails kOtherSettings = {absl::StatusCode::kFailedPrecondition, "computed with another"};

TEST_P(SettingsTest, APrefixServesOnlyTheSettingsThatComputedIt) {
  const std::vector<Change> changes = {
      [](AttendArgs& args) { args.scale = 3; },
      [](AttendArgs& args) { args.soft_cap = 30; },
      [&](AttendArgs& args) { args.sinks = Number(0); },
      [&](AttendArgs& args) { args.sinks = Number(1); },
      [&](AttendArgs& args) { args.alibi_slopes = Number(1); },
      [&](AttendArgs& args) { args.cache.key_scales.data = Number(1); },
      [&](AttendArgs& args) { args.cache.value_scales.data = Number(1); }};
  ASSERT_EQ(Serve({}).value(), 0);
  for (const Change& change : changes) {
    EXPECT_EQ(Serve(change).status(), kOtherSettings);
    EXPECT_EQ(Serve(change).value(), 0);
    EXPECT_EQ(Serve(change).value(), 8);
  }
}

TEST_P(SettingsTest, EqualValuesAreOneSettingHoweverTheyAreGiven) {
  ASSERT_EQ(Serve([&](AttendArgs& args) { args.sinks = Number(1); }).value(), 0);
  const auto spelled_out = [&](AttendArgs& args) {
    args.sinks = Number(2);
    args.scale = 0.125;
    args.cache.key_scales = {Number(0), 1};
  };
  EXPECT_EQ(Serve(spelled_out).value(), 8);
}

TEST_P(SettingsTest, EachScopeKeepsItsOwnSettings) {
  const Change scaled = [&](AttendArgs& args) { args.cache.key_scales.data = Number(1); };
  for (const int32_t expected : {0, 8}) {
    EXPECT_EQ(Serve({}, {.salt = "plain"}).value(), expected);
    EXPECT_EQ(Serve(scaled, {.salt = "scaled"}).value(), expected);
  }
}

TEST_P(SettingsTest, ASequenceWhoseSettingsChangeStopsSharing) {
  const SequenceId sequence = cache_->Admit({}).value().sequence;
  ASSERT_EQ(Step(sequence, Count(0, 4), {}), kOk);
  ASSERT_EQ(Step(sequence, Count(4, 4), [](AttendArgs& args) { args.scale = 3; }), kOk);
  EXPECT_EQ(cache_->Lookup(Count(0, 9)), 4);
}

TEST_P(SettingsTest, AnImportContinuesOnlyUnderItsOwnFp8Scales) {
  const Change scaled = [&](AttendArgs& args) { args.cache.value_scales.data = Number(1); };
  const SequenceId sequence = cache_->Admit({}).value().sequence;
  ASSERT_EQ(Step(sequence, Count(0, 5), scaled), kOk);
  const std::string bytes = ReadAll(*cache_->Export(sequence).value());
  cache_ = MakeCache();
  const SequenceId imported = WriteAll(*cache_->Import(), bytes).value().sequence;
  EXPECT_EQ(Step(imported, {5}, {}), kOtherSettings);
  EXPECT_EQ(Step(imported, {5}, scaled), kOk);
}

}  // namespace
}  // namespace quire
