#include "bench/load/trace.h"

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "bench/load/trace_format.h"
#include "util/status_macros.h"
#include "util/text_file.h"

namespace quire::load {
namespace {

// Passes over whatever title stands above the data.
absl::StatusOr<std::vector<Request>> ParseEitherFormat(std::string_view text) {
  absl::Status incomplete_header;
  for (Lines lines(text); lines.Next();) {
    if (LooksLikeJson(lines.line())) return ParseJsonLines(lines);
    const absl::StatusOr<std::optional<CsvHeader>> header = ParseCsvHeader(lines.line());
    if (header.ok() && header->has_value()) return ParseCsvRows(**header, lines);
    if (!header.ok()) incomplete_header = lines.Blame(header.status());
  }
  QUIRE_RETURN_IF_ERROR(incomplete_header);
  if (!Lines(text).Next()) return absl::InvalidArgumentError("the trace is empty");
  return absl::InvalidArgumentError(
      "no line is a CSV header with TIMESTAMP, ContextTokens and GeneratedTokens, or a JSON object "
      "with timestamp, input_length and output_length; add the header, or unpack the file if it "
      "is compressed or a workbook");
}

}  // namespace

absl::StatusOr<std::vector<Request>> ParseTrace(std::string_view text) {
  QUIRE_ASSIGN_OR_RETURN(std::vector<Request> requests, ParseEitherFormat(text));
  if (requests.empty()) return absl::InvalidArgumentError("the trace has a header but no requests");
  std::ranges::stable_sort(requests, {}, &Request::arrival);
  const double first = requests.front().arrival;
  for (size_t index = 0; index < requests.size(); ++index) {
    requests[index].arrival -= first;
    requests[index].own_token = OwnToken(index);
  }
  return requests;
}

absl::StatusOr<std::vector<Request>> ReadTrace(const std::string& path) {
  QUIRE_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path));
  absl::StatusOr<std::vector<Request>> requests = ParseTrace(text);
  if (requests.ok()) return requests;
  return absl::InvalidArgumentError(
      absl::StrCat(Printable(path), ": ", requests.status().message()));
}

}  // namespace quire::load
