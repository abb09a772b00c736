#include "bench/load/trace_format.h"

#include <algorithm>
#include <cmath>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_replace.h"
#include "absl/strings/str_split.h"
#include "util/errors.h"
#include "util/text_file.h"

namespace quire::load {
namespace {

constexpr std::pair<std::string_view, Field> kFieldNames[] = {
    {"timestamp", kTime},      {"time", kTime},           {"arrival", kTime},
    {"arrivaltime", kTime},    {"contexttokens", kInput}, {"inputlength", kInput},
    {"inputtokens", kInput},   {"prompttokens", kInput},  {"generatedtokens", kOutput},
    {"outputlength", kOutput}, {"outputtokens", kOutput}, {"completiontokens", kOutput},
    {"hashids", kHashIds}};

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

std::string_view Lines::Take() {
  const std::string_view line = rest_.substr(0, rest_.find('\n'));
  rest_.remove_prefix(std::min(line.size() + 1, rest_.size()));
  ++taken_;
  return line;
}

bool Lines::Next() {
  while (!rest_.empty()) {
    line_ = Take();
    number_ = taken_;
    const size_t start = line_.find_first_not_of(" \t");
    if (start == std::string_view::npos) continue;
    const std::string_view text = line_.substr(start);
    if (!text.starts_with("# ") && !text.starts_with("//") && !text.starts_with("```")) return true;
  }
  return false;
}

bool Lines::Extend() {
  if (rest_.empty()) return false;
  line_ = {line_.data(), line_.size() + 1 + Take().size()};
  return true;
}

absl::Status Lines::Blame(const absl::Status& status) const {
  return InvalidArgument("line %d: %s", number_, status.message());
}

std::optional<FieldName> RecogniseField(std::string_view name) {
  std::string letters;
  for (const char letter : name) {
    if (absl::ascii_isalnum(letter)) letters += absl::ascii_tolower(letter);
  }
  for (const auto& [known, field] : kFieldNames) {
    if (!letters.starts_with(known)) continue;
    const std::string_view suffix = std::string_view(letters).substr(known.size());
    if (suffix.empty() || (field == kTime && suffix == "utc")) return FieldName{field};
    for (const auto& [unit, seconds] : kTimeUnits) {
      if (field == kTime && suffix == unit) return FieldName{field, seconds};
    }
  }
  return std::nullopt;
}

std::string Quote(std::string_view value) {
  constexpr size_t kLongest = 48;
  return absl::StrCat("\"", Printable(value.substr(0, kLongest)),
                      value.size() > kLongest ? "...\"" : "\"");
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
