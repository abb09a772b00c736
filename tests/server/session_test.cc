// What a session computes, and what it refuses.

#include <google/protobuf/text_format.h>

#include <tuple>

#include "tests/server/fixture.h"

namespace quire {
namespace {

struct ModelCase {
  const char* name;
  const char* model;
  DType kv_type;
};

class SessionModelTest : public ServiceFixture,
                         public testing::WithParamInterface<std::tuple<ModelCase, TestDevice>> {};

TEST_P(SessionModelTest, PrefillDecodeForkAndSpeculationMatchTheReference) {
  const auto& [model, device] = GetParam();
  options = SmallOptions(model.model, {.kv_type = model.kv_type});
  if (!Start(device)) GTEST_SKIP() << "needs a CUDA device";
  const auto session = Open();
  CheckedClient client(*session, options.model);
  ASSERT_OK(client.Configure());

  // Long enough to be copied on a stream of its own, and to leave a window behind.
  ASSERT_OK(client.Prefill(1, Count(options.model.groups[0].config.latent ? 40 : 200)));
  ASSERT_OK(client.Prefill(2, Count(21, 1000)));
  EXPECT_EQ(client.Prefill(3, Count(22, 1000)), absl::StatusOr<int32_t>(16));
  ASSERT_OK(client.Fork(2, 4));
  EXPECT_OK(client.Step({{1, {5}}, {2, {6}}, {3, {7, 8, 9}}, {4, {10}}}));
  EXPECT_OK(client.Step({{2, {11, 12, 13, 14}}, {4, {15, 16, 17, 18}}}, /*keep=*/1));
  EXPECT_OK(client.Speculate(4, {30, 31, 32}));
  ASSERT_OK(client.Truncate(3, 10));
  EXPECT_OK(client.Step({{2, {19}}, {3, {20}}, {4, {21}}}));

  EXPECT_OK(session->Close());
  EXPECT_EQ(stats().pages_in_use(), 0);
  EXPECT_GT(stats().cached_pages(), 0);
}

std::string NameOf(const testing::TestParamInfo<SessionModelTest::ParamType>& info) {
  constexpr const char* kDevices[] = {"OnHost", "OnSimulatedGpu", "OnCuda"};
  const auto& [model, device] = info.param;
  return std::string(model.name) + kDevices[static_cast<int>(device)];
}

INSTANTIATE_TEST_SUITE_P(
    Models, SessionModelTest,
    testing::Combine(testing::Values(ModelCase{"Gqa", "tiny", DType::kBFloat16},
                                     ModelCase{"GqaFp8", "tiny", DType::kFloat8E4M3},
                                     ModelCase{"Hybrid", "tiny-hybrid", DType::kBFloat16},
                                     ModelCase{"Linear", "tiny-linear", DType::kBFloat16},
                                     ModelCase{"BorrowedFp8", "tiny-shared", DType::kFloat8E4M3},
                                     ModelCase{"Mla", "tiny-mla", DType::kBFloat16},
                                     ModelCase{"MlaFp8", "tiny-mla", DType::kFloat8E4M3}),
                     testing::Values(TestDevice::kHost, TestDevice::kSimulatedGpu,
                                     TestDevice::kCuda)),
    NameOf);

using SessionTest = ServiceFixture;

TEST_F(SessionTest, TheCheckCanFail) {
  Start();
  const auto session = Open();
  ModelShape other = options.model;
  other.groups[0].scale *= 1.2F;
  EXPECT_TRUE(Fails(CheckedClient(*session, other).Prefill(1, Count(9)), Code::kDataLoss));
}

TEST_F(SessionTest, RunningOutOfPagesFailsOneRequest) {
  options = SmallOptions("tiny", {.page_size = 4}, /*pages=*/4);
  Start();
  const auto session = Open();
  CheckedClient client(*session, options.model);
  ASSERT_OK(client.Prefill(1, Count(8)));
  ASSERT_OK(client.Prefill(2, Count(8, 100)));
  EXPECT_TRUE(Fails(client.Step({{1, {1}}, {2, {2}}}), Code::kResourceExhausted, "more pages"));
  ASSERT_OK(client.Free(2));
  EXPECT_OK(client.Step({{1, {1}}}));
}

TEST_F(SessionTest, PrefixesAreSharedOnlyWithinATenantSaltAndScales) {
  options = SmallOptions("tiny", {.kv_type = DType::kFloat8E4M3, .page_size = 4});
  Start();
  const auto cached = [&](const std::string& tenant, const std::string& salt, float scale) {
    const auto session = Open(tenant);
    CheckedClient client(*session, options.model, scale);
    EXPECT_OK(client.Configure());
    const int32_t found = client.Admit(1, Count(9), salt).value();
    EXPECT_OK(client.Step({{1, Count(9 - found, found)}}));
    return found;
  };
  EXPECT_EQ(cached("a", "x", 0.5), 0);
  EXPECT_EQ(cached("b", "x", 0.5), 0);
  EXPECT_EQ(cached("a", "y", 0.5), 0);
  EXPECT_EQ(cached("a", "x", 0.25), 0);
  EXPECT_EQ(cached("a", "x", 0.5), 8);
}

v1::SessionRequest Parsed(const std::string& text) {
  v1::SessionRequest request;
  EXPECT_TRUE(google::protobuf::TextFormat::ParseFromString(text, &request)) << text;
  return request;
}

int32_t Found(ClientSession& session, const Tokens& prompt,
              absl::Span<const v1::Content> content = {}) {
  return session.Wait(session.Lookup(prompt, "", content)).value().length();
}

TEST_F(SessionTest, EveryLayerSettingKeepsPrefixesApart) {
  Start();
  ASSERT_OK(CheckedClient(*Open(), options.model).Prefill(1, Count(9)));
  const auto found = [&](const std::string& settings) {
    const auto session = Open();
    EXPECT_EQ(Found(*session, Count(9)), 8);
    EXPECT_OK(session->Wait(session->Send(Parsed("configure_layer {" + settings + "}"))));
    return session->Wait(session->Admit(1, Count(9))).value().admitted().cached_tokens();
  };
  EXPECT_EQ(found("scores {scale: 3}"), 0);
  EXPECT_EQ(found("layer: 1 scores {soft_cap: 30}"), 0);
  EXPECT_EQ(found("scores {sinks: [1, 2, 3, 4]}"), 0);
  EXPECT_EQ(found("scores {alibi_slopes: [1, 2, 3, 4]}"), 0);
  EXPECT_EQ(found("layer: 1 scores {scale: 0.125 soft_cap: 0}"), 8) << "these are the model's";
}

TEST_F(SessionTest, AnImagesPagesAreSharedOnlyUnderItsDigest) {
  options = SmallOptions("tiny-vision");
  Start();
  const auto session = Open();
  const Tokens prompt = {1, 2, 3, 4, 9, 9, 9, 9, 5, 6, 7, 8, 1};
  const auto image = [](const char* digest) {
    return Parsed(std::string("admit {content {position: 4 length: 4 digest: '") + digest + "'}}")
        .admit()
        .content(0);
  };
  CheckedClient client(*session, options.model);
  ASSERT_OK(client.Prefill(1, prompt));
  EXPECT_EQ(Found(*session, prompt), 4);
  EXPECT_EQ(Found(*session, prompt, {image("cat")}), 4);

  ASSERT_OK(client.Admit(2, prompt, "", {image("cat")}));
  ASSERT_OK(client.Step({{2, Tokens(prompt.begin() + 4, prompt.end())}}));
  EXPECT_EQ(Found(*session, prompt, {image("cat")}), 12);
  EXPECT_EQ(Found(*session, prompt, {image("dog")}), 4);
  EXPECT_EQ(Found(*session, prompt), 4);
}

TEST_F(SessionTest, ATenantDropsItsOwnPrefixesAndTheOperatorEveryones) {
  Start();
  const auto first = Open("a");
  const auto second = Open("b");
  for (ClientSession* session : {first.get(), second.get()}) {
    ASSERT_OK(CheckedClient(*session, options.model).Prefill(1, Count(9)));
  }
  ASSERT_OK(first->Wait(first->DropPrefixes()));
  EXPECT_EQ(Found(*first, Count(9)), 0);
  EXPECT_EQ(Found(*second, Count(9)), 8);
  service->cache().DropPrefixes();
  EXPECT_EQ(Found(*second, Count(9)), 0);
  EXPECT_EQ(second->Wait(second->GetLength(1)).value().length(), 9);
}

TEST_F(SessionTest, LayersWithoutKeysOfTheirOwnRefuseThem) {
  const auto attend = [&](const char* model, int32_t layer) {
    options = SmallOptions(model);
    Start();
    const auto session = Open();
    CheckedClient client(*session, options.model);
    EXPECT_OK(client.Admit(1, {}));
    client.Begin(1, {{1, {7}}});
    return session->Wait(session->Attend(1, layer, client.Inputs({{1, {7}}}, 1).Inline()));
  };
  EXPECT_TRUE(Fails(attend("tiny-linear", 2), Code::kInvalidArgument, "no attention"));
  EXPECT_TRUE(Fails(attend("tiny-shared", 3), Code::kInvalidArgument, "borrows"));
}

TEST_F(SessionTest, NamesBelongToTheirSession) {
  Start();
  const auto first = Open();
  const auto second = Open();
  CheckedClient client(*first, options.model);
  ASSERT_OK(client.Prefill(1, Count(5)));
  EXPECT_TRUE(Fails(second->Wait(second->Free(1)), Code::kNotFound, "sequence is 1"));
  EXPECT_OK(CheckedClient(*second, options.model).Prefill(1, Count(5, 50)));
  EXPECT_OK(client.Step({{1, {7}}}));
}

TEST_F(SessionTest, ANumberFreedDuringAStepNamesANewSequence) {
  Start();
  const auto session = Open();
  CheckedClient client(*session, options.model);
  ASSERT_OK(client.Prefill(1, Count(5)));
  client.Begin(1, {{1, {7}}});
  ASSERT_OK(client.Free(1));
  ASSERT_OK(client.Admit(1, {}));
  client.Begin(2, {{1, {8}}});
  session->Abort(1);
  ASSERT_OK(session->WaitAll());
  EXPECT_TRUE(Fails(client.Fork(1, 2), Code::kFailedPrecondition, "in step 2"));
}

TEST_F(SessionTest, ALayerWithSinksNeedsThem) {
  options = SmallOptions("tiny-hybrid");
  Start();
  const auto session = Open();
  EXPECT_TRUE(Fails(CheckedClient(*session, options.model).Prefill(1, Count(3)),
                    Code::kFailedPrecondition, "ConfigureLayer"));
}

TEST_F(SessionTest, ALostClientLeavesNothingBehind) {
  Start();
  auto session = Open();
  CheckedClient client(*session, options.model);
  ASSERT_OK(client.Prefill(1, Count(9)));
  ASSERT_OK(session->Wait(client.Begin(1, {{1, Count(20)}})));
  EXPECT_EQ(stats().pages_in_use(), 8);
  session.reset();
  EXPECT_EQ(stats().pages_in_use(), 0);
  EXPECT_EQ(stats().sequences(), 0);
  EXPECT_EQ(stats().sessions(), 0);
}

TEST_F(SessionTest, EachLimitRefusesByName) {
  options.limits = {.max_message_bytes = 8 << 10,
                    .max_staging_bytes = 16 << 10,
                    .max_sessions = 1,
                    .max_session_pages = 8,
                    .max_session_sequences = 3,
                    .max_session_steps = 2};
  Start();
  const auto session = Open();
  EXPECT_TRUE(Fails(OpenLocalSession(*service), Code::kResourceExhausted, "max_sessions"));
  CheckedClient client(*session, options.model);
  EXPECT_TRUE(Fails(client.Admit(1, Count(513)), Code::kInvalidArgument, "max_sequence_length"));
  EXPECT_TRUE(Fails(client.Admit(1, {}, std::string(1025, 'x')), Code::kInvalidArgument, "salt"));
  for (uint64_t sequence : {1, 2, 3}) ASSERT_OK(client.Admit(sequence, {}));
  EXPECT_TRUE(Fails(client.Admit(4, {}), Code::kResourceExhausted, "max_session_sequences"));
  EXPECT_TRUE(Fails(client.Fork(1, 4), Code::kResourceExhausted, "max_session_sequences"));
  EXPECT_TRUE(Fails(client.Step({{1, Count(257)}}), Code::kInvalidArgument, "max_step_tokens"));
  EXPECT_TRUE(Fails(client.Step({{1, Count(33)}}), Code::kResourceExhausted, "quota of 8"));
  EXPECT_TRUE(Fails(client.Step({{1, Count(16)}}), Code::kResourceExhausted, "max_message_bytes"));
  EXPECT_TRUE(Fails(client.Step({{1, Count(12)}}), Code::kResourceExhausted, "max_staging_bytes"));
  EXPECT_OK(client.Step({{1, Count(8)}}));
  client.Begin(1, {{1, {1}}});
  client.Begin(2, {{2, {1}}});
  EXPECT_TRUE(Fails(session->Wait(client.Begin(3, {{3, {1}}})), Code::kResourceExhausted,
                    "max_session_steps"));
}

struct BadRequest {
  const char* request;  // Sequence 1 is in step 1 with one token, and sequence 2 is idle.
  Code code;
  const char* names;
};

class BadRequestTest : public ServiceFixture, public testing::WithParamInterface<BadRequest> {};

TEST_P(BadRequestTest, NamesTheFieldAndChangesNothing) {
  Start();
  const auto session = Open();
  CheckedClient client(*session, options.model);
  ASSERT_OK(client.Prefill(1, Count(9)));
  ASSERT_OK(client.Prefill(2, Count(6, 50)));
  ASSERT_OK(session->Wait(client.Begin(1, {{1, {9}}})));
  const std::string before = stats().DebugString();

  const v1::SessionRequest request = Parsed(GetParam().request);
  EXPECT_TRUE(Fails(session->Wait(session->Send(request)), GetParam().code, GetParam().names))
      << GetParam().request;

  EXPECT_EQ(stats().DebugString(), before);
  ASSERT_OK(session->Wait(session->Abort(1)));
  EXPECT_OK(client.Step({{1, {9}}, {2, {3}}}));
}

constexpr Code kInvalid = Code::kInvalidArgument;

constexpr BadRequest kBadRequests[] = {
    {"", kInvalid, "operation"},
    {"admit {sequence: 2}", Code::kAlreadyExists, "sequence is 2"},
    {"begin_step {step: 1}", Code::kAlreadyExists, "step 1"},
    {"begin_step {step: 2}", kInvalid, "entries is empty"},
    {"begin_step {entries {sequence: 2}}", kInvalid, "entries[0].tokens"},
    {"begin_step {entries {sequence: 2 tokens: 1} entries {sequence: 9}}", Code::kNotFound,
     "entries[1].sequence is 9"},
    {"begin_step {entries {sequence: 2 tokens: 1} entries {sequence: 2 tokens: 1}}", kInvalid,
     "entries[1].sequence"},
    {"begin_step {entries {sequence: 1 tokens: 1}}", Code::kFailedPrecondition, "in step 1"},
    {"attend_layer {step: 2}", Code::kNotFound, "step is 2"},
    {"attend_layer {step: 1 layer: 2}", kInvalid, "layer is 2"},
    {"attend_layer {step: 1 layer: -1}", kInvalid, "layer is -1"},
    {"attend_layer {step: 1 query {data: 'abc'}}", kInvalid, "query.data has 3 bytes"},
    {"attend_layer {step: 1 query {values: 1}}", kInvalid, "query.values has 1"},
    {"attend_layer {step: 1 query {data: 'a' values: 1}}", kInvalid, "query sets more than one"},
    {"attend_layer {step: 1 query {slice {region: 4}}}", Code::kNotFound, "query.slice.region"},
    {"commit {step: 1}", Code::kFailedPrecondition, "layer 0"},
    {"commit {step: 3}", Code::kNotFound, "step is 3"},
    {"abort {step: 3}", Code::kNotFound, "step is 3"},
    {"fork {parent: 7 child: 8}", Code::kNotFound, "parent is 7"},
    {"fork {parent: 2 child: 1}", Code::kAlreadyExists, "child is 1"},
    {"truncate {sequence: 2 length: 7}", kInvalid, "length is 7"},
    {"truncate {sequence: 2 length: -1}", kInvalid, "length is -1"},
    {"truncate {sequence: 1}", Code::kFailedPrecondition, "in step 1"},
    {"free {sequence: 3}", Code::kNotFound, "sequence is 3"},
    {"configure_layer {layer: 5}", kInvalid, "layer is 5"},
    {"configure_layer {scores {scale: nan}}", kInvalid, "scores.scale"},
    {"configure_layer {scores {soft_cap: -1}}", kInvalid, "scores.soft_cap"},
    {"configure_layer {scores {sinks: 1}}", kInvalid, "scores.sinks has 1"},
    {"configure_layer {scores {alibi_slopes: [0, 0, inf, 0]}}", kInvalid, "alibi_slopes[2]"},
    {"configure_layer {key_scales: 1}", kInvalid, "key_scales"},
    {"configure_layer {}", Code::kFailedPrecondition, "2 sequences"},
    {"register_region {size: 1}", kInvalid, "shared_memory_name"},
    {"register_region {size: 1 shared_memory_name: '/quire-x'}", Code::kFailedPrecondition,
     "--allow-shm"},
    {"register_region {size: 1 cuda_ipc_handle: 'x'}", Code::kFailedPrecondition,
     "--allow-cuda-ipc"},
    {"unregister_region {region: 5}", Code::kNotFound, "region 5"},
    {"admit {sequence: 3 tokens: 1 content {length: 1}}", kInvalid, "content[0].digest"},
    {"begin_step {entries {sequence: 2 tokens: [1, 2] tree_mask: 1}}", kInvalid, "tree_mask"},
    {"commit {step: 1 keep_counts: 1 paths {}}", kInvalid, "keep_counts and paths"},
    {"get_length {sequence: 3}", Code::kNotFound, "sequence is 3"},
    {"reserve {bytes: 300000000}", Code::kResourceExhausted, "max_message_bytes"},
    {"begin_export {sequence: 1}", Code::kFailedPrecondition, "in step 1"},
    {"read_export {number: 4}", Code::kNotFound, "not an open export"},
    {"write_import {number: 4}", Code::kNotFound, "not an open import"},
    {"finish_import {number: 4}", Code::kNotFound, "not an open import"},
};

INSTANTIATE_TEST_SUITE_P(Requests, BadRequestTest, testing::ValuesIn(kBadRequests));

}  // namespace
}  // namespace quire
