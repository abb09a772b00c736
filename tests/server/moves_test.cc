// Sequences that leave the device: for the host tier, or for another server.

#include <string>
#include <tuple>

#include "tests/server/fixture.h"

namespace quire {
namespace {

ServiceOptions InvariantOptions(const std::string& model, int32_t page_size, int32_t pages) {
  ServiceOptions options = SmallOptions(model, {.page_size = page_size}, pages);
  for (ModelGroup& group : options.model.groups) group.config.batch_invariant = true;
  for (LayerGroup& group : options.cache.groups) group.config.batch_invariant = true;
  return options;
}

// A service with one configured session.
struct Host {
  Host(AttentionBackend& backend, const ServiceOptions& options, const std::string& tenant = {})
      : model(options.model),
        service(Service::Create(backend, options).value()),
        session(OpenLocalSession(*service, tenant).value()),
        client(*session, model) {
    EXPECT_OK(client.Configure());
  }

  ModelShape model;
  std::unique_ptr<Service> service;
  std::unique_ptr<ClientSession> session;
  CheckedClient client;
};

class SameBitsTest : public testing::TestWithParam<std::tuple<const char*, TestDevice>> {
 protected:
  void SetUp() override {
    auto created = MakeTestBackend(std::get<TestDevice>(GetParam()));
    if (absl::IsUnavailable(created.status())) GTEST_SKIP() << "needs a CUDA device";
    backend = std::move(created).value();
  }

  static ServiceOptions Options(int32_t page_size, int32_t pages) {
    return InvariantOptions(std::get<const char*>(GetParam()), page_size, pages);
  }

