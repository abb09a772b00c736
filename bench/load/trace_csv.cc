#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/numbers.h"
#include "bench/load/date_column.h"
#include "bench/load/trace_format.h"
#include "util/errors.h"
#include "util/status_macros.h"
#include "util/text_file.h"

namespace quire::load {
namespace {

constexpr std::array<const char*, kHashIds> kAzureNames = {"TIMESTAMP", "ContextTokens",
                                                           "GeneratedTokens"};

// Splits a record as RFC 4180 does, and trims its cells.
class CellSplitter {
 public:
  explicit CellSplitter(char separator) : separator_(separator) {}

  // Reads what has been added to `record` since the last call. False if a quote is still open.
  bool Read(std::string_view record) {
    for (; at_ < record.size(); ++at_) {
      const char letter = record[at_];
      if (letter == '"' && (quoted_ || !started_ || record[at_ - 1] == '"')) {
        if (!quoted_ && started_) cells_.back() += '"';
        quoted_ = !quoted_;
        started_ = true;
      } else if (letter == separator_ && !quoted_) {
        cells_.emplace_back();
        started_ = false;
      } else {
        cells_.back() += letter;
        started_ |= letter != ' ';
      }
    }
    return !quoted_;
  }

  // Without the empty cells at the end.
  std::vector<std::string> Cells() && {
    for (std::string& cell : cells_) absl::StripAsciiWhitespace(&cell);
    while (!cells_.empty() && cells_.back().empty()) cells_.pop_back();
    return std::move(cells_);
  }

 private:
  const char separator_;
  std::vector<std::string> cells_ = {""};
  size_t at_ = 0;
  bool quoted_ = false;
  bool started_ = false;  // The last cell holds more than spaces.
};

class RowReader {
 public:
  explicit RowReader(const CsvHeader& header) : header_(header) {}

  absl::Status Add(std::vector<std::string> cells, int64_t line) {
    if (cells.size() > header_.names.size()) {
      return InvalidArgument(
          "the row has %d cells, but the header has %d; quote any cell that holds the separator",
          cells.size(), header_.names.size());
    }
    cells.resize(header_.names.size());
    const auto count = [&](Field field) {
      return ParseTokenCount(Name(field), cells[header_.columns[field]], header_.separator == ',');
    };
    Request request;
    QUIRE_ASSIGN_OR_RETURN(request.arrival, ReadTime(cells[header_.columns[kTime]], line));
    QUIRE_ASSIGN_OR_RETURN(request.input_tokens, count(kInput));
    QUIRE_ASSIGN_OR_RETURN(request.output_tokens, count(kOutput));
    requests_.push_back(std::move(request));
    return absl::OkStatus();
  }

  absl::StatusOr<std::vector<Request>> Finish() && {
    QUIRE_ASSIGN_OR_RETURN(const std::vector<double> seconds, std::move(dates_).Finish());
    for (size_t row = 0; row < seconds.size(); ++row) requests_[row].arrival = seconds[row];
    return std::move(requests_);
  }

 private:
  const std::string& Name(Field field) const { return header_.names[header_.columns[field]]; }

  // 0 for a date, whose meaning is known only at the end.
  absl::StatusOr<double> ReadTime(const std::string& text, int64_t line) {
    if (header_.time_unit > 0) return ParseTimeNumber(Name(kTime), text, header_.time_unit);
    if (dates_.Add(text, line)) return 0;
    const std::string name = Printable(Name(kTime));
    if (double number = 0; absl::SimpleAtod(text, &number)) {
      return InvalidArgument(
          "%s is %s, a number without a unit; name the column \"%s (s)\" or \"%s (ms)\", or save "
          "it as dates",
          name, Quote(text), name, name);
    }
    return InvalidArgument(
        "%s is %s, which is not a date and time like the other rows'; write it as 2024-01-31 "
        "18:15:46.68, or delete the row if it holds totals, units or notes",
        name, Quote(text));
  }

  const CsvHeader& header_;
  std::vector<Request> requests_;
  DateColumn dates_;
};

}  // namespace

absl::StatusOr<std::optional<CsvHeader>> ParseCsvHeader(std::string_view line) {
  for (const char separator : {',', ';', '\t', '|'}) {
    CellSplitter splitter(separator);
    splitter.Read(line);
    CsvHeader header = {.separator = separator, .names = std::move(splitter).Cells()};
    std::array<int, kHashIds> mentions = {};
    for (size_t column = 0; column < header.names.size(); ++column) {
      const std::optional<FieldName> name = RecogniseField(header.names[column]);
      if (!name || name->field == kHashIds) continue;
      ++mentions[name->field];
      header.columns[name->field] = column;
      if (name->field == kTime) header.time_unit = name->seconds;
    }
    if (mentions[kInput] + mentions[kOutput] == 0) continue;
    for (size_t field = 0; field < mentions.size(); ++field) {
      if (mentions[field] == 1) continue;
      return InvalidArgument("the header has %d columns for %s, but needs exactly one",
                             mentions[field], kAzureNames[field]);
    }
    return header;
  }
  return std::nullopt;
}

absl::StatusOr<std::vector<Request>> ParseCsvRows(const CsvHeader& header, Lines& lines) {
  RowReader rows(header);
  while (lines.Next()) {
    CellSplitter splitter(header.separator);
    while (!splitter.Read(lines.line())) {
      if (!lines.Extend()) return lines.Blame(InvalidArgument("a quote is never closed"));
    }
    std::vector<std::string> cells = std::move(splitter).Cells();
    // Files that were joined repeat their header.
    if (cells.empty() || cells == header.names) continue;
    const absl::Status status = rows.Add(std::move(cells), lines.number());
    if (!status.ok()) return lines.Blame(status);
  }
  return std::move(rows).Finish();
}

}  // namespace quire::load
