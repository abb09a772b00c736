// The C++ client against a server on loopback. tests/cli/test_serve.py has TLS, health and signals.

#include "client/client.h"

#include <atomic>
#include <future>
#include <thread>

#include "server/log.h"
#include "server/server.h"
#include "tests/server/fixture.h"
#include "tests/server/unruly_clients.h"
#include "util/status_macros.h"

namespace quire {
namespace {

using namespace std::chrono_literals;  // NOLINT(google-build-using-namespace)

constexpr size_t kMiB = 1 << 20;

class ClientTest : public ServiceFixture {
 protected:
  void Listen(const ServerOptions& server_options = {}) {
    if (service == nullptr) Start();
    server = Server::Start(*service, server_options).value();
    target = server->address().ToString();
    if (server_options.tokens.empty()) client = Client::Connect({.target = target}).value();
  }

  // Queries without keys, so that the messages are large and the work is not.
  static v1::AttendRequest EightMebibytes() {
    v1::AttendRequest request;
    request.mutable_shape()->set_query_heads(128);
    request.mutable_shape()->set_kv_heads(1);
    request.mutable_shape()->set_key_dim(128);
    request.add_query_lengths(256);
    request.add_kv_lengths(0);
    request.mutable_query()->mutable_data()->resize(8 * kMiB);
    return request;
  }

