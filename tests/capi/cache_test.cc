#include <cmath>
#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

#include "gtest/gtest.h"
#include "quire.h"
#include "tests/capi/fixture.h"

namespace quire::capi_test {
namespace {

constexpr int32_t kPlaceholder = 99;

// A full layer and a layer with a window of two keys, each with two pages. A token's value is its
// id.
class CCacheTest : public BackendTest {
 protected:
  void SetUp() override {
    BackendTest::SetUp();
    if (backend_ == nullptr) return;
    const quire_cache_options options = {.struct_size = sizeof(options),
                                         .num_layers = 2,
                                         .num_groups = 2,
                                         .max_sequences = 4,
                                         .max_sequence_length = 64,
                                         .max_step_tokens = 64,
                                         .placeholder_ids = &kPlaceholder,
                                         .num_placeholder_ids = 1,
                                         .share_prefixes = 1};
    std::vector configs = {OneHead(), OneHead()};
    configs[1].has_window = 1;
    configs[1].window_left = 1;
    const std::vector pages = {2, 2};
    const std::vector groups = {0, 1};
    ASSERT_TRUE(Succeeds(quire_cache_create, backend_, &options, configs.data(), pages.data(),
                         groups.data(), &cache_));
  }

  void TearDown() override {
    quire_cache_destroy(cache_);
    BackendTest::TearDown();
  }

  quire_sequence Admit(const std::vector<int32_t>& prompt = {}, const char* salt = nullptr) {
    quire_sequence sequence = 0;
    EXPECT_TRUE(Succeeds(quire_cache_admit, cache_, prompt.data(), prompt.size(), salt, &sequence,
                         &cached_tokens_));
    return sequence;
  }

  // Returns the last token's output in each layer.
  std::vector<float> Append(quire_sequence sequence, const std::vector<int32_t>& tokens,
                            const std::vector<uint64_t>& tree_mask = {},
                            const std::vector<int32_t>& path = {}) {
    const auto count = static_cast<int32_t>(tokens.size());
    quire_step step = 0;
    EXPECT_TRUE(Succeeds(quire_cache_begin_tree_step, cache_, &sequence, &count, 1, tokens.data(),
                         tree_mask.empty() ? nullptr : tree_mask.data(), nullptr, &step));
    const quire_rows zeros = Tokens(std::vector<float>(count));
    const quire_attend_args args = {.struct_size = sizeof(args),
                                    .query = zeros,
                                    .output = Tokens(std::vector<float>(count, NAN)),
                                    .new_keys = zeros,
                                    .new_values = Tokens({tokens.begin(), tokens.end()})};
    std::vector<float> outputs;
    for (const int32_t layer : {0, 1}) {
      EXPECT_TRUE(Succeeds(quire_cache_attend, cache_, step, layer, &args, nullptr, nullptr));
      outputs.push_back(ValueOf(args.output, count - 1));
    }
    const auto kept = static_cast<int32_t>(path.size());
    EXPECT_TRUE(tree_mask.empty()
                    ? Succeeds(quire_cache_commit, cache_, step, nullptr, 0)
                    : Succeeds(quire_cache_commit_paths, cache_, step, &kept, 1, path.data()));
    return outputs;
  }

