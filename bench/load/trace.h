// Reads request traces: Azure's CSV and Mooncake's JSON Lines. docs/load.md lists the spellings.

#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "absl/status/statusor.h"
#include "bench/load/request.h"

namespace quire::load {

// Returns at least one request, in order of arrival and with the first at 0. `text` is what
// DecodeText gives, and its content decides the format. An error names the line.
absl::StatusOr<std::vector<Request>> ParseTrace(std::string_view text);

// ParseTrace of a file. Errors name `path`.
absl::StatusOr<std::vector<Request>> ReadTrace(const std::string& path);

}  // namespace quire::load
