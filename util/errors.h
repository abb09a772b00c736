// Formatted statuses.

#pragma once

#include "absl/status/status.h"
#include "absl/strings/str_format.h"

namespace quire {

template <typename... Args>
[[gnu::cold]] absl::Status InvalidArgument(const absl::FormatSpec<Args...>& format,
                                           const Args&... args) {
  return absl::InvalidArgumentError(absl::StrFormat(format, args...));
}

template <typename... Args>
[[gnu::cold]] absl::Status Unimplemented(const absl::FormatSpec<Args...>& format,
                                         const Args&... args) {
  return absl::UnimplementedError(absl::StrFormat(format, args...));
}

}  // namespace quire
