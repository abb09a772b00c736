// Seeded clients that time out, cancel, go silent and vanish, among correct steps.

#pragma once

#include <chrono>
#include <functional>
#include <memory>

#include "absl/status/statusor.h"
#include "client/client_session.h"
#include "server/service.h"

namespace quire {

struct Connector {
  std::function<absl::StatusOr<std::unique_ptr<ClientSession>>()> open_session;
  std::function<absl::Status(const v1::AttendRequest&, std::chrono::milliseconds deadline)> attend;
};

// A cache, a queue and a step timeout so small that the clients run into all of them.
ServiceOptions CrowdedOptions();

// A kernel hook that is slow enough for deadlines of a few milliseconds to pass in the queue.
absl::Status SlowKernel();

// Runs 8 clients for 250 turns each. Expects no wrong row, no status that the protocol does not
// allow, and nothing left in `service`, which has CrowdedOptions.
void RunUnrulyClients(Service& service, const Connector& connector);

}  // namespace quire
