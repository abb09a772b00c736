#include "bench/load/sweep.h"

#include <cmath>
#include <limits>

#include "absl/strings/str_format.h"
#include "util/status_macros.h"

namespace quire::load {

bool Objective::MetBy(const Summary& summary) const {
  return summary.Verdict().ok() && summary.ttft->p99 <= ttft &&
         (!summary.tpot || summary.tpot->p99 <= tpot);
}

const Summary& Sweep::Shown() const {
  const Summary& last = trials.back().summary;
  return best && last.Verdict().ok() ? trials[*best].summary : last;
}

absl::Status Sweep::Verdict() const {
  QUIRE_RETURN_IF_ERROR(Shown().Verdict());
  if (best) return absl::OkStatus();
  return absl::FailedPreconditionError(
      absl::StrFormat("no rate down to %.3g requests/s meets the objective; raise --max-ttft or "
                      "--max-tpot",
                      trials.back().rate));
}

Sweep RunSweep(const Objective& objective, const std::function<Summary(double rate)>& run) {
  constexpr double kPrecision = 1.05;
  constexpr double kLowestShare = 1.0 / 16;  // Of the throughput. Each halving doubles a trial.
  Sweep sweep = {.objective = objective};
  const auto attempt = [&](double rate) {
    Trial& trial = sweep.trials.emplace_back(Trial{.rate = rate, .summary = run(rate)});
    trial.met = objective.MetBy(trial.summary);
    return trial.summary.Verdict().ok();
  };
  if (!attempt(std::numeric_limits<double>::infinity())) return sweep;
  const Summary& burst = sweep.trials.back().summary;
  const double throughput = burst.PerSecond(burst.succeeded);

  double met = 0;
  double missed = throughput;
  for (double rate = throughput; rate >= throughput * kLowestShare && attempt(rate);) {
    (sweep.trials.back().met ? met : missed) = rate;
    if (sweep.trials.back().met) sweep.best = sweep.trials.size() - 1;
    if (missed <= met * kPrecision) break;
    rate = met > 0 ? std::sqrt(met * missed) : rate / 2;
  }
  return sweep;
}

}  // namespace quire::load
