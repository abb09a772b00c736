#include "bench/load/trace_rows.h"

#include <algorithm>
#include <cstdint>

#include "absl/strings/numbers.h"
#include "absl/strings/str_cat.h"
#include "util/errors.h"
#include "util/printable.h"
#include "util/status_macros.h"

namespace quire::load {
namespace {

constexpr int kMaxTitleLines = 1000;
constexpr size_t kMaxRowsInDoubt = 2'000'000;
// A hash id that is a number below this is its own block's number, so it takes no memory.
constexpr uint32_t kNumberedBlocks = 1 << 29;

}  // namespace

// Passes over whatever title stands above the data.
absl::Status TraceRows::FindFormat() {
  absl::Status incomplete;
  absl::Status unknown = InvalidArgument("the trace is empty");
  size_t most_names = 0;
  for (int count = 0; count < kMaxTitleLines && lines_.Next(); ++count) {
    if (lines_.line().find('\0') != std::string_view::npos) {
      return InvalidArgument("it is not text; unpack it if it is compressed or a workbook");
    }
    if (LooksLikeJson(lines_.line())) {
      source_ = OpenJsonLines(lines_, options_);
      return absl::OkStatus();
    }
    const CsvHeader header = SplitCsvHeader(lines_.line(), options_);
    absl::StatusOr<std::unique_ptr<RowSource>> csv = OpenCsv(header, lines_, options_);
    if (csv.ok()) {
      source_ = *std::move(csv);
      return absl::OkStatus();
    }
    if (header.names_counts) incomplete = lines_.Blame(csv.status());
    if (header.names.size() > most_names) {
      most_names = header.names.size();
      unknown = lines_.Blame(InvalidArgument("if this is the header, %s", csv.status().message()));
    }
  }
  QUIRE_RETURN_IF_ERROR(lines_.status());
  return incomplete.ok() ? unknown : incomplete;
}

absl::StatusOr<std::optional<Request>> TraceRows::Next() {
  if (source_ == nullptr) QUIRE_RETURN_IF_ERROR(FindFormat());
  while (waiting_.empty() || !dates_.doubt().ok()) {
    QUIRE_ASSIGN_OR_RETURN(const bool more, ReadRow());
    if (!more || waiting_.size() > kMaxRowsInDoubt) QUIRE_RETURN_IF_ERROR(dates_.doubt());
    if (!more) return std::nullopt;
  }
  auto [times, request] = std::move(waiting_.front());
  waiting_.pop_front();
  request.arrival = dates_.Choose(times);
  return std::move(request);
}

absl::StatusOr<bool> TraceRows::ReadRow() {
  const absl::StatusOr<const Row*> row = source_->Next();
  QUIRE_RETURN_IF_ERROR(lines_.status());
  if (row.ok() && *row == nullptr) return false;
  const absl::Status status = row.ok() ? Add(**row) : row.status();
  if (!status.ok()) return lines_.Blame(status);
  return true;
}

absl::Status TraceRows::Add(const Row& row) {
  const auto count = [&](Field field) {
    return ParseTokenCount(row.names[field], row.cells[field], row.comma_groups);
  };
  Request request;
  QUIRE_ASSIGN_OR_RETURN(const DateColumn::Times times, ReadTime(row));
  QUIRE_ASSIGN_OR_RETURN(request.input_tokens, count(kInput));
  QUIRE_ASSIGN_OR_RETURN(request.output_tokens, count(kOutput));
  if (!row.hash_ids.empty()) QUIRE_RETURN_IF_ERROR(ReadBlocks(row, request));
  waiting_.emplace_back(times, std::move(request));
  return absl::OkStatus();
}

absl::StatusOr<DateColumn::Times> TraceRows::ReadTime(const Row& row) {
  const std::string& text = row.cells[kTime];
  double unit = options_.time_unit > 0 ? options_.time_unit : row.named_unit;
  if (!has_dates_) has_dates_ = unit == 0 && text.find(':') != std::string::npos;
  if (unit == 0) unit = row.usual_unit;
  if (*has_dates_) {
    if (const auto times = dates_.Read(text, lines_.number())) return *times;
  } else if (unit > 0) {
    QUIRE_ASSIGN_OR_RETURN(const double seconds, ParseTimeNumber(row.names[kTime], text, unit));
    return DateColumn::Times{seconds, seconds};
  } else if (double number = 0; absl::SimpleAtod(text, &number)) {
    return InvalidArgument("%s is %s, a number without a unit; give --time-unit s, ms, us or ns",
                           Printable(row.names[kTime]), Quote(text));
  }
  return InvalidArgument(
      "%s is %s, which is not a date and time like the other rows'; write it as 2024-01-31 "
      "18:15:46.68, or delete the row if it holds totals, units or notes",
      Printable(row.names[kTime]), Quote(text));
}

absl::Status TraceRows::ReadBlocks(const Row& row, Request& request) {
  const int64_t size = options_.block_tokens > 0 ? options_.block_tokens : row.block_tokens;
  // A last block that is not full may have no id.
  const int64_t count = std::ssize(row.hash_ids);
  const int64_t most = (request.input_tokens + size - 1) / size;
  if (count != request.input_tokens / size && count != most) {
    return InvalidArgument(
        "%s has %d ids, but %d input tokens need %d, one for each %d; give --block-size if an id "
        "stands for another number",
        Printable(row.names[kHashIds]), count, request.input_tokens, most, size);
  }
  request.blocks.reserve(count);
  for (const std::string& id : row.hash_ids) request.blocks.push_back(TokenFor(id));
  request.block_tokens = static_cast<int32_t>(size);
  request.shared_tokens =
      static_cast<int32_t>(std::min<int64_t>(request.input_tokens, count * size));
  return absl::OkStatus();
}

TokenId TraceRows::TokenFor(const std::string& hash_id) {
  if (uint32_t number = 0; absl::SimpleAtoi(hash_id, &number) && number < kNumberedBlocks &&
                           absl::StrCat(number) == hash_id) {
    return BlockToken(number);
  }
  const TokenId unused = BlockToken(kNumberedBlocks + named_blocks_.size());
  return named_blocks_.try_emplace(hash_id, unused).first->second;
}

}  // namespace quire::load
