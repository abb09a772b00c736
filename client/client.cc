// All of the client that touches gRPC.

#include "client/client.h"

#include <grpcpp/client_context.h>
#include <grpcpp/completion_queue.h>
#include <grpcpp/create_channel.h>
#include <grpcpp/security/credentials.h>

#include <deque>
#include <map>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "grpc/health/v1/health.grpc.pb.h"
#include "proto/address.h"
#include "proto/convert.h"
#include "quire/v1/attention.grpc.pb.h"
#include "util/errors.h"
#include "util/printable.h"
#include "util/status_macros.h"

namespace quire {
namespace {

constexpr int kKeepaliveMs = 30'000;

using Deadline = std::chrono::system_clock::time_point;

// What a client and its sessions share.
struct Connection {
  ClientOptions options;
  std::shared_ptr<grpc::Channel> channel;
  std::unique_ptr<v1::AttentionService::Stub> stub;
  v1::GetInfoResponse info = {};

  // Authorize, for a call with one request.
  absl::Status Announce(const google::protobuf::Message& request,
                        grpc::ClientContext& context) const {
    QUIRE_RETURN_IF_ERROR(CheckSize(request));
    Authorize(context);
    context.AddMetadata(kRequestBytesHeader, absl::StrCat(request.ByteSizeLong()));
    return absl::OkStatus();
  }

  void Authorize(grpc::ClientContext& context) const {
    if (!options.token.empty()) context.AddMetadata("authorization", "Bearer " + options.token);
  }

  Deadline deadline() const { return std::chrono::system_clock::now() + options.timeout; }

  absl::Status CheckSize(const google::protobuf::Message& request) const {
    const int64_t limit = info.limits().max_message_bytes();
    const auto bytes = static_cast<int64_t>(request.ByteSizeLong());
    if (limit == 0 || bytes <= limit) return absl::OkStatus();
    return absl::ResourceExhaustedError(absl::StrFormat(
        "the request has %d bytes, but the server's max_message_bytes is %d; send fewer tokens",
        bytes, limit));
  }
};

absl::Status FromGrpc(const grpc::Status& status) {
  return {static_cast<absl::StatusCode>(status.error_code()), status.error_message()};
}

// Whichever call is waiting also reads. So a session needs no thread, and a write cannot deadlock
// with a server that is itself waiting to write.
class GrpcSession final : public ClientSession {
 public:
  explicit GrpcSession(std::shared_ptr<const Connection> connection)
      : connection_(std::move(connection)) {
    connection_->Authorize(context_);
    stream_ = connection_->stub->PrepareAsyncSession(&context_, &queue_);
  }

  ~GrpcSession() override {
    Cancel();
    End().IgnoreError();
    queue_.Shutdown();
    void* tag = nullptr;
    for (bool ok = false; queue_.Next(&tag, &ok);) {
    }
  }

  absl::Status Open() {
    const Deadline deadline = connection_->deadline();
    stream_->StartCall(Begin(control_));
    bool in_time = Await(control_, deadline);
    if (control_.ok) {
      stream_->ReadInitialMetadata(Begin(control_));
      in_time = Await(control_, deadline) && in_time;
    }
    if (!in_time) return absl::DeadlineExceededError("the server did not answer for a session");
    if (!control_.ok || context_.GetServerInitialMetadata().count(kSessionAcceptedHeader) == 0) {
      return End();
    }
    readable_ = true;
    return absl::OkStatus();
  }

  Ticket Send(v1::SessionRequest request) override {
    const Ticket ticket{++last_id_};
    request.set_id(last_id_);
    absl::Status status = stream_status_;
    status.Update(connection_->CheckSize(request));
    if (!status.ok()) {
      results_.emplace(ticket, std::move(status));
      return ticket;
    }
    const int64_t unreserved = connection_->info.limits().max_unreserved_bytes();
    if (unreserved > 0 && request.GetCachedSize() > unreserved) {
      v1::SessionRequest reserve;
      reserve.mutable_reserve()->set_bytes(request.GetCachedSize());
      Write(reserve, kNobody);
    }
    Write(request, ticket);
    return ticket;
  }

  absl::StatusOr<v1::SessionResponse> Wait(Ticket ticket) override {
    while (!results_.contains(ticket) && !unanswered_.empty() && unanswered_.front() <= ticket) {
      Receive();
    }
    auto result = results_.extract(ticket);
    if (result.empty()) {
      return absl::FailedPreconditionError("the ticket was collected already, or never issued");
    }
    return std::move(result.mapped());
  }

  absl::Status WaitAll() override {
    while (!unanswered_.empty()) Receive();
    absl::Status status;
    for (const auto& [ticket, result] : results_) status.Update(result.status());
    results_.clear();
    return status;
  }

  absl::Status stream_status() const override { return stream_status_; }

