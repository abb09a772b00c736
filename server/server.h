// Offers a Service over gRPC, with health checks and reflection.

#pragma once

#include <chrono>
#include <functional>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "proto/address.h"
#include "server/service.h"
#include "server/tokens.h"

namespace quire {

struct ServerOptions {
  Address listen = {.host = "127.0.0.1", .port = 0};
  // PEM text. The first two turn on TLS. With the third, a client needs a certificate that it has
  // signed and, unless there are tokens, the certificate's first name is its tenant.
  std::string certificate = {};
  std::string key = {};
  std::string client_ca = {};
  std::vector<Credential> tokens = {};
  // Lets a server with neither tokens nor client_ca listen beyond loopback.
  bool allow_unauthenticated = false;
  // A connection that has been quiet for this long is pinged, and is closed if that gets no answer
  // in as long again.
  std::chrono::milliseconds keepalive = std::chrono::seconds(30);
};

// What Server::Start would refuse, for those who would rather know before allocating a cache.
absl::Status ValidateServerOptions(const ServerOptions& options);

// Sends the messages of gRPC and Protobuf to the server's log, so that a JSON log holds nothing but
// JSON. Those of gRPC 1.65, Protobuf 22 and later go through Abseil instead, and are left alone.
void CaptureLibraryLogs();

class Server {
 public:
  // `service` outlives the server.
  static absl::StatusOr<std::unique_ptr<Server>> Start(Service& service,
                                                       const ServerOptions& options);
  ~Server();  // Stops with no grace.

  // With the port that it got.
  const Address& address() const;

  // Reports NOT_SERVING and drains the service. Calls that have not ended when `grace` has passed,
  // or once `hurry` returns true, are cancelled. Returns when none is left.
  void Stop(std::chrono::milliseconds grace, const std::function<bool()>& hurry = {});

 private:
  struct State;
  explicit Server(std::unique_ptr<State> state);

  const std::unique_ptr<State> state_;
};

}  // namespace quire
