#include <google/protobuf/text_format.h>

#include <cmath>

#include "tests/server/fixture.h"

namespace quire {
namespace {

using testing::Each;
using testing::ElementsAre;
using testing::FloatNear;

class StatelessTest : public ServiceFixture, public testing::WithParamInterface<TestDevice> {
 protected:
  void SetUp() override {
    if (!Start(GetParam())) GTEST_SKIP() << "needs a CUDA device";
  }

  // With q = 0, all the keys that a query sees weigh the same. Each key has one of `values`.
  static v1::AttendRequest Flat(const std::string& text, int32_t queries,
                                const std::vector<float>& values) {
    v1::AttendRequest request;
    EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &request));
    request.mutable_shape()->set_query_heads(1);
    request.mutable_shape()->set_kv_heads(1);
    request.mutable_shape()->set_key_dim(kDim);
    request.set_return_lse(true);
    request.mutable_query()->mutable_values()->Resize(queries * kDim, 0);
    for (const float value : values) {
      for (int i = 0; i < kDim; ++i) {
        request.mutable_key()->add_values(0);
        request.mutable_value()->add_values(value);
      }
    }
    return request;
  }

  std::vector<float> FirstOfEachRow() const {
    std::vector<float> firsts;
    for (int i = 0; i < response.output().values_size(); i += kDim) {
      firsts.push_back(response.output().values(i));
    }
    return firsts;
  }

  static constexpr int kDim = 64;
  v1::AttendResponse response;
};

TEST_P(StatelessTest, SequencesKeepToTheirOwnKeys) {
  const auto request =
      Flat("shape {causal: true} query_lengths: [3, 0, 1, 1] kv_lengths: [2, 1, 0, 2]", 5,
           {1, 3, 100, 4, 8});
  ASSERT_OK(AttendOnce(*service, {}, request, response));
  EXPECT_THAT(FirstOfEachRow(), ElementsAre(0, 1, 2, 0, 6));
  const auto two = FloatNear(std::log(2.0F), 1e-4);
  EXPECT_THAT(response.lse().values(),
              ElementsAre(-INFINITY, FloatNear(0, 1e-4), two, -INFINITY, two));
}

TEST_P(StatelessTest, AppliesAWindowAndASink) {
  const auto request =
      Flat("shape {causal: true window_left: 0} scores {sinks: 0} query_lengths: 1 kv_lengths: 2",
           1, {100, 4});
  ASSERT_OK(AttendOnce(*service, {}, request, response));
  EXPECT_THAT(response.output().values(), Each(FloatNear(2, 1e-2)));
}

TEST_P(StatelessTest, TakesNoQueriesAndNoKeys) {
  ASSERT_OK(AttendOnce(*service, {}, Flat("query_lengths: 0 kv_lengths: 1", 0, {1}), response));
  EXPECT_EQ(response.output().ByteSizeLong(), 0);
  ASSERT_OK(AttendOnce(*service, {}, Flat("query_lengths: 1 kv_lengths: 0", 1, {}), response));
  EXPECT_THAT(FirstOfEachRow(), ElementsAre(0));
}

INSTANTIATE_TEST_SUITE_P(Host, StatelessTest, testing::Values(TestDevice::kHost));
INSTANTIATE_TEST_SUITE_P(SimulatedGpu, StatelessTest, testing::Values(TestDevice::kSimulatedGpu));
INSTANTIATE_TEST_SUITE_P(Cuda, StatelessTest, testing::Values(TestDevice::kCuda));

using StatelessErrorTest = ServiceFixture;

TEST_F(StatelessErrorTest, ABadRequestNamesItsField) {
  Start();
  const std::pair<const char*, const char*> changes[] = {
      {"shape {kv_heads: 3}", "shape.query_heads is 1"},
      {"shape {query_heads: 2000000000}", "shape.query_heads is 2000000000"},
      {"shape {key_dim: 7}", "shape.key_dim is 7"},
      {"shape {value_dim: 2000000000}", "value_dim 2000000000"},
      {"shape {data_type: DATA_TYPE_FLOAT8_E4M3}", "shape.data_type"},
      {"shape {data_type: 77}", "shape.data_type is 77"},
      {"shape {window_left: -2}", "left is -2"},
      {"shape {latent: true}", "scores.scale"},
      {"shape {latent: true} scores {scale: 1}", "value is set"},
      {"query_lengths: 1", "kv_lengths has 1 entries"},
      {"query_lengths: -1 kv_lengths: 0", "query_lengths[1] is -1"},
      {"query_lengths: 0 kv_lengths: 513", "kv_lengths[1] is 513"},
      {"query_lengths: 256 kv_lengths: 0", "max_step_tokens"},
      {"key {values: 1}", "key.values has 17"},
      {"value {slice {}}", "value sets more than one"},
      {"scores {sinks: [1, 2]}", "scores.sinks"},
  };
  v1::AttendResponse response;
  for (const auto& [change, names] : changes) {
    v1::AttendRequest request = SmallAttendRequest();
    ASSERT_TRUE(google::protobuf::TextFormat::MergeFromString(change, &request)) << change;
    EXPECT_TRUE(Fails(AttendOnce(*service, {}, request, response), Code::kInvalidArgument, names));
  }
  EXPECT_TRUE(Fails(AttendOnce(*service, {}, {}, response), Code::kInvalidArgument, "shape"));
  EXPECT_OK(Attend());
}

}  // namespace
}  // namespace quire
