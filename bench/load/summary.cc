#include "bench/load/summary.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"

namespace quire::load {
namespace {

std::optional<Percentiles> PercentilesOf(std::vector<double> seconds) {
  if (seconds.empty()) return std::nullopt;
  std::ranges::sort(seconds);
  const auto at = [&](size_t percent) {
    return 1e3 * seconds[(percent * seconds.size() + 99) / 100 - 1];
  };
  return Percentiles{.p50 = at(50), .p90 = at(90), .p99 = at(99), .max = at(100)};
}

std::optional<double> RateOf(const std::vector<double>& times) {
  if (times.empty()) return std::nullopt;
  const auto [first, last] = std::ranges::minmax(times);
  if (first == last) return std::nullopt;
  return static_cast<double>(times.size() - 1) / (last - first);
}

}  // namespace

void Tally::Add(const absl::Status& reason) {
  if (count++ == 0) example = reason.ok() ? "the run ended first" : std::string(reason.message());
}

void Summary::AddSuccess(const Request& request, int32_t cached) {
  ++succeeded;
  input_tokens += request.input_tokens;
  output_tokens += request.output_tokens;
  cached_tokens += cached;
}

double Summary::PerSecond(int64_t count) const {
  return seconds > 0 ? static_cast<double>(count) / seconds : 0;
}

double Summary::hit_rate() const {
  return static_cast<double>(cached_tokens) /
         static_cast<double>(std::max<int64_t>(input_tokens, 1));
}

absl::Status Summary::Verdict() const {
  if (wrong_rows.count > 0) {
    return absl::InternalError(
        absl::StrFormat("%d of %d checked rows are wrong", wrong_rows.count, checked_rows));
  }
  if (failed > 0) {
    return absl::UnknownError(absl::StrFormat("%d of %d requests failed", failed, total));
  }
  if (interrupted) return absl::CancelledError("interrupted; the report covers what had ended");
  if (succeeded == 0) return absl::FailedPreconditionError("every request was skipped");
  return absl::OkStatus();
}

Summary Summarise(std::span<const Request> requests, std::span<const Outcome> outcomes) {
  Summary summary = {.total = std::ssize(requests)};
  std::vector<double> scheduled, sent, send_lag, ttft, tpot, latency;
  for (size_t index = 0; index < requests.size(); ++index) {
    const Request& request = requests[index];
    const Outcome& outcome = outcomes[index];
    summary.has_prefixes |= request.shared_tokens > 0;
    summary.preemptions += outcome.preemptions;
    summary.seconds = std::max(summary.seconds, outcome.finished);
    if (outcome.sent) {
      scheduled.push_back(*outcome.scheduled);
      sent.push_back(*outcome.sent);
      send_lag.push_back(*outcome.sent - *outcome.scheduled);
    }
    if (outcome.fate == Fate::kFailed) {
      ++summary.failed;
      summary.failures[absl::StatusCodeToString(outcome.reason.code())].Add(outcome.reason);
    } else if (outcome.fate != Fate::kSucceeded) {
      summary.skipped.Add(outcome.reason);
    } else {
      summary.AddSuccess(request, outcome.cached_tokens);
      if (!outcome.scheduled) continue;
      ttft.push_back(outcome.first_token - *outcome.scheduled);
      latency.push_back(outcome.finished - *outcome.scheduled);
      if (request.output_tokens > 1) {
        tpot.push_back((outcome.finished - outcome.first_token) / (request.output_tokens - 1));
      }
    }
  }
  summary.offered_rate = RateOf(scheduled);
  summary.sent_rate = RateOf(sent);
  summary.ttft = PercentilesOf(std::move(ttft));
  summary.tpot = PercentilesOf(std::move(tpot));
  summary.latency = PercentilesOf(std::move(latency));
  summary.send_lag = PercentilesOf(std::move(send_lag));
  return summary;
}

}  // namespace quire::load
