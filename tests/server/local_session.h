// A session with a Service in this process, without gRPC.

#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "client/client_session.h"
#include "server/service.h"

namespace quire {

// The service's side runs on a thread of its own. Its writes block while `window` responses are
// uncollected, as they do once a connection's buffers are full.
absl::StatusOr<std::unique_ptr<ClientSession>> OpenLocalSession(Service& service,
                                                                const std::string& tenant = {},
                                                                size_t window = 1 << 20);

}  // namespace quire
