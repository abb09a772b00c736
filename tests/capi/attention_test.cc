#include <cmath>
#include <cstdint>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "quire.h"
#include "tests/capi/fixture.h"

namespace quire::capi_test {
namespace {

// A cache of three pages, whose page 2 holds the values 1, 3 and 8 of the only sequence.
class CAttentionTest : public BackendTest {
 protected:
  static constexpr int kPages = 3;
  static constexpr int kPageSize = 16;

  void SetUp() override {
    BackendTest::SetUp();
    if (backend_ == nullptr) return;
    kv_ = {.struct_size = sizeof(kv_), .keys = Pool(), .values = Pool(), .num_pages = kPages};
    const quire_write_args write = {.struct_size = sizeof(write),
                                    .num_tokens = 4,
                                    .slots = Indices({32, 33, -1, 34}),
                                    .keys = Tokens({0, 0, 0, 0}),
                                    .values = Tokens({1, 3, NAN, 8})};
    ASSERT_TRUE(Succeeds(quire_write_kv, backend_, &config_, &write, &kv_, nullptr));
    batch_ = {.struct_size = sizeof(batch_),
              .num_sequences = 1,
              .num_tokens = 1,
              .kv_lens = Indices({3}),
              .entries = Indices({2}),
              .row_stride = 1,
              .width = 1};
    args_ = {.struct_size = sizeof(args_), .query = Tokens({0}), .output = Tokens({NAN})};
  }

  void TearDown() override {
    BackendTest::TearDown();
    quire_plan_destroy(plan_);
  }

  quire_pages Pool() {
    return {.data = Tokens(std::vector<float>(kPages * kPageSize, NAN)).data,
            .page_stride = kPageSize * kDim,
            .token_stride = kDim,
            .head_stride = kDim};
  }

  void Prepare() {
    const quire_limits limits = {.struct_size = sizeof(limits),
                                 .max_sequences = 1,
                                 .max_tokens = 1,
                                 .max_query_len = 1,
                                 .max_kv_len = kPageSize};
    size_t bytes = 0;
    ASSERT_TRUE(Succeeds(quire_workspace_bytes, backend_, &config_, &limits, &bytes));
    ASSERT_TRUE(Succeeds(quire_plan_create, backend_, &config_, &limits, Allocate(bytes + 1), bytes,
                         nullptr, &plan_));
  }

  static quire_status Step(CAttentionTest& test, void* stream, quire_error* error) {
    const quire_status status = quire_plan_schedule(test.plan_, &test.batch_, stream, error);
    if (status != QUIRE_OK) return status;
    return quire_plan_attend(test.plan_, &test.args_, &test.kv_, stream, error);
  }

  float Attend() {
    if (plan_ == nullptr) Prepare();
    quire_error error;
    EXPECT_EQ(Step(*this, nullptr, &error), QUIRE_OK) << error.message;
    return ValueOf(args_.output, 0);
  }