  std::unique_ptr<Server> server;
  std::string target;
  std::unique_ptr<Client> client;
};

TEST_F(ClientTest, RunsAModelAndSeesItsPages) {
  options = SmallOptions("tiny-hybrid");
  Listen();
  EXPECT_EQ(client->model(), options.model);
  EXPECT_EQ(client->info().model().groups(1).pages(), 64);
  const auto session = client->OpenSession().value();
  CheckedClient checked(*session, client->model());
  ASSERT_OK(checked.Configure());
  ASSERT_OK(checked.Prefill(1, Count(9)));
  EXPECT_OK(checked.Step({{1, {3}}}));
  EXPECT_EQ(client->GetStats().value().pages_in_use(), 6);

  const Ticket last = session->Fork(1, 2);
  EXPECT_OK(session->Close());
  EXPECT_OK(session->Wait(last));
  EXPECT_TRUE(Fails(session->Wait(last), Code::kFailedPrecondition, "collected"));
  EXPECT_TRUE(Fails(session->Wait(session->Free(1)), Code::kFailedPrecondition, "closed"));
  EXPECT_EQ(client->GetStats().value().pages_in_use(), 0);
}

TEST_F(ClientTest, LargeMessagesPassByDefault) {
  Listen();
  const auto response = client->Attend(EightMebibytes());
  ASSERT_OK(response);
  EXPECT_TRUE(response->output().data() == std::string(8 * kMiB, 0));
}

TEST_F(ClientTest, AnOversizedMessageLosesNoSequence) {
  options.limits.max_message_bytes = kMiB;
  Listen();
  EXPECT_TRUE(Fails(client->Attend(EightMebibytes()), Code::kResourceExhausted, "1048576"));
  const auto session = client->OpenSession().value();
  CheckedClient checked(*session, client->model());
  ASSERT_OK(checked.Prefill(1, Count(9)));
  const LayerData large = {.query = std::string(8 * kMiB, 0)};
  EXPECT_TRUE(Fails(session->Wait(session->Attend(1, 0, large.Inline())), Code::kResourceExhausted,
                    "1048576"));
  EXPECT_OK(checked.Step({{1, {3}}}));
}

TEST_F(ClientTest, SendingFarAheadOfReadingDoesNotDeadlock) {
  options = SmallOptions("llama-3-8b", {.layers = 1});
  Listen();
  const auto session = client->OpenSession().value();
  CheckedClient checked(*session, client->model());
  ASSERT_OK(checked.Admit(1, {}));
  const CheckedClient::Batch batch = {{1, {7}}};
  const LayerData data = checked.Inputs(batch, 0);
  checked.Begin(1, batch);
  for (int i = 0; i < 2000; ++i) session->Attend(1, 0, data.Inline());  // 16 MiB come back.
  EXPECT_OK(session->WaitAll());
}

TEST_F(ClientTest, ARefusedSessionSaysWhy) {
  options.limits.max_sessions = 1;
  Listen();
  const auto first = client->OpenSession().value();
  EXPECT_TRUE(Fails(client->OpenSession(), Code::kResourceExhausted, "max_sessions"));
}

TEST_F(ClientTest, AFailedConnectionNamesItsCause) {
  const std::string token(16, 'a');
  Listen({.tokens = {{"tenant", token}}});
  EXPECT_TRUE(Fails(Client::Connect({.target = target}), Code::kUnauthenticated, "Bearer"));
  EXPECT_TRUE(Fails(Client::Connect({.target = target, .token = "b"}), Code::kUnauthenticated));
  EXPECT_TRUE(Fails(Client::Connect({.target = target, .token = "\n"}), Code::kInvalidArgument));
  EXPECT_TRUE(Fails(Client::Connect({.target = "50051"}), Code::kInvalidArgument, "HOST:PORT"));
  client = Client::Connect({.target = target, .token = token}).value();
  EXPECT_OK(client->OpenSession());
  const std::string nowhere = "unix:/dev/null/no-socket";
  EXPECT_TRUE(Fails(Client::Connect({.target = nowhere}), Code::kUnavailable, nowhere));
}

TEST_F(ClientTest, APortInUseIsRefused) {
  Listen();
  EXPECT_TRUE(Fails(Server::Start(*service, {.listen = server->address()}), Code::kUnavailable,
                    "cannot listen"));
}

TEST_F(ClientTest, ACancelledBenchmarkStops) {
  options.benchmark = [](const v1::BenchmarkRequest& request, const BenchmarkContext& context) {
    v1::BenchmarkResponse result;
    result.set_name(request.filter());
    context.emit(result);
    while (!context.should_stop()) std::this_thread::sleep_for(1ms);
    return absl::OkStatus();
  };
  Listen();
  v1::BenchmarkRequest request;
  request.set_filter("endless");
  const auto stop = [](const v1::BenchmarkResponse& result) { return result.name() != "endless"; };
  EXPECT_TRUE(Fails(client->Benchmark(request, stop), Code::kCancelled));
  EXPECT_TRUE(Eventually([&] { return Attend().ok(); }));
}

TEST_F(ClientTest, StoppingFinishesAShortCallAndCancelsAnIdleSession) {
  Listen();
  const auto idle = client->OpenSession().value();
  gate.Close();
  auto call = std::async(std::launch::async, [&] { return client->Attend(SmallAttendRequest()); });
  ASSERT_TRUE(Eventually([&] { return gate.arrivals() == 1; }));
  std::atomic<bool> hurry = false;
  const std::jthread stopping([&] { server->Stop(60s, [&] { return hurry.load(); }); });
  EXPECT_TRUE(Eventually([&] { return absl::IsUnavailable(client->OpenSession().status()); }));
  gate.Open();
  EXPECT_THAT(call.get().value().output().values(), testing::Each(2));
  hurry = true;
  EXPECT_TRUE(Eventually([&] { return stats().sessions() == 0; }));
  EXPECT_TRUE(Fails(idle->Wait(idle->Free(1)), Code::kUnavailable));
}

TEST_F(ClientTest, HealthFollowsTheDevice) {
  Listen();
  EXPECT_OK(client->CheckHealth());
  gate.Open(Code::kResourceExhausted);
  EXPECT_TRUE(Fails(client->Attend(SmallAttendRequest()), Code::kResourceExhausted));
  EXPECT_OK(client->CheckHealth());
  gate.Open(Code::kDataLoss);
  EXPECT_TRUE(Fails(client->Attend(SmallAttendRequest()), Code::kDataLoss));
  EXPECT_TRUE(Eventually([&] { return !client->CheckHealth().ok(); }));
  EXPECT_TRUE(Fails(client->CheckHealth(), Code::kUnavailable, "NOT_SERVING"));
}

TEST_F(ClientTest, UnrulyClientsLeaveNothingBehind) {
  ConfigureLog(LogLevel::kError, LogFormat::kText);
  backend = MakeTestBackend(TestDevice::kHost, SlowKernel).value();
  service = Service::Create(*backend, CrowdedOptions()).value();
  Listen();
  // Each session has a connection of its own, which goes down with it.
  const Connector connector = {
      .open_session = [&]() -> absl::StatusOr<std::unique_ptr<ClientSession>> {
        QUIRE_ASSIGN_OR_RETURN(const auto connection, Client::Connect({.target = target}));
        return connection->OpenSession();
      },
      .attend =
          [&](const v1::AttendRequest& request, std::chrono::milliseconds timeout) {
            return client->Attend(request, timeout).status();
          }};
  RunUnrulyClients(*service, connector);
}

}  // namespace
}  // namespace quire
