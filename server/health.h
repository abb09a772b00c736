// gRPC's standard health checks, answered from the state of a Service.

#pragma once

#include <grpcpp/server_builder.h>

#include <atomic>
#include <list>
#include <memory>
#include <thread>

#include "grpc/health/v1/health.grpc.pb.h"
#include "server/service.h"

namespace quire {

// gRPC's own implementation starts threads that poll every connection, and each request that one of
// them receives must then be handed over to its session's thread. Here one thread serves all who
// watch, and it sleeps rather than polls.
class Health final
    : public grpc::health::v1::Health::WithAsyncMethod_Watch<grpc::health::v1::Health::Service> {
 public:
  using Request = grpc::health::v1::HealthCheckRequest;
  using Response = grpc::health::v1::HealthCheckResponse;

  explicit Health(const quire::Service& service);
  ~Health() override;

  void Register(grpc::ServerBuilder& builder);
  void Start();  // Once the server has been built.
  void Stop();   // Once it has shut down, and before it is destroyed.

  grpc::Status Check(grpc::ServerContext* context, const Request* request,
                     Response* response) override;

 private:
  struct Watcher;

  Response::ServingStatus StatusOf(const Request& request) const;
  void ServeWatchers();
  void AwaitWatcher();
  void Inform(Watcher& watcher) const;

  const quire::Service& service_;
  std::unique_ptr<grpc::ServerCompletionQueue> queue_;
  std::list<Watcher> watchers_;  // The last is the one that has yet to come.
  std::atomic<bool> stopping_ = false;
  std::thread thread_;
};

}  // namespace quire
