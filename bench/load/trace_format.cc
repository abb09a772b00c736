#include "bench/load/trace_format.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_join.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "util/errors.h"
#include "util/text_file.h"

namespace quire::load {
namespace {

constexpr std::pair<std::string_view, Field> kFieldNames[] = {
    {"timestamp", kTime},         {"time", kTime},
    {"arrival", kTime},           {"arrivaltime", kTime},
    {"contexttokens", kInput},    {"inputlength", kInput},
    {"inputtokens", kInput},      {"prompttokens", kInput},
    {"generatedtokens", kOutput}, {"outputlength", kOutput},
    {"outputtokens", kOutput},    {"completiontokens", kOutput},
    {"requesttokens", kInput},    {"responsetokens", kOutput},
    {"hashids", kHashIds}};

constexpr std::array<const char*, kFieldCount> kUsualNames = {"timestamp", "input_length",
                                                              "output_length", "hash_ids"};

constexpr size_t kMaxLineBytes = 16 << 20;

constexpr std::pair<std::string_view, double> kTimeUnits[] = {
    {"s", 1}, {"sec", 1}, {"seconds", 1}, {"ms", 1e-3}, {"us", 1e-6}, {"ns", 1e-9}};

// Whether `text` is digits in groups of three, as in 12,345.
bool IsGrouped(std::string_view text, char mark) {
  const std::vector<std::string> groups = absl::StrSplit(std::string(text), mark);
  const auto digits = [](const std::string& group, size_t least) {
    return group.size() >= least && group.size() <= 3 &&
           std::ranges::all_of(group, absl::ascii_isdigit);
  };
  return groups.size() > 1 && digits(groups[0], 1) && groups[0][0] != '0' &&
         std::all_of(groups.begin() + 1, groups.end(),
                     [&](const std::string& group) { return digits(group, 3); });
}

}  // namespace

bool Lines::Take() {
  size_t end = text_.find('\n', next_);
  while (end == std::string::npos && status_.ok()) {
    text_.erase(0, start_);
    next_ -= std::exchange(start_, 0);
    if (text_.size() > kMaxLineBytes) {
      status_ = InvalidArgument("line %d has over %d bytes, which is the limit", taken_ + 1,
                                kMaxLineBytes);
      break;
    }
    const absl::StatusOr<std::string> piece = stream_->Read();
    status_ = piece.status();
    if (!piece.ok() || (piece->empty() && next_ == text_.size())) break;
    const size_t searched = text_.size();
    text_ += piece->empty() ? "\n" : *piece;  // The last line need not have an end.
    end = text_.find('\n', searched);
  }
  if (end == std::string::npos) return false;
  next_ = end + 1;
  ++taken_;
  return true;
}

bool Lines::Next() {
  for (start_ = next_; Take(); start_ = next_) {
    number_ = taken_;
    const size_t indent = line().find_first_not_of(" \t");
    if (indent == std::string_view::npos) continue;
    const std::string_view text = line().substr(indent);
    if (!text.starts_with("# ") && !text.starts_with("//") && !text.starts_with("```")) return true;
  }
  return false;
}

absl::Status Lines::Blame(const absl::Status& status) const {
  return InvalidArgument("line %d: %s", number_, status.message());
}

std::string Letters(std::string_view name) {
  std::string letters;
  for (const uint8_t byte : name) {
    if (absl::ascii_isalnum(byte) || !absl::ascii_isascii(byte))
      letters += absl::ascii_tolower(byte);
  }
  return absl::StrReplaceAll(letters, {{"\u00a0", ""}, {"\ufeff", ""}});
}

std::optional<FieldName> RecogniseField(std::string_view name, const TraceOptions& options) {
  const std::string letters = Letters(name);
  for (size_t field = 0; field < kFieldCount; ++field) {
    const std::string& given = options.columns[field];
    if (!given.empty() && Letters(given) == letters) return FieldName{static_cast<Field>(field)};
  }
  for (const auto& [known, field] : kFieldNames) {
    if (!letters.starts_with(known) || !options.columns[field].empty()) continue;
    const std::string_view suffix = std::string_view(letters).substr(known.size());
    if (suffix.empty() || (field == kTime && suffix == "utc")) return FieldName{field};
    if (const double unit = SecondsIn(suffix); field == kTime && unit > 0) {
      return FieldName{field, unit};
    }
  }
  return std::nullopt;
}

double SecondsIn(std::string_view unit) {
  for (const auto& [name, seconds] : kTimeUnits) {
    if (unit == name) return seconds;
  }
  return 0;
}

absl::Status NoColumnFor(Field field, std::span<const std::string> found,
                         const TraceOptions& options) {
  constexpr size_t kMostNamed = 24;
  std::vector<std::string> names;
  for (const std::string& name : found.first(std::min(found.size(), kMostNamed))) {
    names.push_back(Quote(name));
  }
  if (found.size() > kMostNamed) names.emplace_back("...");
  const std::string& given = options.columns[field];
  return InvalidArgument(
      "%s is missing; it has %s. Say which is which, as in --columns time=NAME,input=NAME,"
      "output=NAME",
      given.empty() ? kUsualNames[field] : Quote(given),
      names.empty() ? "nothing" : absl::StrJoin(names, ", "));
}

absl::Status Ambiguous(std::string_view first, std::string_view second) {
  return InvalidArgument("%s and %s mean the same; remove one, or choose with --columns",
                         Quote(first), Quote(second));
}

absl::StatusOr<int32_t> ParseTokenCount(std::string_view name, std::string_view text,
                                        bool comma_groups) {
  std::string number(text);
  if (number.find_first_not_of("0123456789") != std::string::npos) {
    // No-break spaces and apostrophes group digits too.
    absl::StrReplaceAll({{"\u00a0", " "}, {"\u202f", " "}, {"'", " "}}, &number);
    if (IsGrouped(number, ' ') || (comma_groups && IsGrouped(number, ','))) {
      std::erase_if(number, [](char mark) { return !absl::ascii_isdigit(mark); });
    } else if (IsGrouped(number, '.') || IsGrouped(number, ',')) {
      return InvalidArgument(
          "%s is %s, whose mark may mean thousands or decimals; write digits only", Printable(name),
          Quote(text));
    }
    std::ranges::replace(number, ',', '.');
  }
  double count = 0;
  if (!absl::SimpleAtod(number, &count) || !(count >= 0 && count <= kMaxRequestTokens) ||
      count != std::floor(count)) {
    return InvalidArgument("%s is %s, but must be a whole number from 0 to %d, in the digits 0-9",
                           Printable(name), Quote(text), kMaxRequestTokens);
  }
  return static_cast<int32_t>(count);
}

absl::StatusOr<double> ParseTimeNumber(std::string_view name, std::string_view text, double unit) {
  constexpr double kLatest = 1e12;  // Seconds. Beyond it a double no longer resolves milliseconds.
  std::string number(text);
  if (!IsGrouped(number, ',')) std::ranges::replace(number, ',', '.');
  double value = 0;
  if (!absl::SimpleAtod(number, &value) || !(std::abs(value * unit) < kLatest)) {
    return InvalidArgument("%s is %s, but must be a plain number, of less than %g seconds",
                           Printable(name), Quote(text), kLatest);
  }
  return value * unit;
}

}  // namespace quire::load
