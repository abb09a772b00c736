// Takes a sequence out of a server, or puts one in, with a few pieces in flight at a time.

#pragma once

#include <cstdint>
#include <functional>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "client/client_session.h"

namespace quire {

inline constexpr int64_t kImportPieceBytes = 512 << 10;

// Gives each piece of the export to `sink`, whose failure ends it.
absl::Status ExportSequence(ClientSession& session, uint64_t sequence,
                            const std::function<absl::Status(std::string_view)>& sink);

// Starts `sequence` from the bytes that `source` returns, until it returns none. They stay valid
// until its next call. Returns the sequence's length. A failure leaves nothing in the server.
// `max_message_bytes` is the server's.
absl::StatusOr<int32_t> ImportSequence(
    ClientSession& session, uint64_t sequence, int64_t max_message_bytes,
    const std::function<absl::StatusOr<std::string_view>()>& source);

}  // namespace quire
