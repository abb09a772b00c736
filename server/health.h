// gRPC's standard health checks, answered from the state of a Service.

#pragma once

#include <atomic>

#include "grpc/health/v1/health.grpc.pb.h"
#include "server/service.h"

namespace quire {

// gRPC's own implementation starts threads that poll every connection, and each request that one of
// them receives must then be handed over to its session's thread.
class Health final : public grpc::health::v1::Health::Service {
 public:
  using Request = grpc::health::v1::HealthCheckRequest;
  using Response = grpc::health::v1::HealthCheckResponse;

  explicit Health(const quire::Service& service) : service_(service) {}

  grpc::Status Check(grpc::ServerContext* context, const Request* request,
                     Response* response) override;
  grpc::Status Watch(grpc::ServerContext* context, const Request* request,
                     grpc::ServerWriter<Response>* stream) override;

 private:
  Response::ServingStatus StatusOf(const Request& request) const;

  const quire::Service& service_;
  std::atomic<int> watchers_ = 0;
};

}  // namespace quire
