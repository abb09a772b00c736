#include "bench/load/date_column.h"

#include <re2/re2.h>

#include "absl/strings/ascii.h"
#include "absl/strings/str_cat.h"
#include "util/errors.h"
#include "util/printable.h"

namespace quire::load {
namespace {

// The format that `text` is written in, for absl::ParseTime. Empty if it is no date and time.
std::string FormatOf(const std::string& text, bool day_first) {
  static const LazyRE2 kDate = {
      R"((?i)([a-z]+, *)?(\d+|[a-z]+)([-/. ]) *(\d+|[a-z]+)([-/., ]) *(\d+)(T|,? *))"
      R"(\d+:\d+(:[\d.]+)? *([ap]m)? *(?:(UTC|GMT)|(Z|[-+][\d:]+))?)"};
  std::string weekday, first, mark, second, last_mark, last, joint, seconds, half, utc, offset;
  if (!RE2::FullMatch(text, *kDate, &weekday, &first, &mark, &second, &last_mark, &last, &joint,
                      &seconds, &half, &utc, &offset)) {
    return "";
  }
  std::array<const char*, 3> parts = {"%d", "%m", last.size() == 2 ? "%y" : "%E4Y"};
  if (absl::ascii_isalpha(first[0])) {
    parts = {"%b", "%d", parts[2]};
  } else if (first.size() == 4) {
    parts = {"%E4Y", "%m", "%d"};
  } else if (absl::ascii_isalpha(second[0])) {
    parts[1] = "%b";
  } else if (mark == "-" && last.size() == 2) {
    return "";  // 24-01-31 may begin with the year, too.
  } else if (mark != "." && !day_first) {
    parts = {"%m", "%d", parts[2]};
  }
  return absl::StrCat(weekday.empty() ? "" : "%a, ", parts[0], mark, " ", parts[1], last_mark, " ",
                      parts[2], joint, half.empty() ? "%H:%M" : "%I:%M",
                      seconds.empty() ? "" : ":%E*S", half.empty() ? " " : " %p ",
                      offset.empty() ? utc : "%Ez");
}

}  // namespace

std::optional<double> DateColumn::Reading::Seconds(const std::string& text) {
  absl::Time time;
  const auto parse = [&] {
    return absl::ParseTime(format, text, &time, nullptr) && time != absl::InfiniteFuture() &&
           time != absl::InfinitePast();
  };
  if (format.empty() || !parse()) {
    format = FormatOf(text, day_first);
    if (format.empty() || !parse()) return std::nullopt;
  }
  if (!origin) origin = time;
  return absl::ToDoubleSeconds(time - *origin);
}

std::optional<DateColumn::Times> DateColumn::Read(std::string_view text, int64_t line) {
  std::string date(text);
  if (const size_t colon = date.rfind(':', date.rfind(','));
      colon != std::string::npos && colon + 3 < date.size() && date[colon + 3] == ',') {
    date[colon + 3] = '.';  // A decimal comma in the seconds.
  }
  Times times = {};
  for (size_t order = 0; order < readings_.size(); ++order) {
    Reading& reading = readings_[order];
    const std::optional<double> seconds = reading.possible ? reading.Seconds(date) : std::nullopt;
    reading.possible = seconds.has_value();
    times[order] = seconds.value_or(0);
  }
  const auto& [day_first, month_first] = readings_;
  if (!day_first.possible && !month_first.possible) return std::nullopt;
  if (!day_first.possible || !month_first.possible) {
    doubt_ = absl::OkStatus();
  } else if (doubt_.ok() && times[0] != times[1]) {
    doubt_ = InvalidArgument(
        "line %d: %s may have the day or the month first, and no row tells which; write dates as "
        "2024-01-31",
        line, Quote(text));
  }
  return times;
}

}  // namespace quire::load
