// Makes users' text safe to show.

#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>

#include "absl/strings/str_format.h"

namespace quire {

// `text` with control characters escaped, so that it cannot move a terminal's cursor or forge a
// line of a log.
inline std::string Printable(std::string_view text) {
  std::string printable;
  for (const uint8_t byte : text) {
    if (byte < 0x20 || byte == 0x7F) {
      absl::StrAppendFormat(&printable, "\\x%02x", byte);
    } else {
      printable += static_cast<char>(byte);
    }
  }
  return printable;
}

// The start of `value`, printable and in quotes. It is cut between characters.
inline std::string Quote(std::string_view value) {
  size_t length = 48;
  while (length > 0 && length < value.size() && (value[length] & 0xC0) == 0x80) --length;
  return "\"" + Printable(value.substr(0, length)) + (value.size() > length ? "...\"" : "\"");
}

}  // namespace quire
