// Reads a column of dates as spreadsheets spell them.

#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/time/time.h"

namespace quire::load {

// Whether 01/02/2024 is in January depends on the other rows, so the column is read both ways.
// A time without an offset is UTC.
class DateColumn {
 public:
  // Seconds after the first row, with the day first and with the month first.
  using Times = std::array<double, 2>;

  // Nothing if `text` is no date in any order that the earlier rows allow.
  std::optional<Times> Read(std::string_view text, int64_t line);

  // An error, naming the line, while both orders fit every row and give different results.
  const absl::Status& doubt() const { return doubt_; }
  // REQUIRES: there is no doubt.
  double Choose(const Times& times) const { return times[readings_[0].possible ? 0 : 1]; }

 private:
  struct Reading {
    bool day_first = false;
    bool possible = true;
    std::string format = {};  // Of the latest row, and so probably of the next.
    std::optional<absl::Time> origin = {};

    std::optional<double> Seconds(const std::string& text);
  };

  std::array<Reading, 2> readings_ = {Reading{.day_first = true}, Reading{.day_first = false}};
  absl::Status doubt_;
};

}  // namespace quire::load