  std::unique_ptr<AttentionBackend> backend;
};

TEST_P(SameBitsTest, AfterAHostHit) {
  ServiceOptions options = Options(/*page_size=*/16, /*pages=*/4);
  options.cache.host_bytes = 4 << 20;
  Host host(*backend, options);
  CheckedClient& client = host.client;
  ASSERT_OK(client.Prefill(1, Count(32)));
  ASSERT_OK(client.Step({{1, Count(3, 32)}}));
  const std::string never_moved = client.outputs();
  ASSERT_OK(client.Free(1));
  ASSERT_OK(client.Admit(2, {}));
  for (const int32_t length : {1, 16, 16, 16, 15}) {  // It takes every page.
    ASSERT_OK(client.Step({{2, Count(length, 100)}}));
    ASSERT_OK(host.service->cache().Synchronize());  // A step would not wait for the tier's copies.
  }
  ASSERT_OK(client.Free(2));

  EXPECT_EQ(client.Prefill(3, Count(35)), absl::StatusOr<int32_t>(32));
  EXPECT_EQ(host.service->GetStats().host_tokens(), 32);
  EXPECT_TRUE(client.outputs() == never_moved);
}

TEST_P(SameBitsTest, AfterMovingToAServerWithAnotherPageSize) {
  Host prefill(*backend, Options(/*page_size=*/16, /*pages=*/8));
  Host decode(*backend, Options(/*page_size=*/64, /*pages=*/8));
  ASSERT_OK(prefill.client.Prefill(1, Count(41)));
  ASSERT_OK(decode.client.Import(1, prefill.client.Export(1).value(), Count(41)));
  for (Host* host : {&prefill, &decode}) ASSERT_OK(host->client.Step({{1, {7, 8}}}));
  EXPECT_TRUE(decode.client.outputs() == prefill.client.outputs());
}

INSTANTIATE_TEST_SUITE_P(Models, SameBitsTest,
                         testing::Combine(testing::Values("tiny", "tiny-hybrid", "tiny-mla"),
                                          testing::Values(TestDevice::kHost,
                                                          TestDevice::kSimulatedGpu,
                                                          TestDevice::kCuda)));

class MovesTest : public ServiceFixture {
 protected:
  // The export of 21 tokens from another server.
  std::string Exported(const std::string& tenant = {}) {
    Host source(*backend, SmallOptions(), tenant);
    EXPECT_OK(source.client.Prefill(1, Count(21)));
    return source.client.Export(1).value();
  }
};

TEST_F(MovesTest, AnImportEntersTheImportersTenantAlone) {
  Start();
  const auto importer = Open("b");
  ASSERT_OK(CheckedClient(*importer, options.model).Import(1, Exported("a"), Count(21)));
  const auto found = [&](const std::string& tenant) {
    return CheckedClient(*Open(tenant), options.model).Prefill(1, Count(21)).value();
  };
  EXPECT_EQ(found("a"), 0);
  EXPECT_EQ(found("b"), 20);
}

TEST_F(MovesTest, ABadImportIsRefusedAndTheSessionGoesOn) {
  Start();
  const auto session = Open();
  CheckedClient client(*session, options.model);
  const std::string whole = Exported();
  std::string corrupted = whole;
  corrupted[whole.size() / 2] ^= 1;
  for (const std::string& bytes :
       {whole.substr(0, whole.size() - 1), corrupted, whole + "x", std::string()}) {
    EXPECT_TRUE(Fails(client.Import(1, bytes, Count(21)), Code::kInvalidArgument));
    EXPECT_EQ(stats().free_pages(), stats().total_pages());
    EXPECT_EQ(stats().sequences(), 0);
  }
  EXPECT_OK(service->fault());
  EXPECT_OK(client.Import(1, whole, Count(21)));
}

TEST_F(MovesTest, AnImportNeedsTheLayerSettingsOfItsExport) {
  Start();
  const auto session = Open();
  v1::ConfigureLayer settings;
  settings.mutable_scores()->set_scale(3);
  ASSERT_OK(session->Wait(session->ConfigureLayer(settings)));
  EXPECT_TRUE(Fails(CheckedClient(*session, options.model).Import(1, Exported(), Count(21)),
                    Code::kInvalidArgument));
}

TEST_F(MovesTest, AnImportPastALimitTakesNoPage) {
  options.limits.max_import_bytes = 10'000;
  Start();
  const auto session = Open();
  EXPECT_TRUE(
      Fails(CheckedClient(*session, options.model).Import(1, Exported().substr(0, 1000), {}),
            Code::kInvalidArgument, "10000"));
  EXPECT_EQ(stats().peak_pages_in_use(), 0);
}

TEST_F(MovesTest, AnImportCountsAgainstTheSessionsQuota) {
  options.limits.max_session_pages = 5;
  Start();
  const auto session = Open();
  EXPECT_TRUE(Fails(CheckedClient(*session, options.model).Import(1, Exported(), Count(21)),
                    Code::kResourceExhausted, "quota"));
  EXPECT_EQ(stats().pages_in_use(), 0);
}

TEST_F(MovesTest, AClientThatDiesMidwayLeaksNoPage) {
  Start();
  auto session = Open();
  ASSERT_OK(CheckedClient(*session, options.model).Prefill(1, Count(8, 100)));
  v1::SessionRequest request;
  request.mutable_begin_export()->set_sequence(1);
  ASSERT_OK(session->Wait(session->Send(request)));
  EXPECT_TRUE(
      Fails(session->Wait(session->Send(request)), Code::kFailedPrecondition, "one at a time"));
  ASSERT_OK(session->Wait(session->Free(1)));
  EXPECT_EQ(stats().pages_in_use(), 2);

  request.mutable_begin_import();
  session->Send(request);
  request.mutable_write_import()->set_data(Exported());
  session->Send(request);
  ASSERT_OK(session->WaitAll());
  EXPECT_GT(stats().pages_in_use(), 2);
  session.reset();
  EXPECT_EQ(stats().pages_in_use(), 0);
  EXPECT_EQ(stats().sequences(), 0);
}

}  // namespace
}  // namespace quire
