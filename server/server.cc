#include "server/server.h"

#include <google/protobuf/stubs/common.h>
#include <grpc/support/log.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>

#include <algorithm>
#include <atomic>
#include <limits>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "quire/v1/attention.grpc.pb.h"
#include "server/health.h"
#include "server/log.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace quire {
namespace {

// gRPC sends a status in a header, and clients drop those of more than 8 KiB.
constexpr size_t kMaxStatusBytes = 2000;
// For health checks, statistics and the calls that are being refused.
constexpr int kSpareThreads = 64;
constexpr std::chrono::milliseconds kMinClientPingInterval(5000);
// For the last responses to leave once their calls have returned.
constexpr std::chrono::milliseconds kFlushTime(200);

using SessionStream = grpc::ServerReaderWriter<v1::SessionResponse, v1::SessionRequest>;

class GrpcSessionTransport final : public SessionTransport {
 public:
  GrpcSessionTransport(grpc::ServerContext& context, SessionStream& stream)
      : context_(context), stream_(stream) {}

  void Accept() override {
    context_.AddInitialMetadata(kSessionAcceptedHeader, "1");
    stream_.SendInitialMetadata();
  }

  // gRPC reports the stream's end and a message that does not parse alike, but only parsing
  // clears the request.
  Received Read(v1::SessionRequest& request) override {
    constexpr uint64_t kUntouched = std::numeric_limits<uint64_t>::max();
    request.set_id(kUntouched);
    if (stream_.Read(&request)) return Received::kRequest;
    return request.id() == kUntouched ? Received::kEnd : Received::kUndecodable;
  }

  bool Write(const v1::SessionResponse& response) override { return stream_.Write(response); }

 private:
  grpc::ServerContext& context_;
  SessionStream& stream_;
};

// The calls with large requests read them as streams do, and so only once the caller is known.
using Methods = v1::AttentionService::WithStreamedUnaryMethod_Attend<
    v1::AttentionService::WithSplitStreamingMethod_Benchmark<v1::AttentionService::Service>>;

class Handlers final : public Methods {
 public:
  Handlers(quire::Service& service, std::vector<Credential> tokens)
      : service_(service), tokens_(std::move(tokens)) {}

  bool idle() const { return calls_ == 0; }

  grpc::Status GetInfo(grpc::ServerContext* context, const v1::GetInfoRequest* /*request*/,
                       v1::GetInfoResponse* response) override {
    return Serve("GetInfo", *context, [&](const Call& /*call*/) {
      *response = service_.info();
      return absl::OkStatus();
    });
  }

  grpc::Status GetStats(grpc::ServerContext* context, const v1::GetStatsRequest* /*request*/,
                        v1::GetStatsResponse* response) override {
    return Serve("GetStats", *context, [&](const Call& /*call*/) {
      *response = service_.GetStats();
      return absl::OkStatus();
    });
  }

  grpc::Status Session(grpc::ServerContext* context, SessionStream* stream) override {
    return Serve("Session", *context, [&](const Call& call) {
      GrpcSessionTransport transport(*context, *stream);
      return service_.RunSession(call, transport);
    });
  }

  grpc::Status StreamedAttend(
      grpc::ServerContext* context,
      grpc::ServerUnaryStreamer<v1::AttendRequest, v1::AttendResponse>* stream) override {
    return Serve("Attend", *context, [&](const Call& call) {
      v1::AttendRequest request;
      if (!stream->Read(&request)) return Unreadable(call, "AttendRequest");
      v1::AttendResponse response;
      QUIRE_RETURN_IF_ERROR(service_.Attend(call, request, response));
      stream->Write(response);
      return absl::OkStatus();
    });
  }

  grpc::Status StreamedBenchmark(
      grpc::ServerContext* context,
      grpc::ServerSplitStreamer<v1::BenchmarkRequest, v1::BenchmarkResponse>* stream) override {
    return Serve("Benchmark", *context, [&](const Call& call) {
      v1::BenchmarkRequest request;
      if (!stream->Read(&request)) return Unreadable(call, "BenchmarkRequest");
      return service_.Benchmark(
          call, request, [&](const v1::BenchmarkResponse& result) { stream->Write(result); });
    });
  }

