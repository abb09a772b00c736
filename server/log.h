// The server's log, on standard error: a line for each event, as text or as JSON.

#pragma once

#include <cstdint>
#include <initializer_list>
#include <string>
#include <string_view>
#include <variant>

#include "absl/status/status.h"

namespace quire {

enum class LogLevel : uint8_t { kDebug, kInfo, kWarning, kError };
enum class LogFormat : uint8_t { kText, kJson };

struct LogField {
  const char* name;
  std::variant<int64_t, std::string> value;  // Any bytes: they are escaped.
};

// Until this is called, warnings and errors are logged as text.
void ConfigureLog(LogLevel level, LogFormat format);

// Thread-safe.
void Log(LogLevel level, std::string_view event, std::initializer_list<LogField> fields = {});

// Logs an error if the server is at fault, and a warning for a bad token. Any other failure is the
// client's to report, and is logged only for debugging.
void LogFailure(const std::string& operation, const std::string& peer, const absl::Status& status);

}  // namespace quire