  absl::Status Close() override {
    if (!stream_status_.ok()) return closed_ ? absl::OkStatus() : stream_status_;
    stream_->WritesDone(Begin(control_));
    Await(control_);
    closed_ = Finish().ok();
    return closed_ ? absl::OkStatus() : stream_status_;
  }

  void Cancel() override { context_.TryCancel(); }

 private:
  struct Operation {
    bool pending = false;
    bool ok = false;
  };

  // Stands for a response that is dropped.
  static constexpr Ticket kNobody = {};

  void Write(const v1::SessionRequest& request, Ticket ticket) {
    if (!stream_status_.ok()) {
      Keep(ticket, stream_status_);
      return;
    }
    unanswered_.push_back(ticket);
    stream_->Write(request, Begin(control_));
    Await(control_);
    if (!control_.ok) End().IgnoreError();
  }

  void Keep(Ticket ticket, absl::StatusOr<v1::SessionResponse> result) {
    if (ticket != kNobody) results_.emplace(ticket, std::move(result));
  }

  static void* Begin(Operation& operation) {
    operation.pending = true;
    return &operation;
  }

  // Handles one completion. False if the deadline came first.
  bool Poll(Deadline deadline = Deadline::max()) {
    // No sooner, because gRPC sends a packet for a read, which must not get ahead of a request.
    if (readable_ && !read_.pending) stream_->Read(&incoming_, Begin(read_));
    void* tag = nullptr;
    bool ok = false;
    if (queue_.AsyncNext(&tag, &ok, deadline) != grpc::CompletionQueue::GOT_EVENT) return false;
    *static_cast<Operation*>(tag) = {.pending = false, .ok = ok};
    if (tag == &read_) {
      readable_ = ok;
      if (ok) Store(std::move(incoming_));
    }
    return true;
  }

  // False if the deadline passed, in which case the stream has been cancelled.
  bool Await(const Operation& operation, Deadline deadline = Deadline::max()) {
    bool in_time = true;
    while (operation.pending) {
      if (Poll(in_time ? deadline : Deadline::max())) continue;
      in_time = false;
      Cancel();
    }
    return in_time;
  }

  void Receive() {
    if (readable_) Poll();
    if (!readable_) End().IgnoreError();
  }

  // Responses come in order, so the oldest unanswered request is the one answered.
  void Store(v1::SessionResponse response) {
    if (unanswered_.empty()) return;
    if (response.code() == 0) {
      Keep(unanswered_.front(), std::move(response));
    } else {
      Keep(unanswered_.front(), StatusOf(response));
    }
    unanswered_.pop_front();
  }

  // Takes the remaining responses and the call's status, and fails what was never answered.
  absl::Status Finish() {
    while (readable_) Poll();
    grpc::Status status;
    stream_->Finish(&status, Begin(control_));
    Await(control_);
    stream_status_ =
        status.ok() ? absl::FailedPreconditionError("the session is closed") : FromGrpc(status);
    for (const Ticket ticket : unanswered_) Keep(ticket, stream_status_);
    unanswered_.clear();
    return FromGrpc(status);
  }

  // Why the stream has ended.
  absl::Status End() {
    if (stream_status_.ok()) Finish().IgnoreError();
    return stream_status_;
  }

  const std::shared_ptr<const Connection> connection_;
  grpc::CompletionQueue queue_;
  grpc::ClientContext context_;
  std::unique_ptr<grpc::ClientAsyncReaderWriter<v1::SessionRequest, v1::SessionResponse>> stream_;
  bool readable_ = false;  // More responses may come.
  Operation read_;
  Operation control_;  // Any other. It is never left pending.
  v1::SessionResponse incoming_;

  uint64_t last_id_ = 0;
  std::deque<Ticket> unanswered_;
  std::map<Ticket, absl::StatusOr<v1::SessionResponse>> results_;
  absl::Status stream_status_;
  bool closed_ = false;
};

template <typename Response, typename Request, typename Method>
absl::StatusOr<Response> CallUnary(const Connection& connection, Method method,
                                   const Request& request,
                                   std::optional<std::chrono::milliseconds> timeout = {}) {
  grpc::ClientContext context;
  QUIRE_RETURN_IF_ERROR(connection.Announce(request, context));
  context.set_deadline(timeout ? std::chrono::system_clock::now() + *timeout
                               : connection.deadline());
  Response response;
  QUIRE_RETURN_IF_ERROR(FromGrpc((*connection.stub.*method)(&context, request, &response)));
  return response;
}

class GrpcClient final : public Client {
 public:
  GrpcClient(std::shared_ptr<const Connection> connection, ModelShape model)
      : connection_(std::move(connection)), model_(std::move(model)) {}

  const v1::GetInfoResponse& info() const override { return connection_->info; }
  const ModelShape& model() const override { return model_; }

