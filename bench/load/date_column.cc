#include "bench/load/date_column.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "bench/load/trace_format.h"
#include "util/errors.h"

namespace quire::load {
namespace {

std::vector<std::string> Formats(bool day_first) {
  std::vector<const char*> dates = {"%E4Y-%m-%d", "%E4Y/%m/%d", "%E4Y.%m.%d",    "%d.%m.%E4Y",
                                    "%d %b %E4Y", "%d-%b-%E4Y", "%b %d, %E4Y",   "%b %d %E4Y",
                                    "%d.%m.%y",   "%d-%b-%y",   "%a, %d %b %E4Y"};
  dates.push_back(day_first ? "%d/%m/%E4Y" : "%m/%d/%E4Y");
  dates.push_back(day_first ? "%d/%m/%y" : "%m/%d/%y");
  dates.push_back(day_first ? "%d-%m-%E4Y" : "%m-%d-%E4Y");
  std::vector<std::string> formats;
  for (const char* date : dates) {
    for (const char* joint : {" ", "T", ", "}) {
      for (const char* time : {"%H:%M:%E*S", "%H:%M", "%I:%M:%E*S %p", "%I:%M %p"}) {
        for (const char* zone : {"", " %Ez", " UTC", " GMT"}) {
          formats.push_back(absl::StrCat(date, joint, time, zone));
        }
      }
    }
  }
  return formats;
}

}  // namespace

std::optional<absl::Time> DateColumn::Reading::Parse(const std::string& text) {
  static const auto* const kFormats = new std::array{Formats(false), Formats(true)};
  absl::Time time;
  const auto fits = [&](const std::string& candidate) {
    return absl::ParseTime(candidate, text, &time, nullptr) && time != absl::InfiniteFuture() &&
           time != absl::InfinitePast();
  };
  if (!format.empty() && fits(format)) return time;
  for (const std::string& candidate : (*kFormats)[day_first ? 1 : 0]) {
    if (fits(candidate)) {
      format = candidate;
      return time;
    }
  }
  return std::nullopt;
}

bool DateColumn::Add(std::string_view text, int64_t line) {
  std::string date(text);
  if (const size_t colon = date.rfind(':', date.rfind(','));
      colon != std::string::npos && colon + 3 < date.size() && date[colon + 3] == ',') {
    date[colon + 3] = '.';  // A decimal comma in the seconds.
  }
  for (Reading& reading : readings_) {
    const std::optional<absl::Time> time = reading.possible ? reading.Parse(date) : std::nullopt;
    reading.possible = time.has_value();
    if (!time) continue;
    if (reading.seconds.empty()) reading.origin = *time;
    reading.seconds.push_back(absl::ToDoubleSeconds(*time - reading.origin));
  }
  const auto& [day_first, month_first] = readings_;
  if (day_first.possible && month_first.possible && first_difference_.ok() &&
      day_first.seconds.back() != month_first.seconds.back()) {
    first_difference_ = InvalidArgument(
        "line %d: %s may have the day or the month first, and no row tells which; write dates as "
        "2024-01-31",
        line, Quote(text));
  }
  return day_first.possible || month_first.possible;
}

absl::StatusOr<std::vector<double>> DateColumn::Finish() && {
  auto& [day_first, month_first] = readings_;
  if (day_first.possible && month_first.possible && !first_difference_.ok()) {
    return first_difference_;
  }
  return std::move(day_first.possible ? day_first : month_first).seconds;
}

}  // namespace quire::load
