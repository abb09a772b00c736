// Times a one-token layer call through Session against a bare gRPC echo of the same messages, and
// prints the figures as JSON.
//
//   round_trip_bench [BACKEND]...

#include <grpcpp/grpcpp.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <csignal>
#include <functional>
#include <iostream>
#include <nlohmann/json.hpp>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/synchronization/mutex.h"
#include "bench/table.h"
#include "client/client.h"
#include "quire/registry.h"
#include "quire/v1/attention.grpc.pb.h"
#include "server/server.h"
#include "util/status_macros.h"

namespace quire {
namespace {

using Json = nlohmann::ordered_json;
using Action = std::function<absl::Status()>;

constexpr int kRounds = 20;
constexpr int kCallsPerRound = 200;

// Tells the parent process a server's port, and returns when the server should stop.
using Announce = std::function<void(int port)>;

// Answers each request with its query, which has the size of the output.
class Echo final : public v1::AttentionService::Service {
  grpc::Status Session(
      grpc::ServerContext* /*context*/,
      grpc::ServerReaderWriter<v1::SessionResponse, v1::SessionRequest>* stream) override {
    v1::SessionResponse response;
    for (v1::SessionRequest request; stream->Read(&request);) {
      response.mutable_attended()->mutable_output()->Swap(
          request.mutable_attend_layer()->mutable_query());
      stream->Write(response);
    }
    return grpc::Status::OK;
  }
};

absl::Status ServeEcho(const Announce& announce) {
  Echo echo;
  int port = 0;
  const auto server = grpc::ServerBuilder()
                          .AddListeningPort("127.0.0.1:0", grpc::InsecureServerCredentials(), &port)
                          .RegisterService(&echo)
                          .BuildAndStart();
  announce(port);
  return absl::OkStatus();
}

absl::Status ServeQuire(const std::string& backend_name, const std::string& model,
                        const Announce& announce) {
  QUIRE_ASSIGN_OR_RETURN(const auto backend, CreateBackend(backend_name));
  ServiceOptions options;
  QUIRE_ASSIGN_OR_RETURN(options.model, LoadModel(model, {.layers = 1}));
  options.cache.groups = {{options.model.groups[0].config, {0}, /*num_pages=*/4}};
  QUIRE_ASSIGN_OR_RETURN(const auto service, Service::Create(*backend, options));
  QUIRE_ASSIGN_OR_RETURN(const auto server, Server::Start(*service, {}));
  announce(server->address().port);
  return absl::OkStatus();
}

// The median microseconds of each action. They take turns, so that a disturbance hits them alike.
absl::StatusOr<std::vector<double>> Medians(const std::vector<Action>& actions) {
  std::vector<std::vector<double>> samples(actions.size());
  for (int round = -1; round < kRounds; ++round) {  // The first is a warm-up.
    for (size_t i = 0; i < actions.size(); ++i) {
      for (int call = 0; call < kCallsPerRound; ++call) {
        const Clock::time_point start = Clock::now();
        QUIRE_RETURN_IF_ERROR(actions[i]());
        const std::chrono::duration<double, std::micro> time = Clock::now() - start;
        if (round >= 0) samples[i].push_back(time.count());
      }
    }
  }
  std::vector<double> medians;
  for (std::vector<double>& times : samples) {
    std::sort(times.begin(), times.end());
    medians.push_back(std::round(times[times.size() / 2] * 10) / 10);
  }
  return medians;
}

v1::SessionRequest OneTokenLayer(const AttentionConfig& config) {
  const int bytes = SizeOf(config.query_type);
  v1::SessionRequest request;
  v1::AttendLayer& layer = *request.mutable_attend_layer();
  layer.mutable_query()->mutable_data()->resize(config.query_heads * config.key_dim * bytes);
  layer.mutable_key()->mutable_data()->resize(config.kv_heads * config.key_dim * bytes);
  layer.mutable_value()->mutable_data()->resize(config.kv_heads * config.value_dim * bytes);
  return request;
}

absl::StatusOr<Json> Measure(int quire_port, int echo_port) {
  QUIRE_ASSIGN_OR_RETURN(const auto client,
                         Client::Connect({.target = absl::StrCat("127.0.0.1:", quire_port)}));
  QUIRE_ASSIGN_OR_RETURN(const auto session, client->OpenSession());
  session->Admit(0, {});
  session->BeginStep(0, {{.sequence = 0, .tokens = {1}}});
  QUIRE_RETURN_IF_ERROR(session->WaitAll());
  const v1::SessionRequest request = OneTokenLayer(client->model().groups[0].config);

  const auto stub = v1::AttentionService::NewStub(grpc::CreateChannel(
      absl::StrCat("127.0.0.1:", echo_port), grpc::InsecureChannelCredentials()));
  grpc::ClientContext context;
  const auto stream = stub->Session(&context);
  v1::SessionResponse response;
  const Action echo = [&] {
    const bool ok = stream->Write(request) && stream->Read(&response);
    return ok ? absl::OkStatus() : absl::UnavailableError("the echo's stream ended");
  };
  const Action attend = [&] { return session->Wait(session->Send(request)).status(); };
  QUIRE_ASSIGN_OR_RETURN(const std::vector<double> times, Medians({echo, attend}));
  return Json{client->info().model().name(),
              absl::StrCat(client->info().backend(), " on ", client->info().device()),
              request.ByteSizeLong(),
              times[0],
              times[1],
              std::round(times[1] / times[0] * 100) / 100};
}

// Runs `serve` in a child process, which ends with this one, and returns its port.
// REQUIRES: this process has used neither gRPC nor CUDA, which do not survive a fork.
absl::StatusOr<int> StartChild(const std::function<absl::Status(const Announce&)>& serve) {
  int link[2] = {};
  if (pipe(link) != 0) return absl::InternalError("cannot create a pipe");
  if (fork() == 0) {
    prctl(PR_SET_PDEATHSIG, SIGKILL);
    const absl::Status status = serve([&](int port) {
      if (write(link[1], &port, sizeof(port)) > 0) pause();
    });
    std::cerr << status.message() << "\n";
    _exit(1);
  }
  close(link[1]);
  int port = 0;
  if (read(link[0], &port, sizeof(port)) <= 0) return absl::UnavailableError("a server failed");
  return port;
}

absl::StatusOr<ResultTable> Run(std::vector<std::string> backends) {
  // As Server::Start does, so that the echo is not at a disadvantage.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  if (backends.empty()) backends = {"auto"};
  QUIRE_ASSIGN_OR_RETURN(const int echo_port, StartChild(ServeEcho));
  std::vector<int> ports;
  for (const std::string& backend : backends) {
    for (const char* model : {"tiny", "llama-3-8b"}) {
      QUIRE_ASSIGN_OR_RETURN(ports.emplace_back(),
                             StartChild(std::bind_front(ServeQuire, backend, model)));
    }
  }
  Json rows = Json::array();
  for (const int port : ports) {
    QUIRE_ASSIGN_OR_RETURN(rows.emplace_back(), Measure(port, echo_port));
  }

  const DeviceInfo host = OpenHostDevice()->info();
  const std::string method = absl::StrFormat(
      "One inline AttendLayer for the first token of a sequence, to a server in another process on "
      "loopback, waiting for each response. The echo is gRPC's synchronous stream with the same "
      "request and an equally large response. They take turns for %d rounds of %d calls, and each "
      "figure is a median.",
      kRounds, kCallsPerRound);
  return ResultTable{
      .title = "A round trip to the service",
      .device = absl::StrFormat("%s, %d cores", host.name, host.processors),
      .command = absl::StrCat("build/bench/bin/round_trip_bench ", absl::StrJoin(backends, " ")),
      .method = method,
      .columns = {"Model", "Backend", "Request bytes", "Echo us", "Session us", "Ratio"},
      .rows = rows};
}

}  // namespace
}  // namespace quire

int main(int argc, char** argv) {
  return quire::PrintTable("round_trip_bench", quire::Run({argv + 1, argv + argc}));
}