  quire_config config_ = OneHead();
  quire_kv kv_ = {};
  quire_batch batch_ = {};
  quire_attend_args args_ = {};
  quire_plan* plan_ = nullptr;
  void* stream_ = nullptr;
};

TEST_P(CAttentionTest, AttendsToWhatWasWrittenAndCountsTheCall) {
  args_.lse = {.data = Allocate(sizeof(float)), .token_stride = 1, .head_stride = 1};
  EXPECT_NEAR(Attend(), 4, 0.04);
  float lse = 0;
  Copy(&lse, args_.lse.data, sizeof(lse));
  EXPECT_NEAR(lse, std::log(3), 1e-3);

  quire_backend_info info = {.struct_size = sizeof(info)};
  ASSERT_TRUE(Succeeds(quire_backend_get_info, backend_, &info));
  EXPECT_STREQ(info.name, GetParam());
  EXPECT_EQ(info.attend_calls, 1);
  EXPECT_STRNE(quire_plan_describe(plan_), "");
}

TEST_P(CAttentionTest, AnOutputScaleGivesBytesOfE4M3) {
  args_.output = Tokens({0});
  args_.output_scale = static_cast<const float*>(Upload(std::vector{0.25F}));
  Attend();
  std::vector<uint8_t> bytes(size_t{2} * kDim);
  Copy(bytes.data(), args_.output.data, bytes.size());
  std::vector<uint8_t> expected(kDim, 0x58);  // 4 / 0.25
  expected.resize(bytes.size());
  EXPECT_EQ(bytes, expected);
}

TEST_P(CAttentionTest, OneCallSchedulesAndAttends) {
  Prepare();
  ASSERT_TRUE(Succeeds(quire_plan_attend_once, plan_, &batch_, &args_, &kv_, nullptr));
  EXPECT_NEAR(ValueOf(args_.output, 0), 4, 0.04);
}

TEST_P(CAttentionTest, AWindowOfZeroNeedsOnlyItsFlag) {
  config_.has_window = 1;
  EXPECT_EQ(Attend(), 8);
}

TEST_P(CAttentionTest, AppendsAfterLengthsCountedBeforehand) {
  batch_.kv_len_offset = 1;
  args_.new_keys = Tokens({0});
  args_.new_values = Tokens({12});
  EXPECT_NEAR(Attend(), 6, 0.04);
}

TEST_P(CAttentionTest, ReadsACopiedPageThroughAnInt64Table) {
  const quire_copy_args copy = {.struct_size = sizeof(copy),
                                .count = 1,
                                .sources = Indices({2}),
                                .destinations = Indices({1})};
  ASSERT_TRUE(Succeeds(quire_copy_pages, backend_, &config_, &copy, &kv_, nullptr));
  batch_.entries = {.data = Upload<int64_t>({1}), .is_int64 = 1};
  EXPECT_NEAR(Attend(), 4, 0.04);
}

TEST_P(CAttentionTest, ReadsPagesThroughPointers) {
  const auto page_two = [this](const quire_pages& pool) {
    const void* page = static_cast<const uint16_t*>(pool.data) + 2 * pool.page_stride;
    return static_cast<const void* const*>(Upload<const void*>({page}));
  };
  config_.table_form = QUIRE_POINTERS;
  batch_.entries = {};
  batch_.key_pages = page_two(kv_.keys);
  batch_.value_pages = page_two(kv_.values);
  EXPECT_NEAR(Attend(), 4, 0.04);
}

TEST_P(CAttentionTest, KeyRangesReplaceTheMask) {
  batch_.first_keys = Indices({0});
  batch_.last_keys = Indices({1});
  EXPECT_EQ(Attend(), 2);
}

TEST_P(CAttentionTest, AttendsToCountedPositions) {
  config_.max_entries = 4;
  args_.entries = {.data = Upload<int32_t>({2, -1, 1, 0})};
  args_.counts = {.data = Upload<int32_t>({3})};
  EXPECT_EQ(Attend(), 5.5);
}

TEST_P(CAttentionTest, AttendsToSlotsOfTwoCaches) {
  config_.max_entries = config_.max_extra_entries = config_.selects_slots = 1;
  batch_ = {.struct_size = sizeof(batch_), .num_sequences = 1, .num_tokens = 1};
  args_.entries = {.data = Upload<int32_t>({33})};
  const auto pages_of_two = [](const quire_rows& tokens) {
    return quire_pages{tokens.data, 2 * kDim, kDim, kDim};
  };
  args_.extra_keys = pages_of_two(Tokens({NAN, NAN, NAN, 0}));
  args_.extra_values = pages_of_two(Tokens({NAN, NAN, NAN, 7}));
  args_.extra_num_pages = args_.extra_page_size = 2;
  args_.extra_entries = {.data = Upload<int32_t>({3})};
  EXPECT_EQ(Attend(), 5);
}

TEST_P(CAttentionTest, TopKeysFindsWhatWasWrittenToAnIndexCache) {
  constexpr int kHeads = 32;
  constexpr int kKeyDim = 2 * kDim;
  constexpr int kTokenBytes = 132;
  constexpr uint8_t kOneInE4M3 = 0x38;
  config_.query_heads = kHeads;
  config_.key_dim = kKeyDim;
  config_.latent = 1;
  config_.kv_format = QUIRE_INDEX_132;
  config_.max_entries = 2;
  kv_.keys = {Upload(std::vector<uint8_t>(kPages * kPageSize * kTokenBytes)),
              kPageSize * kTokenBytes, kTokenBytes, kTokenBytes};
  kv_.values = {};
  const quire_write_args write = {.struct_size = sizeof(write),
                                  .num_tokens = 3,
                                  .slots = Indices({32, 33, 34}),
                                  .keys = {Tokens({2, 2, 1, 1, 3, 3}).data, kKeyDim, kKeyDim}};
  ASSERT_TRUE(Succeeds(quire_write_kv, backend_, &config_, &write, &kv_, nullptr));

  Prepare();
  const quire_top_keys_args args = {
      .struct_size = sizeof(args),
      .query = {Upload(std::vector<uint8_t>(kHeads * kKeyDim, kOneInE4M3)), kHeads * kKeyDim,
                kKeyDim},
      .weights = {Upload(std::vector<float>(kHeads, 1)), kHeads, 1},
      .entries = {Upload<int32_t>({9, 9}), 2, 2}};
  ASSERT_TRUE(Succeeds(quire_plan_schedule, plan_, &batch_, nullptr));
  ASSERT_TRUE(Succeeds(quire_plan_top_keys, plan_, &args, &kv_, nullptr));
  std::vector<int32_t> found(2);
  Copy(found.data(), args.entries.data, 2 * sizeof(int32_t));
  EXPECT_EQ(found, std::vector({0, 2}));
}

TEST_P(CAttentionTest, ValidateFindsAPageOutsideThePool) {
  Prepare();
  EXPECT_TRUE(Succeeds(quire_plan_validate, plan_, &batch_, kPages, nullptr));
  EXPECT_TRUE(Fails(QUIRE_INVALID_ARGUMENT, "2", quire_plan_validate, plan_, &batch_, 2, nullptr));
}

TEST_P(CAttentionTest, RefusesANumberWithoutItsFlag) {
  Prepare();
  args_.scale = 0.5F;
  EXPECT_TRUE(
      Fails(QUIRE_INVALID_ARGUMENT, "has_scale", quire_plan_attend, plan_, &args_, &kv_, nullptr));
  args_.has_scale = 1;
  args_.empty_lse = INFINITY;
  EXPECT_TRUE(Fails(QUIRE_INVALID_ARGUMENT, "has_empty_lse", quire_plan_attend, plan_, &args_, &kv_,
                    nullptr));
}

TEST_P(CAttentionTest, AGraphReplaysWithOtherLengths) {
  Prepare();
  ASSERT_TRUE(Succeeds(quire_synchronize, backend_, nullptr));
  quire_stream* stream = nullptr;
  ASSERT_TRUE(Succeeds(quire_stream_create, backend_, &stream));
  stream_ = quire_stream_handle(stream);
  using Self = decltype(this);
  const quire_work work = [](void* context, quire_error* error) {
    auto* test = static_cast<Self>(context);
    return Step(*test, test->stream_, error);
  };
  quire_graph* graph = nullptr;
  ASSERT_TRUE(Succeeds(quire_graph_capture, backend_, work, this, stream_, &graph));
  for (const auto& [length, mean] : {std::pair{2, 2.0F}, std::pair{1, 1.0F}}) {
    Copy(const_cast<void*>(batch_.kv_lens.data), &length, sizeof(length));
    EXPECT_TRUE(Succeeds(quire_graph_launch, graph, stream_));
    EXPECT_TRUE(Succeeds(quire_synchronize, backend_, stream_));
    EXPECT_EQ(ValueOf(args_.output, 0), mean);
  }
  quire_graph_destroy(graph);
  quire_stream_destroy(stream);
}

INSTANTIATE_TEST_SUITE_P(Backends, CAttentionTest, Backends(), BackendName);

}  // namespace
}  // namespace quire::capi_test
