// Reads a column of dates as spreadsheets spell them.

#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/time/time.h"

namespace quire::load {

// Whether 01/02/2024 is in January depends on the other rows, so the column is read both ways.
// A time without an offset is UTC.
class DateColumn {
 public:
  // False if `text` is no date in any order that the earlier rows allow.
  bool Add(std::string_view text, int64_t line);

  // Each row's seconds after the first. An error, naming the line, if both orders fit every row
  // and give different results.
  absl::StatusOr<std::vector<double>> Finish() &&;

 private:
  struct Reading {
    bool day_first = false;
    bool possible = true;
    std::string format = {};  // Of the latest row, and so probably of the next.
    absl::Time origin = {};
    std::vector<double> seconds = {};

    std::optional<absl::Time> Parse(const std::string& text);
  };

  std::array<Reading, 2> readings_ = {Reading{.day_first = true}, Reading{.day_first = false}};
  absl::Status first_difference_;
};

}  // namespace quire::load
