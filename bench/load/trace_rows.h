// A trace's rows as requests, in the file's order.

#pragma once

#include <cstddef>
#include <deque>
#include <memory>
#include <optional>
#include <string>
#include <utility>

#include "absl/container/flat_hash_map.h"
#include "absl/status/statusor.h"
#include "bench/load/date_column.h"
#include "bench/load/trace_format.h"

namespace quire::load {

class TraceRows {
 public:
  TraceRows(std::unique_ptr<TextStream> text, TraceOptions options)
      : lines_(std::move(text)), options_(std::move(options)) {}

  // Nothing at the end. Arrivals have any origin, and own_token is not set.
  absl::StatusOr<std::optional<Request>> Next();

  absl::Status Blame(const absl::Status& status) const { return lines_.Blame(status); }

 private:
  absl::Status FindFormat();
  // False at the end.
  absl::StatusOr<bool> ReadRow();
  absl::Status Add(const Row& row);
  absl::StatusOr<DateColumn::Times> ReadTime(const Row& row);
  absl::Status ReadBlocks(const Row& row, Request& request);
  TokenId TokenFor(const std::string& hash_id);

  Lines lines_;
  const TraceOptions options_;
  std::unique_ptr<RowSource> source_;
  std::optional<bool> has_dates_;  // The first row decides.
  DateColumn dates_;
  // More than one only while the dates' order is in doubt.
  std::deque<std::pair<DateColumn::Times, Request>> waiting_;
  absl::flat_hash_map<std::string, TokenId> named_blocks_;
};

}  // namespace quire::load
