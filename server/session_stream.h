// Joins a session to its stream of messages.

#pragma once

#include "server/call.h"
#include "server/exchange.h"
#include "server/session.h"
#include "server/watchdog.h"

namespace quire {

// Answers requests in order until the stream ends. When it returns, the session holds nothing.
//
// A response that is ready at once is written by the calling thread. Those that wait for a GPU go
// to a second thread, so that the next request's copies and kernels are enqueued meanwhile.
void ServeSession(const SessionContext& context, Watchdog& watchdog, const Call& call,
                  Transport& transport);

}  // namespace quire
