// A run's figures as text and as JSON.

#pragma once

#include <cstdint>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "bench/load/summary.h"
#include "bench/load/sweep.h"

namespace quire::load {

// What was run, and on what.
struct Setup {
  std::string commit = {};
  std::string backend = {};  // Empty for a replay of the cache alone.
  std::string device = {};
  // In the order in which they are shown.
  std::vector<std::pair<std::string, std::variant<std::string, int64_t, double, bool>>> settings =
      {};
};

// With a sweep, `summary` is its Shown().
std::string ReportText(const Setup& setup, const Summary& summary, const Sweep* sweep = nullptr);
std::string ReportJson(const Setup& setup, const Summary& summary, const Sweep* sweep = nullptr);

}  // namespace quire::load
