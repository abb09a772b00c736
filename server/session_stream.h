// Joins a session to its stream of messages.

#pragma once

#include <cstdint>

#include "quire/v1/attention.pb.h"
#include "server/call.h"
#include "server/session.h"
#include "server/watchdog.h"

namespace quire {

// One thread may read while another writes.
class SessionTransport {
 public:
  enum class Received : uint8_t { kRequest, kUndecodable, kEnd };

  virtual ~SessionTransport() = default;

  // Tells the client that it has a session. Comes before any other call.
  virtual void Accept() = 0;
  virtual Received Read(v1::SessionRequest& request) = 0;
  // False once the client has gone.
  virtual bool Write(const v1::SessionResponse& response) = 0;
};

// Answers requests in order until the stream ends. When it returns, the session holds nothing.
//
// A response that is ready at once is written by the calling thread. Those that wait for a GPU go
// to a second thread, so that the next request's copies and kernels are enqueued meanwhile.
void ServeSession(const SessionContext& context, Watchdog& watchdog, const Call& call,
                  SessionTransport& transport);

}  // namespace quire
