#include "server/health.h"

#include <chrono>
#include <thread>

#include "absl/cleanup/cleanup.h"

namespace quire {
namespace {

// Each takes a thread, and needs no token.
constexpr int kMaxWatchers = 32;
constexpr std::chrono::milliseconds kWatchInterval(50);

}  // namespace

Health::Response::ServingStatus Health::StatusOf(const Request& request) const {
  if (!request.service().empty() && request.service() != "quire.v1.AttentionService") {
    return Response::SERVICE_UNKNOWN;
  }
  return service_.Serving() ? Response::SERVING : Response::NOT_SERVING;
}

grpc::Status Health::Check(grpc::ServerContext* /*context*/, const Request* request,
                           Response* response) {
  response->set_status(StatusOf(*request));
  if (response->status() != Response::SERVICE_UNKNOWN) return grpc::Status::OK;
  return {grpc::StatusCode::NOT_FOUND, "service must be empty or quire.v1.AttentionService"};
}

grpc::Status Health::Watch(grpc::ServerContext* context, const Request* request,
                           grpc::ServerWriter<Response>* stream) {
  const absl::Cleanup leave = [this] { --watchers_; };
  if (++watchers_ > kMaxWatchers) {
    return {grpc::StatusCode::RESOURCE_EXHAUSTED, "too many clients are watching; use Check"};
  }
  for (Response last; !context->IsCancelled(); std::this_thread::sleep_for(kWatchInterval)) {
    const Response::ServingStatus status = StatusOf(*request);
    if (status == last.status()) continue;
    last.set_status(status);
    stream->Write(last);
    if (status == Response::NOT_SERVING) break;  // A server never serves again.
  }
  return grpc::Status::OK;
}

}  // namespace quire
