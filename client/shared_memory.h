// Memory that a client shares with a server on the same host.

#pragma once

#include <cstddef>
#include <cstdint>

#include "absl/status/statusor.h"
#include "client/client_session.h"
#include "quire/device.h"

namespace quire {

// Maps `bytes` of zeroed shared memory and registers it with `session` as `region`. The object's
// name is random and is unlinked before this returns, so nobody else can register it and no crash
// leaves it behind. ResourceExhausted if /dev/shm has too little room.
absl::StatusOr<Buffer> CreateSharedRegion(ClientSession& session, uint64_t region, size_t bytes);

}  // namespace quire
