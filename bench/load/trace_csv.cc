#include <algorithm>
#include <utility>

#include "absl/strings/ascii.h"
#include "absl/strings/str_split.h"
#include "bench/load/trace_format.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace quire::load {
namespace {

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

class CsvRows final : public RowSource {
 public:
  CsvRows(CsvHeader header, Lines& lines) : header_(std::move(header)), lines_(lines) {}

  // Finds the columns.
  absl::Status Open(const TraceOptions& options) {
    for (size_t column = 0; column < header_.names.size(); ++column) {
      const std::optional<FieldName> name = RecogniseField(header_.names[column], options);
      if (!name) continue;
      if (columns_[name->field]) return Ambiguous(row_.names[name->field], header_.names[column]);
      columns_[name->field] = column;
      row_.names[name->field] = header_.names[column];
      if (name->field == kTime) row_.named_unit = name->seconds;
    }
    for (const Field field : {kTime, kInput, kOutput, kHashIds}) {
      if (!columns_[field] && (field != kHashIds || !options.columns[field].empty())) {
        return NoColumnFor(field, header_.names, options);
      }
    }
    row_.comma_groups = header_.separator == ',';
    const bool burst_gpt = std::ranges::count(header_.names, "logtype", Letters) > 0;
    if (burst_gpt) row_.usual_unit = 1;
    return absl::OkStatus();
  }

  absl::StatusOr<const Row*> Next() override {
    while (lines_.Next()) {
      CellSplitter splitter(header_.separator);
      while (!splitter.Read(lines_.line())) {
        if (!lines_.Extend()) return InvalidArgument("a quote is never closed");
      }
      std::vector<std::string> cells = std::move(splitter).Cells();
      // Files that were joined repeat their header.
      if (cells.empty() || cells == header_.names) continue;
      QUIRE_RETURN_IF_ERROR(Fill(std::move(cells)));
      return &row_;
    }
    return nullptr;
  }

 private:
  absl::Status Fill(std::vector<std::string> cells) {
    if (cells.size() > header_.names.size()) {
      return InvalidArgument(
          "the row has %d cells, but the header has %d; quote any cell that holds the separator",
          cells.size(), header_.names.size());
    }
    cells.resize(header_.names.size());
    for (const Field field : {kTime, kInput, kOutput}) {
      row_.cells[field] = std::move(cells[columns_[field].value_or(0)]);
    }
    if (const std::optional<size_t> column = columns_[kHashIds]) {
      row_.hash_ids = absl::StrSplit(cells[*column], absl::ByAnyChar("[],; \n"), absl::SkipEmpty());
    }
    return absl::OkStatus();
  }

  const CsvHeader header_;
  Lines& lines_;
  std::array<std::optional<size_t>, kFieldCount> columns_;
  Row row_;
};

}  // namespace

CsvHeader SplitCsvHeader(std::string_view line, const TraceOptions& options) {
  CsvHeader best;
  for (const char separator : {',', ';', '\t', '|'}) {
    CellSplitter splitter(separator);
    splitter.Read(line);
    CsvHeader header = {.separator = separator, .names = std::move(splitter).Cells()};
    header.names_counts = std::ranges::any_of(header.names, [&](const std::string& name) {
      const std::optional<FieldName> known = RecogniseField(name, options);
      return known && (known->field == kInput || known->field == kOutput);
    });
    if (header.names_counts) return header;
    if (header.names.size() > best.names.size()) best = std::move(header);
  }
  return best;
}

absl::StatusOr<std::unique_ptr<RowSource>> OpenCsv(CsvHeader header, Lines& lines,
                                                   const TraceOptions& options) {
  auto rows = std::make_unique<CsvRows>(std::move(header), lines);
  QUIRE_RETURN_IF_ERROR(rows->Open(options));
  return rows;
}

}  // namespace quire::load