  absl::StatusOr<v1::GetStatsResponse> GetStats() override {
    return CallUnary<v1::GetStatsResponse>(*connection_, &v1::AttentionService::Stub::GetStats,
                                           v1::GetStatsRequest());
  }

  absl::Status CheckHealth() override {
    using Response = grpc::health::v1::HealthCheckResponse;
    grpc::ClientContext context;
    context.set_deadline(connection_->deadline());
    Response response;
    QUIRE_RETURN_IF_ERROR(FromGrpc(
        grpc::health::v1::Health::NewStub(connection_->channel)->Check(&context, {}, &response)));
    if (response.status() == Response::SERVING) return absl::OkStatus();
    return absl::UnavailableError(
        absl::StrCat("the server is ", Response::ServingStatus_Name(response.status())));
  }

  absl::StatusOr<std::unique_ptr<ClientSession>> OpenSession() override {
    auto session = std::make_unique<GrpcSession>(connection_);
    QUIRE_RETURN_IF_ERROR(session->Open());
    return session;
  }

  absl::StatusOr<v1::AttendResponse> Attend(
      const v1::AttendRequest& request, std::optional<std::chrono::milliseconds> timeout) override {
    return CallUnary<v1::AttendResponse>(*connection_, &v1::AttentionService::Stub::Attend, request,
                                         timeout);
  }

  absl::Status Benchmark(
      const v1::BenchmarkRequest& request,
      const std::function<bool(const v1::BenchmarkResponse&)>& on_result) override {
    grpc::ClientContext context;
    QUIRE_RETURN_IF_ERROR(connection_->Announce(request, context));
    const auto stream = connection_->stub->Benchmark(&context, request);
    bool wanted = true;
    for (v1::BenchmarkResponse result; stream->Read(&result);) {
      wanted = wanted && on_result(result);
      if (!wanted) context.TryCancel();
    }
    return FromGrpc(stream->Finish());
  }

 private:
  const std::shared_ptr<const Connection> connection_;
  const ModelShape model_;
};

absl::StatusOr<std::shared_ptr<grpc::Channel>> OpenChannel(const ClientOptions& options) {
  QUIRE_ASSIGN_OR_RETURN(const Address address, Address::Parse(options.target));
  if (options.certificate.empty() != options.key.empty() ||
      (options.ca.empty() && !options.key.empty())) {
    return InvalidArgument("mutual TLS needs all of --tls-ca, --tls-cert and --tls-key");
  }
  for (const char c : options.token) {
    if (c <= ' ' || c > '~') return InvalidArgument("the token has a space or is not ASCII");
  }
  grpc::ChannelArguments arguments;
  arguments.SetMaxReceiveMessageSize(-1);                   // The server bounds its responses.
  arguments.SetInt(GRPC_ARG_USE_LOCAL_SUBCHANNEL_POOL, 1);  // A connection of its own.
  arguments.SetInt(GRPC_ARG_ENABLE_RETRIES, 0);             // They would buffer every request.
  arguments.SetInt(GRPC_ARG_ENABLE_HTTP_PROXY, address.IsLocal() ? 0 : 1);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIME_MS, kKeepaliveMs);
  arguments.SetInt(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, kKeepaliveMs);
  arguments.SetInt(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0);
  return grpc::CreateCustomChannel(
      address.ToString(),
      options.ca.empty() ? grpc::InsecureChannelCredentials()
                         : grpc::SslCredentials({options.ca, options.key, options.certificate}),
      arguments);
}

}  // namespace

std::string Client::commit() const {
  const size_t plus = info().version().find('+');
  return plus == std::string::npos ? "unknown" : info().version().substr(plus + 1);
}

absl::StatusOr<std::unique_ptr<Client>> Client::Connect(const ClientOptions& options) {
  QUIRE_ASSIGN_OR_RETURN(const auto channel, OpenChannel(options));
  auto connection = std::make_shared<Connection>(
      Connection{options, channel, v1::AttentionService::NewStub(channel)});
  absl::StatusOr<v1::GetInfoResponse> info = CallUnary<v1::GetInfoResponse>(
      *connection, &v1::AttentionService::Stub::GetInfo, v1::GetInfoRequest());
  if (!info.ok()) {
    const bool unreachable = absl::IsUnavailable(info.status());
    return absl::Status(
        info.status().code(),
        absl::StrCat(
            "cannot connect to ", Printable(options.target), ": ",
            Printable(std::string(info.status().message())),
            unreachable ? "; check that it is running, and that both ends agree on TLS" : ""));
  }
  connection->info = *std::move(info);
  QUIRE_ASSIGN_OR_RETURN(ModelShape model, FromProto(connection->info.model()));
  return std::make_unique<GrpcClient>(std::move(connection), std::move(model));
}

}  // namespace quire
