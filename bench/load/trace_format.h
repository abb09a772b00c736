// A trace's rows as text, from either format.

#pragma once

#include <array>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "bench/load/trace.h"
#include "util/text_file.h"

namespace quire::load {

// Walks the lines that hold something: not blank ones, comments or Markdown fences.
class Lines {
 public:
  explicit Lines(std::unique_ptr<TextStream> stream) : stream_(std::move(stream)) {}

  // False at the end, and after a failure, which status() then gives.
  bool Next();
  // Adds the following line to this one, for a quoted cell that spans both.
  bool Extend() { return Take(); }

  std::string_view line() const { return {text_.data() + start_, next_ - 1 - start_}; }
  int64_t number() const { return number_; }
  const absl::Status& status() const { return status_; }

  // `status`, with this line's number before its message.
  absl::Status Blame(const absl::Status& status) const;

 private:
  bool Take();

  std::unique_ptr<TextStream> stream_;
  std::string text_;  // This line lies from start_ to before next_, with its end.
  size_t start_ = 0;
  size_t next_ = 0;
  int64_t number_ = 0;
  int64_t taken_ = 0;
  absl::Status status_;
};

struct FieldName {
  Field field = kTime;
  double seconds = 0;  // The unit of a kTime whose name gives one, as "timestamp (ms)" does.
};

// `name` in lower case, without spaces and punctuation.
std::string Letters(std::string_view name);
// Compares only the Letters.
std::optional<FieldName> RecogniseField(std::string_view name, const TraceOptions& options);

// The errors for a field that none of the names `found` stands for, and for one that two do.
absl::Status NoColumnFor(Field field, std::span<const std::string> found,
                         const TraceOptions& options);
absl::Status Ambiguous(std::string_view first, std::string_view second);

// `name` is the field as the file spells it. `comma_groups` says that a comma cannot be a decimal
// mark, so 1,234 is not ambiguous.
absl::StatusOr<int32_t> ParseTokenCount(std::string_view name, std::string_view text,
                                        bool comma_groups);

// A time that is a number of `unit` seconds, in seconds.
absl::StatusOr<double> ParseTimeNumber(std::string_view name, std::string_view text, double unit);

struct Row {
  std::array<std::string, kFieldCount> names = {};  // As the file spells them.
  std::array<std::string, kHashIds> cells = {};
  std::vector<std::string> hash_ids = {};
  bool comma_groups = false;
  // Seconds in a unit of time by the column's name, and by the trace's format. 0 if unknown.
  double named_unit = 0;
  double usual_unit = 0;
  int32_t block_tokens = kBlockTokens;  // By the trace's format.
};

// The Lines and TraceOptions that a source is opened with outlive it. Its errors name no line.
class RowSource {
 public:
  virtual ~RowSource() = default;
  // Valid until the next call. Null after the last row.
  virtual absl::StatusOr<const Row*> Next() = 0;
};

struct CsvHeader {
  char separator = ',';
  std::vector<std::string> names = {};
  bool names_counts = false;  // Whether a name is that of the input's or output's length.
};

// Splits at the separator that shows a known name, or else at the one that gives the most names.
CsvHeader SplitCsvHeader(std::string_view line, const TraceOptions& options);
// Gives the lines after the current one.
absl::StatusOr<std::unique_ptr<RowSource>> OpenCsv(CsvHeader header, Lines& lines,
                                                   const TraceOptions& options);

// Also true of a record that has lost its start, which must not pass for a title.
bool LooksLikeJson(std::string_view line);
// Gives the current line and those after it.
std::unique_ptr<RowSource> OpenJsonLines(Lines& lines, const TraceOptions& options);

}  // namespace quire::load
