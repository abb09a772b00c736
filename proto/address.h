// Where a server listens, and the other facts of a connection that both ends agree on.

#pragma once

#include <string>
#include <string_view>

#include "absl/status/statusor.h"

namespace quire {

inline constexpr char kServiceName[] = "quire.v1.AttentionService";
// The response header with which a server accepts a session.
inline constexpr char kSessionAcceptedHeader[] = "quire-session";
// The request header with which a client says how large a call's one request is.
inline constexpr char kRequestBytesHeader[] = "quire-request-bytes";

// HOST:PORT, [IPV6]:PORT or unix:PATH.
struct Address {
  std::string host;  // With its brackets. For a Unix socket, the whole address.
  int port = -1;     // -1 for a Unix socket.

  static absl::StatusOr<Address> Parse(std::string_view text);

  // Whether only this machine can reach it. No name is looked up, so of names only `localhost` is.
  bool IsLocal() const;

  std::string ToString() const;
};

}  // namespace quire
