// Keeps a server off a Unix socket that is in use. gRPC would unlink it and bind its own.

#pragma once

#include <memory>

#include "absl/status/statusor.h"
#include "proto/address.h"

namespace quire {

// Hold it until the server listens, so that of two that start at once, the second sees the first.
class UnixSocketClaim {
 public:
  // Unavailable if some process listens at `address`. A socket that was left behind may be taken.
  // Null for a TCP address, which bind itself refuses.
  static absl::StatusOr<std::unique_ptr<UnixSocketClaim>> Take(const Address& address);

  UnixSocketClaim(const UnixSocketClaim&) = delete;
  UnixSocketClaim& operator=(const UnixSocketClaim&) = delete;
  ~UnixSocketClaim();

 private:
  explicit UnixSocketClaim(int folder) : folder_(folder) {}

  const int folder_;  // The lock is on the socket's folder, which leaves no file behind.
};

}  // namespace quire
