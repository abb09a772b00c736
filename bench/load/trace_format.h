// What the two trace formats share, and their readers. Arrivals here have any origin and order.

#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "bench/load/request.h"

namespace quire::load {

// Walks the lines that hold something: not blank ones, comments or Markdown fences.
class Lines {
 public:
  explicit Lines(std::string_view text) : rest_(text) {}

  bool Next();
  // Adds the following line to this one, for a quoted cell that spans both.
  bool Extend();

  std::string_view line() const { return line_; }
  int64_t number() const { return number_; }

  // `status`, with this line's number before its message.
  absl::Status Blame(const absl::Status& status) const;

 private:
  std::string_view Take();

  std::string_view rest_;
  std::string_view line_;
  int64_t number_ = 0;
  int64_t taken_ = 0;
};

enum Field : uint8_t { kTime, kInput, kOutput, kHashIds, kFieldCount };

struct FieldName {
  Field field = kTime;
  double seconds = 0;  // The unit of a kTime whose name gives one, as "timestamp (ms)" does.
};

// Ignores letter case, spaces and punctuation.
std::optional<FieldName> RecogniseField(std::string_view name);

// The start of `value` in quotes, safe to print.
std::string Quote(std::string_view value);

// `name` is the field as the file spells it. `comma_groups` says that a comma cannot be a decimal
// mark, so 1,234 is not ambiguous.
absl::StatusOr<int32_t> ParseTokenCount(std::string_view name, std::string_view text,
                                        bool comma_groups);

// A time that is a number of `unit` seconds, in seconds.
absl::StatusOr<double> ParseTimeNumber(std::string_view name, std::string_view text, double unit);

struct CsvHeader {
  char separator = ',';
  std::vector<std::string> names = {};
  std::array<size_t, kHashIds> columns = {};  // By Field.
  double time_unit = 0;                       // 0 if the header gives none.
};

// Nothing if `line` names no field, and an error if it names only some or one twice.
absl::StatusOr<std::optional<CsvHeader>> ParseCsvHeader(std::string_view line);
// Reads the lines after the current one.
absl::StatusOr<std::vector<Request>> ParseCsvRows(const CsvHeader& header, Lines& lines);

// Also true of a record that has lost its start, which must not pass for a title.
bool LooksLikeJson(std::string_view line);
// Reads the current line and those after it.
absl::StatusOr<std::vector<Request>> ParseJsonLines(Lines& lines);

}  // namespace quire::load
