#include "bench/harness/selection.h"

#include <re2/re2.h>

#include <algorithm>
#include <set>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "bench/harness/built_in.h"
#include "util/status_macros.h"
#include "util/text_file.h"

namespace quire {
namespace {

// Replaces `name` in `suites` by the suites of `cases`.
void Expand(const char* name, const std::vector<Workload>& cases, std::set<std::string>& suites) {
  if (suites.erase(name) == 0) return;
  for (const Workload& workload : cases) suites.insert(workload.suite);
}

absl::StatusOr<std::vector<Workload>> LoadBuiltIn(std::set<std::string>& suites) {
  QUIRE_ASSIGN_OR_RETURN(std::vector<Workload> cases, ParseWorkloads(built_in::kScoredWorkloads));
  QUIRE_ASSIGN_OR_RETURN(const auto extra, ParseWorkloads(built_in::kExtraWorkloads));
  QUIRE_ASSIGN_OR_RETURN(const auto models, ParseWorkloads(built_in::kModelWorkloads));
  QUIRE_ASSIGN_OR_RETURN(std::vector<Workload> steps, ParseWorkloads(built_in::kStepWorkloads));
  Expand(kScoredSuites, cases, suites);
  Expand(kStepSuites, steps, suites);
  for (Workload& step : steps) step.as_step = true;
  cases.insert(cases.end(), extra.begin(), extra.end());
  cases.insert(cases.end(), models.begin(), models.end());
  cases.insert(cases.end(), steps.begin(), steps.end());
  return cases;
}

absl::Status KeepSuites(const std::set<std::string>& suites, std::vector<Workload>& cases) {
  if (suites.empty()) return absl::OkStatus();
  std::set<std::string> known;
  for (const Workload& workload : cases) known.insert(workload.suite);
  for (const std::string& suite : suites) {
    if (known.contains(suite)) continue;
    return absl::InvalidArgumentError(Printable(absl::StrFormat(
        "there is no suite \"%s\"; the suites are %s", suite, absl::StrJoin(known, ", "))));
  }
  std::erase_if(cases, [&](const Workload& workload) { return !suites.contains(workload.suite); });
  return absl::OkStatus();
}

// A server takes the filter from its clients, so matching must take linear time, as RE2's does.
absl::Status KeepMatches(const std::string& filter, std::vector<Workload>& cases) {
  const RE2 expression(filter, RE2::Quiet);
  if (!expression.ok()) {
    return absl::InvalidArgumentError(Printable(absl::StrFormat(
        "filter \"%.200s\" is not a regular expression: %.200s", filter, expression.error())));
  }
  std::erase_if(cases, [&](const Workload& c) { return !RE2::PartialMatch(c.name, expression); });
  if (!cases.empty()) return absl::OkStatus();
  return absl::InvalidArgumentError(absl::StrFormat(
      "filter \"%.200s\" matches no case; `quire bench --list` names them", Printable(filter)));
}

}  // namespace

absl::StatusOr<std::vector<Workload>> SelectWorkloads(const CaseSelection& selection) {
  if (selection.dtype == DType::kFloat8E4M3) {
    return absl::InvalidArgumentError(
        "dtype is fp8, which only a cache can be; use fp16, bf16 or fp32, or the suite fp8");
  }
  std::set<std::string> suites(selection.suites.begin(), selection.suites.end());
  QUIRE_ASSIGN_OR_RETURN(std::vector<Workload> cases, selection.workloads.empty()
                                                          ? LoadBuiltIn(suites)
                                                          : ParseWorkloads(selection.workloads));
  QUIRE_RETURN_IF_ERROR(KeepSuites(suites, cases));
  QUIRE_RETURN_IF_ERROR(KeepMatches(selection.filter, cases));
  for (Workload& workload : cases) {
    workload.as_step |= selection.as_steps;
    if (!selection.dtype) continue;
    AttentionConfig& config = workload.config;
    if (config.kv_type == config.query_type) config.kv_type = *selection.dtype;
    config.query_type = *selection.dtype;
  }
  return cases;
}

}  // namespace quire