 private:
  // If the request was too large or the call is over, gRPC has told the client so already.
  static absl::Status Unreadable(const Call& call, const char* type) {
    QUIRE_RETURN_IF_ERROR(call.CheckWanted());
    return InvalidArgument("the message is not a quire.v1.%s", type);
  }

  grpc::Status Serve(const std::string& method, grpc::ServerContext& context,
                     const std::function<absl::Status(const Call&)>& handle) {
    Call call = {.peer = context.peer(),
                 .deadline = DeadlineOf(context),
                 .cancelled = [&] { return context.IsCancelled(); },
                 .cancel = [&] { context.TryCancel(); }};
    absl::Status status = Authenticate(context, call.tenant);
    if (status.ok()) {
      ++calls_;
      status = handle(call);
      --calls_;
    }
    service_.metrics().CountRequest(method, status.code());
    if (status.ok()) return grpc::Status::OK;
    LogFailure(method, call.peer, status);
    return {static_cast<grpc::StatusCode>(status.code()),
            std::string(status.message().substr(0, kMaxStatusBytes))};
  }

  static Clock::time_point DeadlineOf(const grpc::ServerContext& context) {
    const auto left = context.deadline() - std::chrono::system_clock::now();
    return left > std::chrono::years(1) ? Clock::time_point::max() : Clock::now() + left;
  }

  absl::Status Authenticate(const grpc::ServerContext& context, std::string& tenant) const {
    if (tokens_.empty()) {
      const auto peer = context.auth_context();
      if (peer != nullptr && peer->IsPeerAuthenticated()) {
        const std::vector<grpc::string_ref> names = peer->GetPeerIdentity();
        if (!names.empty()) tenant.assign(names.front().data(), names.front().size());
      }
      return absl::OkStatus();
    }
    const auto header = context.client_metadata().find("authorization");
    if (header == context.client_metadata().end()) {
      return absl::UnauthenticatedError("this server needs `authorization: Bearer TOKEN`");
    }
    std::optional<std::string> found =
        FindTenant(tokens_, {header->second.data(), header->second.size()});
    if (!found) return absl::UnauthenticatedError("the bearer token is not one of this server's");
    tenant = *std::move(found);
    return absl::OkStatus();
  }

  quire::Service& service_;
  const std::vector<Credential> tokens_;
  std::atomic<int> calls_ = 0;
};

std::shared_ptr<grpc::ServerCredentials> CredentialsFor(const ServerOptions& options) {
  if (options.certificate.empty()) return grpc::InsecureServerCredentials();
  grpc::SslServerCredentialsOptions tls(
      options.client_ca.empty() ? GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE
                                : GRPC_SSL_REQUEST_AND_REQUIRE_CLIENT_CERTIFICATE_AND_VERIFY);
  tls.pem_root_certs = options.client_ca;
  tls.pem_key_cert_pairs.push_back({options.key, options.certificate});
  return grpc::SslServerCredentials(tls);
}

void SetUpProcess() {
  grpc::reflection::InitProtoReflectionServerBuilderPlugin();
  // Debian builds Abseil with this debugging aid on, and gRPC then pays for it at every lock.
  absl::SetMutexDeadlockDetectionMode(absl::OnDeadlockCycle::kIgnore);
}

void ApplyLimits(const v1::Limits& limits, const ServerOptions& options,
                 grpc::ServerBuilder& builder) {
  builder.SetMaxReceiveMessageSize(static_cast<int>(limits.max_message_bytes()));
  // Each call in progress has a thread. gRPC refuses any call beyond these.
  const int64_t threads =
      int64_t{limits.max_sessions()} + limits.max_queued_calls() + kSpareThreads;
  builder.SetResourceQuota(grpc::ResourceQuota().SetMaxThreads(
      static_cast<int>(std::min<int64_t>(threads, std::numeric_limits<int>::max()))));
  // Otherwise a second server would quietly take half of this one's connections.
  builder.AddChannelArgument(GRPC_ARG_ALLOW_REUSEPORT, 0);

  const auto keepalive = static_cast<int>(options.keepalive.count());
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIME_MS, keepalive);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, keepalive);
  builder.AddChannelArgument(GRPC_ARG_KEEPALIVE_PERMIT_WITHOUT_CALLS, 1);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  builder.AddChannelArgument(GRPC_ARG_HTTP2_MIN_RECV_PING_INTERVAL_WITHOUT_DATA_MS,
                             static_cast<int>(kMinClientPingInterval.count()));
}

}  // namespace

