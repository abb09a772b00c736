#include "server/log.h"

#include <spdlog/logger.h>
#include <spdlog/sinks/stdout_sinks.h>

#include <atomic>
#include <memory>
#include <nlohmann/json.hpp>

namespace quire {
namespace {

class Logger {
 public:
  Logger() { Configure(LogLevel::kWarning, LogFormat::kText); }

  void Configure(LogLevel level, LogFormat format) {
    json_ = format == LogFormat::kJson;
    sink_.set_level(ToSpdlog(level));
    sink_.set_pattern(json_ ? R"({"time":"%Y-%m-%dT%H:%M:%S.%eZ","level":"%l",%v})"
                            : "%Y-%m-%dT%H:%M:%S.%eZ %l %v",
                      spdlog::pattern_time_type::utc);
  }

  void Write(LogLevel level, std::string_view event, std::initializer_list<LogField> fields) {
    if (!sink_.should_log(ToSpdlog(level))) return;
    std::string line(event);
    if (json_) line = "\"event\":" + Encode(line);
    for (const LogField& field : fields) {
      line += json_ ? "," + Encode(field.name) + ":" : std::string(" ") + field.name + "=";
      line += std::visit([](const auto& value) { return Encode(value); }, field.value);
    }
    sink_.log(ToSpdlog(level), spdlog::string_view_t(line));
  }

 private:
  static spdlog::level::level_enum ToSpdlog(LogLevel level) {
    constexpr spdlog::level::level_enum kLevels[] = {spdlog::level::debug, spdlog::level::info,
                                                     spdlog::level::warn, spdlog::level::err};
    return kLevels[static_cast<int>(level)];
  }

  // Text lines quote their values as JSON does too, so that no value can forge a line or a field.
  static std::string Encode(const nlohmann::json& value) {
    return value.dump(-1, ' ', /*ensure_ascii=*/true, nlohmann::json::error_handler_t::replace);
  }

  spdlog::logger sink_{"quire", std::make_shared<spdlog::sinks::stderr_sink_mt>()};
  std::atomic<bool> json_ = false;
};

Logger& TheLogger() {
  static Logger* const logger = new Logger;  // gRPC's threads may log while the process exits.
  return *logger;
}

}  // namespace

void ConfigureLog(LogLevel level, LogFormat format) { TheLogger().Configure(level, format); }

void Log(LogLevel level, std::string_view event, std::initializer_list<LogField> fields) {
  TheLogger().Write(level, event, fields);
}

void LogFailure(const std::string& operation, const std::string& peer, const absl::Status& status) {
  LogLevel level = LogLevel::kDebug;
  if (absl::IsUnauthenticated(status)) level = LogLevel::kWarning;
  if (absl::IsInternal(status) || absl::IsDataLoss(status)) level = LogLevel::kError;
  Log(level, "a request failed",
      {{"operation", operation},
       {"peer", peer},
       {"code", absl::StatusCodeToString(status.code())},
       {"error", std::string(status.message())}});
}

}  // namespace quire
