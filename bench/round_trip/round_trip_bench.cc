// Times the service against bare gRPC with the same messages, and prints the figures as JSON.
//
//   round_trip_bench [BACKEND]...             a one-token layer call, against an echo
//   round_trip_bench --import [BACKEND]...    an import, against a stream that is thrown away

#include <grpcpp/grpcpp.h>
#include <sys/prctl.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>
#include <cmath>
#include <csignal>
#include <functional>
#include <iostream>
#include <memory>
#include <nlohmann/json.hpp>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "absl/synchronization/mutex.h"
#include "bench/table.h"
#include "client/client.h"
#include "client/moves.h"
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
constexpr int32_t kImportTokens = 512;

// Tells the parent process a server's port, and returns when the server should stop.
using Announce = std::function<void(int port)>;

// Answers each request with its query, which has the size of the output. Drops imports.
class Echo final : public v1::AttentionService::Service {
  grpc::Status Session(
      grpc::ServerContext* /*context*/,
      grpc::ServerReaderWriter<v1::SessionResponse, v1::SessionRequest>* stream) override {
    v1::SessionResponse response;
    for (v1::SessionRequest request; stream->Read(&request);) {
      if (request.has_write_import()) continue;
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

absl::Status ServeQuire(const std::string& backend_name, const std::string& model, int32_t layers,
                        const Announce& announce) {
  QUIRE_ASSIGN_OR_RETURN(const auto backend, CreateBackend(backend_name));
  ServiceOptions options;
  QUIRE_ASSIGN_OR_RETURN(options.model, LoadModel(model, {.layers = layers}));
  options.cache = CacheFor(options.model, kImportTokens / options.model.groups[0].config.page_size);
  QUIRE_ASSIGN_OR_RETURN(const auto service, Service::Create(*backend, options));
  QUIRE_ASSIGN_OR_RETURN(const auto server, Server::Start(*service, {}));
  announce(server->address().port);
  return absl::OkStatus();
}

// The median microseconds of each action. They take turns, so that a disturbance hits them alike.
absl::StatusOr<std::vector<double>> Medians(const std::vector<Action>& actions, int calls) {
  std::vector<std::vector<double>> samples(actions.size());
  for (int round = -1; round < kRounds; ++round) {  // The first is a warm-up.
    for (size_t i = 0; i < actions.size(); ++i) {
      for (int call = 0; call < calls; ++call) {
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

// A session with the service, and a stream to the echo.
struct Peers {
  absl::Status Connect(int quire_port, int echo_port) {
    QUIRE_ASSIGN_OR_RETURN(client,
                           Client::Connect({.target = absl::StrCat("127.0.0.1:", quire_port)}));
    QUIRE_ASSIGN_OR_RETURN(session, client->OpenSession());
    stub = v1::AttentionService::NewStub(grpc::CreateChannel(absl::StrCat("127.0.0.1:", echo_port),
                                                             grpc::InsecureChannelCredentials()));
    echo = stub->Session(&context);
    return absl::OkStatus();
  }

  absl::Status AskEcho(const v1::SessionRequest& request) {
    const bool ok = echo->Write(request) && echo->Read(&response);
    return ok ? absl::OkStatus() : absl::UnavailableError("the echo's stream ended");
  }

  Json Row(size_t bytes, double bare, double service) const {
    const v1::GetInfoResponse& info = client->info();
    return {info.model().name(),
            absl::StrCat(info.backend(), " on ", info.device()),
            bytes,
            bare,
            service,
            std::round(service / bare * 100) / 100};
  }

  std::unique_ptr<Client> client;
  std::unique_ptr<ClientSession> session;
  std::unique_ptr<v1::AttentionService::Stub> stub;
  grpc::ClientContext context;
  std::unique_ptr<grpc::ClientReaderWriter<v1::SessionRequest, v1::SessionResponse>> echo;
  v1::SessionResponse response;
};

// Begins step 0 with the first `tokens` of sequence 0, and returns a request for its layer 0.
absl::StatusOr<v1::SessionRequest> BeginFirstStep(Peers& peers, int32_t tokens) {
  peers.session->Admit(0, {});
  peers.session->BeginStep(0, {{.sequence = 0, .tokens = std::vector<int32_t>(tokens, 1)}});
  QUIRE_RETURN_IF_ERROR(peers.session->WaitAll());
  const AttentionConfig& config = peers.client->model().groups[0].config;
  const int bytes = tokens * SizeOf(config.query_type);
  v1::SessionRequest request;
  v1::AttendLayer& layer = *request.mutable_attend_layer();
  layer.mutable_query()->mutable_data()->resize(config.query_heads * config.key_dim * bytes);
  layer.mutable_key()->mutable_data()->resize(config.kv_heads * config.key_dim * bytes);
  layer.mutable_value()->mutable_data()->resize(config.kv_heads * config.value_dim * bytes);
  return request;
}

absl::StatusOr<Json> MeasureLayerCall(Peers& peers) {
  QUIRE_ASSIGN_OR_RETURN(const v1::SessionRequest request, BeginFirstStep(peers, 1));
  const Action echo = [&] { return peers.AskEcho(request); };
  const Action attend = [&] { return peers.session->Wait(peers.session->Send(request)).status(); };
  QUIRE_ASSIGN_OR_RETURN(const std::vector<double> times, Medians({echo, attend}, kCallsPerRound));
  return peers.Row(request.ByteSizeLong(), times[0], times[1]);
}

absl::StatusOr<std::string> MakeExport(Peers& peers) {
  ClientSession& session = *peers.session;
  QUIRE_ASSIGN_OR_RETURN(v1::SessionRequest request, BeginFirstStep(peers, kImportTokens));
  for (const int32_t layer : peers.client->model().AttentionLayers()) {
    request.mutable_attend_layer()->set_layer(layer);
    QUIRE_RETURN_IF_ERROR(session.Wait(session.Send(request)).status());
  }
  QUIRE_RETURN_IF_ERROR(session.Wait(session.Commit(0)).status());
  std::string bytes;
  QUIRE_RETURN_IF_ERROR(ExportSequence(session, 0, [&](std::string_view piece) {
    bytes += piece;
    return absl::OkStatus();
  }));
  return bytes;
}

absl::StatusOr<Json> MeasureImport(Peers& peers) {
  QUIRE_ASSIGN_OR_RETURN(const std::string bytes, MakeExport(peers));
  const Action bare = [&] {
    v1::SessionRequest request;
    for (size_t sent = 0; sent < bytes.size(); sent += kImportPieceBytes) {
      request.mutable_write_import()->mutable_data()->assign(bytes, sent, kImportPieceBytes);
      peers.echo->Write(request);
    }
    return peers.AskEcho({});
  };
  const Action import = [&] {
    // So that the server has none of these pages already.
    peers.session->Free(0);
    peers.session->DropPrefixes();
    QUIRE_RETURN_IF_ERROR(peers.session->WaitAll());
    std::string_view unsent = bytes;
    return ImportSequence(*peers.session, 0, peers.client->info().limits().max_message_bytes(),
                          [&] { return std::exchange(unsent, {}); })
        .status();
  };
  QUIRE_ASSIGN_OR_RETURN(const std::vector<double> times, Medians({bare, import}, /*calls=*/1));
  const auto rate = [&](double us) {
    return std::round(static_cast<double>(bytes.size()) / us / 10) / 100;
  };
  return peers.Row(bytes.size(), rate(times[0]), rate(times[1]));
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

// What the two comparisons differ in.
struct Study {
  ResultTable table;
  std::vector<std::string> models;
  int32_t layers = 0;  // 0 is all.
  std::function<absl::StatusOr<Json>(Peers&)> measure;
};

Study LayerCalls() {
  return {
      .table = {.title = "A round trip to the service",
                .method = absl::StrFormat("One inline AttendLayer for the first token of a "
                                          "sequence, to a server in another process on "
                                          "loopback, waiting for each response. The echo is gRPC's "
                                          "synchronous stream with the same "
                                          "request and an equally large response. They take turns "
                                          "for %d rounds of %d calls, and each "
                                          "figure is a median.",
                                          kRounds, kCallsPerRound),
                .columns = {"Model", "Backend", "Request bytes", "Echo us", "Session us", "Ratio"}},
      .models = {"tiny", "llama-3-8b"},
      .layers = 1,
      .measure = MeasureLayerCall};
}

Study Imports() {
  return {.table = {.title = "An import into the service",
                    .method = absl::StrFormat("The export of %d tokens goes from a client's memory "
                                              "to a server in another process on loopback, "
                                              "until it is a sequence there. The bare stream sends "
                                              "the same messages through gRPC's "
                                              "synchronous stream to a server that decodes them, "
                                              "drops them and answers once. They take "
                                              "turns for %d rounds, and each figure is a median.",
                                              kImportTokens, kRounds),
                    .columns = {"Model", "Backend", "Bytes", "Bare GB/s", "Import GB/s", "Ratio"}},
          .models = {"llama-3-8b"},
          .measure = MeasureImport};
}

absl::StatusOr<ResultTable> Run(const std::vector<std::string>& arguments) {
  std::vector<std::string> backends = arguments;
  Study study = std::erase(backends, "--import") > 0 ? Imports() : LayerCalls();
  if (backends.empty()) backends = {"auto"};
  // As Server::Start does, so that bare gRPC is not at a disadvantage.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
  QUIRE_ASSIGN_OR_RETURN(const int echo_port, StartChild(ServeEcho));
  std::vector<int> ports;
  for (const std::string& backend : backends) {
    for (const std::string& model : study.models) {
      QUIRE_ASSIGN_OR_RETURN(ports.emplace_back(),
                             StartChild(std::bind_front(ServeQuire, backend, model, study.layers)));
    }
  }
  for (const int port : ports) {
    Peers peers;
    QUIRE_RETURN_IF_ERROR(peers.Connect(port, echo_port));
    QUIRE_ASSIGN_OR_RETURN(study.table.rows.emplace_back(), study.measure(peers));
  }
  const DeviceInfo host = OpenHostDevice()->info();
  study.table.device = absl::StrFormat("%s, %d cores", host.name, host.processors);
  study.table.command =
      absl::StrCat("build/bench/bin/round_trip_bench ", absl::StrJoin(arguments, " "));
  return study.table;
}

}  // namespace
}  // namespace quire

int main(int argc, char** argv) {
  return quire::PrintTable("round_trip_bench", quire::Run({argv + 1, argv + argc}));
}