absl::Status ValidateServerOptions(const ServerOptions& options) {
  if (options.certificate.empty() != options.key.empty() ||
      (options.certificate.empty() && !options.client_ca.empty())) {
    return InvalidArgument("TLS needs both --tls-cert and --tls-key");
  }
  const bool authenticates = !options.tokens.empty() || !options.client_ca.empty();
  if (!options.listen.IsLocal() && !authenticates && !options.allow_unauthenticated) {
    return absl::FailedPreconditionError(
        absl::StrCat("anyone who reaches ", options.listen.ToString(),
                     " could use the server and read cached prompts' keys; give --token-file or "
                     "--tls-client-ca, or accept that with --allow-unauthenticated"));
  }
  return absl::OkStatus();
}

void CaptureLibraryLogs() {
#if !defined(GRPC_CPP_VERSION_MINOR) || GRPC_CPP_VERSION_MINOR < 65
  gpr_set_log_function([](gpr_log_func_args* entry) {
    Log(entry->severity == GPR_LOG_SEVERITY_ERROR ? LogLevel::kWarning : LogLevel::kDebug, "grpc",
        {{"message", std::string(entry->message)}});
  });
#endif
#if GOOGLE_PROTOBUF_VERSION < 4022000
  google::protobuf::SetLogHandler(
      [](google::protobuf::LogLevel, const char*, int, const std::string& message) {
        Log(LogLevel::kWarning, "protobuf", {{"message", message}});
      });
#endif
}

struct Server::State {
  Service& service;
  Handlers handlers;
  Address address;
  Health health{service};
  std::unique_ptr<grpc::Server> server = nullptr;
};

absl::StatusOr<std::unique_ptr<Server>> Server::Start(Service& service,
                                                      const ServerOptions& options) {
  QUIRE_RETURN_IF_ERROR(ValidateServerOptions(options));
  static std::once_flag once;
  std::call_once(once, SetUpProcess);
  if (!options.listen.IsLocal() && options.certificate.empty()) {
    Log(LogLevel::kWarning, "without TLS, tokens and tensors cross the network in the clear");
  }

  auto state = absl::WrapUnique(new State{service, {service, options.tokens}, options.listen});
  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort(options.listen.ToString(), CredentialsFor(options), &port);
  builder.RegisterService(&state->handlers).RegisterService(&state->health);
  ApplyLimits(service.info().limits(), options, builder);
  state->server = builder.BuildAndStart();
  if (state->server == nullptr || port == 0) {
    return absl::UnavailableError(absl::StrCat(
        "cannot listen on ", options.listen.ToString(), "; check that the address is free here",
        options.key.empty() ? "" : ", and that the TLS files are PEM and belong together"));
  }
  if (state->address.port == 0) state->address.port = port;
  return absl::WrapUnique(new Server(std::move(state)));
}

Server::Server(std::unique_ptr<State> state) : state_(std::move(state)) {}

Server::~Server() { Stop({}); }

const Address& Server::address() const { return state_->address; }

void Server::Stop(std::chrono::milliseconds grace, const std::function<bool()>& hurry) {
  if (state_->server == nullptr) return;
  state_->service.Drain();
  // gRPC's own graceful shutdown would stop answering health checks, and would wait for idle
  // connections as well as for calls.
  const Clock::time_point end = Clock::now() + grace;
  while (!state_->handlers.idle() && Clock::now() < end && !(hurry && hurry())) {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  state_->server->Shutdown(std::chrono::system_clock::now() + std::min(grace, kFlushTime));
  state_->server.reset();
}

}  // namespace quire
