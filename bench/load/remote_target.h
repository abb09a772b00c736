// The transports that reach a server.

#pragma once

#include <cstdint>
#include <memory>

#include "absl/status/statusor.h"
#include "bench/load/target.h"

namespace quire {
struct ClientOptions;
}  // namespace quire

namespace quire::load {

// Where tensors travel: in the messages, or in a region that both ends map.
enum class Transport : uint8_t { kInline, kSharedMemory, kCudaIpc };

// Each Connection is one session. FailedPrecondition if the server does not offer `transport`.
absl::StatusOr<std::unique_ptr<Target>> OpenRemoteTarget(const ClientOptions& options,
                                                         Transport transport);

}  // namespace quire::load
