#include "server/server.h"

#include <google/protobuf/stubs/common.h>
#include <grpc/support/log.h>
#include <grpcpp/ext/proto_server_reflection_plugin.h>
#include <grpcpp/grpcpp.h>
#include <grpcpp/support/method_handler.h>
#include <grpcpp/support/proto_buffer_reader.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <limits>
#include <mutex>
#include <optional>
#include <thread>
#include <utility>

#include "absl/memory/memory.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/synchronization/mutex.h"
#include "server/health.h"
#include "server/log.h"
#include "server/unix_socket.h"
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

bool Authenticates(const ServerOptions& options) {
  return !options.tokens.empty() || !options.client_ca.empty();
}

// Requests stay bytes here, so that the service can weigh them before they are decoded.
using RawStream = grpc::ServerReaderWriter<google::protobuf::Message, grpc::ByteBuffer>;

class GrpcMessage final : public EncodedMessage {
 public:
  size_t size() const override { return bytes.Length(); }
  std::unique_ptr<google::protobuf::io::ZeroCopyInputStream> Open() override {
    return std::make_unique<grpc::ProtoBufferReader>(&bytes);
  }

  grpc::ByteBuffer bytes;
};

class GrpcTransport final : public Transport {
 public:
  GrpcTransport(grpc::ServerContext& context, RawStream& stream)
      : context_(context), stream_(stream) {}

  void Accept() override {
    context_.AddInitialMetadata(kSessionAcceptedHeader, "1");
    stream_.SendInitialMetadata();
  }

  std::unique_ptr<EncodedMessage> Read() override {
    auto message = std::make_unique<GrpcMessage>();
    if (!stream_.Read(&message->bytes)) return nullptr;
    return message;
  }

  bool Write(const google::protobuf::Message& response) override { return stream_.Write(response); }

 private:
  grpc::ServerContext& context_;
  RawStream& stream_;
};

std::optional<std::string> HeaderOf(const grpc::ServerContext& context, const char* name) {
  const auto found = context.client_metadata().find(name);
  if (found == context.client_metadata().end()) return std::nullopt;
  return std::string(found->second.data(), found->second.size());
}

// On the wire every kind of call is a stream. Served as one, a call is read only once its caller is
// known and there is memory for it, where generated handlers would have decoded it already.
class Handlers final : public grpc::Service {
 public:
  Handlers(quire::Service& service, const ServerOptions& options)
      : service_(service), tokens_(options.tokens), authenticates_(Authenticates(options)) {
    Offer("GetInfo", [this](const Call&, Transport& transport) {
      transport.Write(service_.info());
      return absl::OkStatus();
    });
    Offer("GetStats", [this](const Call&, Transport& transport) {
      transport.Write(service_.GetStats());
      return absl::OkStatus();
    });
    Offer("Session", std::bind_front(&quire::Service::RunSession, &service));
    Offer("Attend", std::bind_front(&quire::Service::Attend, &service));
    Offer("Benchmark", std::bind_front(&quire::Service::Benchmark, &service));
  }

  bool idle() const { return calls_ == 0; }

 private:
  using Handler = std::function<absl::Status(const Call&, Transport&)>;

  // Registers a method as generated code does.
  void Offer(const char* method, Handler handle) {
    const auto serve = [method, handle = std::move(handle)](
                           Handlers* self, grpc::ServerContext* context, RawStream* stream) {
      GrpcTransport transport(*context, *stream);
      return self->Serve(method, *context,
                         [&](const Call& call) { return handle(call, transport); });
    };
    AddMethod(new grpc::internal::RpcServiceMethod(
        paths_.emplace_back(absl::StrCat("/", kServiceName, "/", method)).c_str(),
        grpc::internal::RpcMethod::BIDI_STREAMING,
        new grpc::internal::BidiStreamingHandler<Handlers, grpc::ByteBuffer,
                                                 google::protobuf::Message>(serve, this)));
  }

  grpc::Status Serve(const std::string& method, grpc::ServerContext& context,
                     const std::function<absl::Status(const Call&)>& handle) {
    Call call = {.sole_tenant = !authenticates_,
                 .peer = context.peer(),
                 .deadline = DeadlineOf(context),
                 .cancelled = [&] { return context.IsCancelled(); },
                 .cancel = [&] { context.TryCancel(); }};
    absl::Status status = Authenticate(context, call.tenant);
    status.Update(ReadRequestBytes(context, call));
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

  static absl::Status ReadRequestBytes(const grpc::ServerContext& context, Call& call) {
    const std::optional<std::string> header = HeaderOf(context, kRequestBytesHeader);
    if (!header || absl::SimpleAtoi(*header, &call.request_bytes.emplace()))
      return absl::OkStatus();
    return InvalidArgument("the header %s must be a number of bytes", kRequestBytesHeader);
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
    const std::optional<std::string> header = HeaderOf(context, "authorization");
    if (!header) {
      return absl::UnauthenticatedError("this server needs `authorization: Bearer TOKEN`");
    }
    std::optional<std::string> found = FindTenant(tokens_, *header);
    if (!found) return absl::UnauthenticatedError("the bearer token is not one of this server's");
    tenant = *std::move(found);
    return absl::OkStatus();
  }

  quire::Service& service_;
  const std::vector<Credential> tokens_;
  const bool authenticates_;
  std::deque<std::string> paths_;  // gRPC keeps pointers to them.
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
  grpc::ResourceQuota quota;
  quota.SetMaxThreads(
      static_cast<int>(std::min<int64_t>(threads, std::numeric_limits<int>::max())));
  // The last resort, for bytes that nobody announced: past this, gRPC ends streams.
  quota.Resize(MessageMemory::TransportBytes(limits));
  builder.SetResourceQuota(quota);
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
  if (!options.listen.IsLocal() && !Authenticates(options) && !options.allow_unauthenticated) {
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

  auto state = absl::WrapUnique(new State{service, {service, options}, options.listen});
  grpc::ServerBuilder builder;
  int port = 0;
  builder.AddListeningPort(options.listen.ToString(), CredentialsFor(options), &port);
  builder.RegisterService(&state->handlers);
  state->health.Register(builder);
  ApplyLimits(service.info().limits(), options, builder);
  QUIRE_ASSIGN_OR_RETURN(const auto claim, UnixSocketClaim::Take(options.listen));
  state->server = builder.BuildAndStart();
  if (state->server == nullptr || port == 0) {
    return absl::UnavailableError(absl::StrCat(
        "cannot listen on ", options.listen.ToString(), "; check that the address is free here",
        options.key.empty() ? "" : ", and that the TLS files are PEM and belong together"));
  }
  state->health.Start();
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
  state_->health.Stop();
  state_->server.reset();
}

}  // namespace quire
