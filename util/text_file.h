// Reads text as editors and spreadsheets save it, and writes results without losing old ones.

#pragma once

#include <cstddef>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"

namespace quire {

// Returns `bytes` as UTF-8 with "\n" line ends and no byte order mark. UTF-16 of either byte order
// is recognised with or without its mark, and "\r\n" and "\r" both end a line, so line numbers
// are those that an editor shows. Bytes that are not UTF-8 are read as Latin-1.
absl::StatusOr<std::string> DecodeText(std::string_view bytes);

// DecodeText of a file or pipe. Errors name `path`; more than `max_bytes` is ResourceExhausted.
absl::StatusOr<std::string> ReadTextFile(const std::string& path, size_t max_bytes = 1 << 30);

// OK if WriteTextFile could write `path` now. Changes nothing, so a long run can ask first.
absl::Status CheckWritable(const std::string& path);

// Writes `text` to `path`, or to standard output if that is "-". A failure leaves an existing
// regular file as it was.
absl::Status WriteTextFile(const std::string& path, std::string_view text);

// `text` with control characters escaped, so that it cannot move a terminal's cursor or forge a
// line of a log.
std::string Printable(std::string_view text);

}  // namespace quire
