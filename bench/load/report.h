// A run's figures as text and as JSON.

#pragma once

#include <cstdint>
#include <span>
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
  std::string shape = {};  // The model, described.
  bool from_trace = false;
  double step_overhead_ms = 0;
  // In the order in which they are shown.
  std::vector<std::pair<std::string, std::variant<std::string, int64_t, double, bool>>> settings =
      {};
};

// The other runs that a report's own is one of.
struct Series {
  const Sweep* sweep = nullptr;         // The report's run is its Shown().
  std::span<const Summary> sizes = {};  // One for each size of cache. The report's run is the last.
};

inline constexpr const char* kNoPrefixData =
    "The trace has no prefix data (hash_ids), so no request can find another's pages.";

std::string ReportText(const Setup& setup, const Summary& summary, const Series& series = {});
std::string ReportJson(const Setup& setup, const Summary& summary, const Series& series = {});

}  // namespace quire::load
