// Reads text as editors and spreadsheets save it, and writes results without losing old ones.

#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "util/printable.h"  // IWYU pragma: export

namespace quire {

// Reads a file or pipe of any size as UTF-8, with "\n" line ends and no byte order mark. The file
// may be UTF-16 of either byte order, UTF-8 or Latin-1. "\r\n" and "\r" both end a line, so line
// numbers are those that an editor shows. Errors do not name the file, except those of Open.
class TextStream {
 public:
  static absl::StatusOr<std::unique_ptr<TextStream>> Open(const std::string& path);
  // `bytes` outlive the stream.
  static std::unique_ptr<TextStream> Over(std::string_view bytes);

  virtual ~TextStream() = default;

  // The next piece, which ends between two characters. Empty at the end.
  virtual absl::StatusOr<std::string> Read() = 0;
  // Of the file, so far.
  virtual size_t bytes_read() const = 0;
};

// All that a TextStream gives for `bytes`.
absl::StatusOr<std::string> DecodeText(std::string_view bytes);

// DecodeText of a file or pipe. Errors name `path`; more than `max_bytes` is ResourceExhausted.
absl::StatusOr<std::string> ReadTextFile(const std::string& path, size_t max_bytes = 1 << 30);

// OK if WriteTextFile could write `path` now. Changes nothing, so a long run can ask first.
absl::Status CheckWritable(const std::string& path);

// Writes `text` to `path`, or to standard output if that is "-". A failure leaves an existing
// regular file as it was.
absl::Status WriteTextFile(const std::string& path, std::string_view text);

}  // namespace quire