  quire_cache* cache_ = nullptr;
  int32_t cached_tokens_ = -1;
};

TEST_P(CCacheTest, ForksDivergeAndTruncateGoesBack) {
  const quire_sequence parent = Admit();
  Append(parent, {1, 2, 3});
  quire_sequence fork = 0;
  ASSERT_TRUE(Succeeds(quire_cache_fork, cache_, parent, &fork));
  EXPECT_EQ(Append(parent, {10}), (std::vector{4.0F, 6.5F}));
  EXPECT_EQ(Append(fork, {2}), (std::vector{2.0F, 2.5F}));

  ASSERT_TRUE(Succeeds(quire_cache_truncate, cache_, fork, 1));
  EXPECT_EQ(Append(fork, {5}), (std::vector{3.0F, 3.0F}));
  int32_t length = 0;
  ASSERT_TRUE(Succeeds(quire_cache_length, cache_, fork, &length));
  EXPECT_EQ(length, 2);
}

TEST_P(CCacheTest, SharesAPrefixUnderTheSameSalt) {
  std::vector<int32_t> prompt(17);
  std::iota(prompt.begin(), prompt.end(), 0);
  Append(Admit(prompt, "x"), prompt);
  Admit(prompt, "y");
  EXPECT_EQ(cached_tokens_, 0);
  Admit(prompt, "x");
  EXPECT_EQ(cached_tokens_, 16);

  quire_cache_stats stats = {.struct_size = sizeof(stats)};
  ASSERT_TRUE(Succeeds(quire_cache_get_stats, cache_, &stats));
  EXPECT_EQ(stats.total_pages, 4);
  EXPECT_EQ(stats.sequences, 3);
  EXPECT_EQ(stats.cached_tokens, 16);
}

TEST_P(CCacheTest, PlaceholdersAreSharedByTheirContentUntilPrefixesAreDropped) {
  const std::vector<int32_t> tokens(17, kPlaceholder);
  quire_content image = {.position = 0, .length = 17, .digest = "a", .digest_bytes = 1};
  const quire_prompt prompt = {sizeof(prompt), tokens.data(), tokens.size(), nullptr, &image, 1};
  const auto lookup = [&] {
    EXPECT_TRUE(Succeeds(quire_cache_lookup, cache_, &prompt, &cached_tokens_));
    return cached_tokens_;
  };
  quire_sequence sequence = 0;
  ASSERT_TRUE(Succeeds(quire_cache_admit_prompt, cache_, &prompt, &sequence, &cached_tokens_));
  Append(sequence, tokens);
  image.digest = "b";
  EXPECT_EQ(lookup(), 0);
  image.digest = "a";
  EXPECT_EQ(lookup(), 16);
  ASSERT_TRUE(Succeeds(quire_cache_drop_prefixes, cache_));
  EXPECT_EQ(lookup(), 0);
  image.length = 0;
  EXPECT_TRUE(Fails(QUIRE_INVALID_ARGUMENT, "content[0].length", quire_cache_lookup, cache_,
                    &prompt, &cached_tokens_));
}

TEST_P(CCacheTest, KeepsThePathOfATree) {
  const quire_sequence sequence = Admit();
  EXPECT_EQ(Append(sequence, {2, 50, 4}, {0b1, 0b11, 0b101}, {0, 2}), (std::vector{3.0F, 3.0F}));
  EXPECT_EQ(Append(sequence, {6}), (std::vector{4.0F, 5.0F}));
}

TEST_P(CCacheTest, ImportsWhatItExported) {
  const quire_sequence sequence = Admit();
  Append(sequence, {1, 2, 3});
  quire_export* out = nullptr;
  uint64_t total_bytes = 0;
  ASSERT_TRUE(Succeeds(quire_cache_export, cache_, sequence, &out, &total_bytes));
  quire_import* in = nullptr;
  ASSERT_TRUE(Succeeds(quire_cache_import, cache_, total_bytes, &in));
  std::vector<char> piece(100);
  for (size_t count = piece.size(); count == piece.size();) {
    ASSERT_TRUE(Succeeds(quire_export_read, out, piece.data(), piece.size(), &count));
    ASSERT_TRUE(Succeeds(quire_import_write, in, piece.data(), count));
  }
  quire_sequence copy = 0;
  int32_t length = 0;
  ASSERT_TRUE(Succeeds(quire_import_finish, in, &copy, &length));
  EXPECT_EQ(length, 3);
  EXPECT_EQ(Append(copy, {10}), (std::vector{4.0F, 6.5F}));

  quire_cache_destroy(std::exchange(cache_, nullptr));  // Handles go in any order.
  quire_export_destroy(out);
  quire_import_destroy(in);
}

TEST_P(CCacheTest, RunningOutOfPagesIsRecoverable) {
  const quire_sequence sequence = Admit();
  const std::vector<int32_t> tokens(33, 1);
  int32_t count = 33;
  quire_step step = 0;
  EXPECT_TRUE(Fails(QUIRE_RESOURCE_EXHAUSTED, "pages", quire_cache_begin_step, cache_, &sequence,
                    &count, 1, tokens.data(), nullptr, &step));
  count = 32;
  ASSERT_TRUE(Succeeds(quire_cache_begin_step, cache_, &sequence, &count, 1, tokens.data(), nullptr,
                       &step));
  EXPECT_TRUE(
      Fails(QUIRE_FAILED_PRECONDITION, "layer", quire_cache_commit, cache_, step, nullptr, 0));
  EXPECT_TRUE(Succeeds(quire_cache_abort, cache_, step));
  EXPECT_TRUE(Succeeds(quire_cache_free, cache_, sequence));
  EXPECT_TRUE(Fails(QUIRE_NOT_FOUND, "sequence", quire_cache_free, cache_, sequence));
}

TEST_P(CCacheTest, IsSizedInBytesOrPagesButNotBoth) {
  const quire_config config = OneHead();
  constexpr int kPageBytes = 2 * 16 * kDim * 2;
  const quire_cache_options options = {
      .struct_size = sizeof(options), .num_layers = 1, .max_bytes = 5 * kPageBytes};
  const int32_t pages = 5;
  quire_cache* cache = nullptr;
  EXPECT_TRUE(Fails(QUIRE_INVALID_ARGUMENT, "not both", quire_cache_create, backend_, &options,
                    &config, &pages, nullptr, &cache));
  ASSERT_TRUE(Succeeds(quire_cache_create, backend_, &options, &config, nullptr, nullptr, &cache));
  quire_cache_stats stats = {.struct_size = sizeof(stats)};
  EXPECT_TRUE(Succeeds(quire_cache_get_stats, cache, &stats));
  EXPECT_EQ(stats.total_pages, 5);
  quire_cache_destroy(cache);
}

INSTANTIATE_TEST_SUITE_P(Backends, CCacheTest, Backends(), BackendName);

}  // namespace
}  // namespace quire::capi_test
