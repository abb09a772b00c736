#include <array>
#include <cmath>
#include <string_view>
#include <type_traits>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_replace.h"
#include "bench/load/report.h"
#include "util/printable.h"

namespace quire::load {
namespace {

constexpr int kLabelWidth = 12;

// 1234567 as 1,234,567.
std::string Grouped(int64_t number) {
  std::string digits = absl::StrCat(number);
  for (auto at = std::ssize(digits) - 3; at > 0; at -= 3) digits.insert(digits.begin() + at, ',');
  return digits;
}

// To three digits, as in "60 GiB".
std::string Size(int64_t bytes) {
  constexpr std::array kUnits = {"B", "KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  auto amount = static_cast<double>(bytes);
  size_t unit = 0;
  for (; amount >= 999.5; ++unit) amount /= 1024;
  return absl::StrFormat("%.3g %s", amount, kUnits[unit]);
}

// Two decimals, or two digits of a rate below 0.1.
std::string Rate(double rate) {
  return rate < 0.1 ? absl::StrFormat("%.2g", rate) : absl::StrFormat("%.2f", rate);
}

void AddLine(std::string_view label, std::string_view value, std::string& text) {
  absl::StrAppendFormat(&text, "%-*s%s\n", kLabelWidth, label, value);
}

void AddSetup(const Setup& setup, std::string& text) {
  constexpr size_t kLineWidth = 88;
  if (!setup.backend.empty()) {
    AddLine("backend", Printable(absl::StrCat(setup.backend, " on ", setup.device)), text);
  }
  const std::string indent = "\n" + std::string(kLabelWidth, ' ');
  AddLine("model", absl::StrReplaceAll(setup.shape, {{"\n", indent}}), text);
  const auto spell = []<typename Value>(const Value& value) -> std::string {
    if constexpr (std::is_same_v<Value, bool>) {
      return value ? "yes" : "no";
    } else {
      return Printable(absl::StrCat(value));
    }
  };
  std::string_view label = "settings";
  std::string line;
  for (const auto& [name, value] : setup.settings) {
    const std::string item = absl::StrCat(name, "=", std::visit(spell, value));
    if (!line.empty() && line.size() + item.size() >= kLineWidth) {
      AddLine(std::exchange(label, ""), std::exchange(line, ""), text);
    }
    absl::StrAppend(&line, line.empty() ? "" : " ", item);
  }
  AddLine(label, line, text);
}

void AddSweep(const Sweep& sweep, std::string& text) {
  const auto p99 = [](const std::optional<Percentiles>& figures) {
    return figures ? absl::StrFormat("%.2f", figures->p99) : "-";
  };
  absl::StrAppendFormat(&text, "\n%12s %12s %12s\n", "requests/s", "TTFT p99", "TPOT p99");
  for (const Trial& trial : sweep.trials) {
    absl::StrAppendFormat(
        &text, "%12s %12s %12s  %s\n",
        std::isinf(trial.rate) ? "all at once" : absl::StrFormat("%.3f", trial.rate),
        p99(trial.summary.ttft), p99(trial.summary.tpot), trial.met ? "met" : "missed");
  }
  absl::StrAppendFormat(
      &text, "Highest rate with p99 TTFT within %g ms and p99 TPOT within %g ms: %s\n",
      sweep.objective.ttft, sweep.objective.tpot,
      sweep.best ? absl::StrFormat("%.3f requests/s", sweep.trials[*sweep.best].rate) : "none");
}

void AddSizes(std::span<const Summary> sizes, bool timed, std::string& text) {
  const auto add_row = [&](const std::vector<std::string>& cells) {
    for (const std::string& cell : cells) absl::StrAppendFormat(&text, "%13s", cell);
    text += "\n";
  };
  text += "\n";
  std::vector<std::string> row = {"cache", "host tier", "hit rate", "cached", "not served"};
  if (timed) row.insert(row.end(), {"TTFT p50 ms", "TTFT p99 ms"});
  add_row(row);
  for (const Summary& size : sizes) {
    row = {Size(size.cache_bytes.value_or(0)),
           size.host_cache_bytes > 0 ? Size(size.host_cache_bytes) : "none",
           absl::StrFormat("%.1f%%", 100 * size.hit_rate()), Grouped(size.cached_tokens),
           Grouped(size.total - size.succeeded)};
    if (size.ttft) {
      row.push_back(absl::StrFormat("%.2f", size.ttft->p50));
      row.push_back(absl::StrFormat("%.2f", size.ttft->p99));
    }
    add_row(row);
  }
  text += "The rest is of the last of these runs.\n";
}

void AddCache(const Summary& summary, std::string& text) {
  std::string line = summary.cache_bytes ? Size(*summary.cache_bytes) : "room for everything";
  if (summary.held_bytes) absl::StrAppend(&line, ", which came to ", Size(*summary.held_bytes));
  if (summary.host_cache_bytes > 0) {
    absl::StrAppend(&line, ", and a host tier of ", Size(summary.host_cache_bytes), " that found ",
                    Grouped(summary.host_cached_tokens), " of the cached tokens");
  }
  AddLine("cache", line, text);
}

void AddCounts(const Summary& summary, std::string& text) {
  const auto add_tally = [&](std::string_view what, const Tally& tally) {
    if (tally.count == 0) return;
    AddLine("", absl::StrFormat("%d %s, first: %s", tally.count, what, Printable(tally.example)),
            text);
  };
  AddLine(
      "requests",
      absl::StrFormat("%s succeeded, %s failed, %s skipped, in %.2f s", Grouped(summary.succeeded),
                      Grouped(summary.failed), Grouped(summary.skipped.count), summary.seconds),
      text);
  if (summary.skipped_seconds > 0) {
    AddLine(
        "",
        absl::StrFormat("%.2f s of that were idle, and not waited for", summary.skipped_seconds),
        text);
  }
  for (const auto& [status, tally] : summary.failures) add_tally(status, tally);
  add_tally("skipped", summary.skipped);
  AddLine("tokens",
          absl::StrFormat("%s cached of %s input (hit rate %.1f%%), %s output",
                          Grouped(summary.cached_tokens), Grouped(summary.input_tokens),
                          100 * summary.hit_rate(), Grouped(summary.output_tokens)),
          text);
  AddCache(summary, text);
  if (summary.checked_rows > 0) {
    AddLine("check",
            absl::StrFormat("%s rows compared with float64, %s wrong",
                            Grouped(summary.checked_rows), Grouped(summary.wrong_rows.count)),
            text);
    add_tally("wrong", summary.wrong_rows);
  }
}

// By which a reader can tell whether the trace's times were read in the right unit.
void AddPace(const Summary& summary, std::string& text) {
  const std::string count =
      Grouped(summary.total) + (summary.total == 1 ? " request" : " requests");
  AddLine("requests/s",
          summary.offered_rate ? Rate(*summary.offered_rate) + " offered, over " + count
                               : "unknown: " + count + " at one instant",
          text);
}

void AddSpeed(const Summary& summary, double step_overhead_ms, std::string& text) {
  AddLine("steps",
          absl::StrCat(Grouped(summary.steps), ", with ", Grouped(summary.preemptions),
                       " preemptions and at most ",
                       summary.peak_pages ? Grouped(*summary.peak_pages) : "?", " pages in use"),
          text);
  std::string rates;
  if (summary.offered_rate) absl::StrAppend(&rates, Rate(*summary.offered_rate), " offered, ");
  if (summary.sent_rate) absl::StrAppend(&rates, Rate(*summary.sent_rate), " sent, ");
  absl::StrAppend(&rates, Rate(summary.PerSecond(summary.succeeded)), " achieved");
  AddLine("requests/s", rates, text);
  const auto per_second = [&](int64_t count) {
    return Grouped(std::llround(summary.PerSecond(count)));
  };
  AddLine("tokens/s",
          absl::StrCat(per_second(summary.input_tokens + summary.output_tokens), ", of which ",
                       per_second(summary.output_tokens), " output"),
          text);
  if (!summary.ttft) return;

  absl::StrAppendFormat(&text, "\n%-*s%10s %10s %10s %10s\n", kLabelWidth, "ms", "p50", "p90",
                        "p99", "max");
  for (const auto& [label, figures] : {std::pair{"TTFT", summary.ttft},
                                       {"TPOT", summary.tpot},
                                       {"latency", summary.latency},
                                       {"send lag", summary.send_lag}}) {
    if (!figures) continue;
    AddLine(label,
            absl::StrFormat("%10.2f %10.2f %10.2f %10.2f", figures->p50, figures->p90, figures->p99,
                            figures->max),
            text);
  }
  text += step_overhead_ms > 0
              ? absl::StrFormat(
                    "\nTimes are attention's, plus %g ms a step for the rest of the model.\n",
                    step_overhead_ms)
              : "\nTimes are for attention only. --step-overhead can stand for the rest of the "
                "model.\n";
}

}  // namespace

std::string ReportText(const Setup& setup, const Summary& summary, const Series& series) {
  std::string text;
  AddSetup(setup, text);
  if (series.sweep != nullptr) AddSweep(*series.sweep, text);
  if (!series.sizes.empty()) AddSizes(series.sizes, !setup.backend.empty(), text);
  text += "\n";
  AddCounts(summary, text);
  if (setup.backend.empty()) {
    AddLine("pages", Grouped(summary.peak_pages.value_or(0)) + " hold a prefix at the end", text);
    if (setup.from_trace) AddPace(summary, text);
  } else {
    AddSpeed(summary, setup.step_overhead_ms, text);
  }
  if (setup.from_trace && !summary.has_prefixes) absl::StrAppend(&text, "\n", kNoPrefixData, "\n");
  return text;
}

}  // namespace quire::load
