#include "bench/harness/result.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "absl/strings/str_format.h"
#include "util/text_file.h"

namespace quire {
namespace {

double Speed(const CaseResult& result) { return result.recorded_peer->us / result.us; }

std::string FormatSpeeds(const std::vector<CaseResult>& results) {
  std::map<std::string, std::vector<double>> suites;
  for (const CaseResult& result : results) {
    if (!result.recorded_peer || !result.measured() || result.faulty()) continue;
    suites[result.suite].push_back(Speed(result));
  }
  if (suites.empty()) return "";
  std::string text = "The best recorded peer's time over ours:\n";
  for (const auto& [suite, speeds] : suites) {
    double log_sum = 0;
    for (const double speed : speeds) log_sum += std::log(speed);
    absl::StrAppendFormat(&text, "  %-12s geometric mean %.2fx, slowest %.2fx, %d cases\n", suite,
                          std::exp(log_sum / speeds.size()), std::ranges::min(speeds),
                          speeds.size());
  }
  return text;
}

}  // namespace

std::string ResultHeading(bool with_peers) {
  return absl::StrFormat("%-27s %10s %8s %7s %8s %8s %-5s %s%s\n", "case", "us", "sched us", "GB/s",
                         "TFLOP/s", "error", "", with_peers ? " speed " : "", "kernel");
}

std::string FormatResult(const CaseResult& result) {
  const std::string name = absl::StrFormat("%-27s", Printable(result.name));
  if (!result.skipped.empty()) return name + " skipped: " + Printable(result.skipped) + "\n";
  if (!result.failed.empty()) return name + " FAILED: " + Printable(result.failed) + "\n";
  const std::string check = result.check ? absl::StrFormat("%8.1e %-5s", result.check->error,
                                                           result.check->ok ? "ok" : "WRONG")
                                         : absl::StrFormat("%8s %5s", "-", "");
  const std::string speed = result.recorded_peer ? absl::StrFormat("%5.2fx ", Speed(result)) : "";
  return absl::StrFormat("%s %10.2f %8.2f %7.1f %8.3f %s %s%s\n", name, result.us,
                         result.schedule_us, result.gb_per_s, result.tflop_per_s, check, speed,
                         Printable(result.kernel));
}

std::string FormatSummary(const std::vector<CaseResult>& results) {
  const auto count = [&](auto holds) { return std::ranges::count_if(results, holds); };
  return absl::StrFormat("\n%s%d measured, %d skipped, %d failed, %d wrong\n",
                         FormatSpeeds(results),
                         count([](const CaseResult& r) { return r.measured(); }),
                         count([](const CaseResult& r) { return !r.skipped.empty(); }),
                         count([](const CaseResult& r) { return !r.failed.empty(); }),
                         count([](const CaseResult& r) { return r.measured() && r.faulty(); }));
}

}  // namespace quire
