// Memory that must not matter, and arguments that point where they should not.

#include <algorithm>

#include "backend/conformance/cases.h"
#include "backend/conformance/trial.h"
#include "util/status_macros.h"

namespace quire::conformance {
namespace {

absl::Status CheckUnusedSlots(Harness& harness, Scenario scenario) {
  scenario.poison = Poison::kZero;
  QUIRE_ASSIGN_OR_RETURN(const Results clean, Run(harness, scenario));
  for (const Poison poison : {Poison::kNaN, Poison::kInfinity}) {
    scenario.poison = poison;
    QUIRE_ASSIGN_OR_RETURN(const Results results, Run(harness, scenario));
    if (!std::ranges::equal(results, clean, SameBits)) {
      return Failure("%s\nthe bits depend on what unused slots hold", scenario.ToString());
    }
  }
  return absl::OkStatus();
}

absl::Status CheckMisaligned(Harness& harness, Scenario scenario) {
  for (const char* tensor : {"query", "append.keys", "append.values", "output"}) {
    scenario.misaligned = tensor;
    if (const absl::Status status = Run(harness, scenario).status(); !status.ok()) {
      QUIRE_RETURN_IF_ERROR(ExpectRefusal(status, tensor));
    }
  }
  scenario.misaligned.clear();
  return Run(harness, scenario).status();
}

absl::Status CheckForeignQuery(Harness& harness, const Scenario& scenario, const void* query) {
  DeviceMemory memory(harness);
  const Trial trial(scenario, memory);
  QUIRE_ASSIGN_OR_RETURN(const GuardedPlan plan, GuardedPlan::Prepare(harness, trial, memory));
  AttendArgs args = trial.args();
  args.query.data = query;
  return ExpectRefusal(plan.ScheduleAndAttend(trial.batch(), args, harness.stream()), "query");
}

absl::Status CheckHostQuery(Harness& harness, const Scenario& scenario) {
  if (harness.on_host()) return CheckForeignQuery(harness, scenario, nullptr);
  QUIRE_ASSIGN_OR_RETURN(const Buffer on_host, OpenHostDevice()->Allocate(1 << 20));
  return CheckForeignQuery(harness, scenario, on_host.get());
}

absl::Status CheckTwoDevices(Harness& harness, const Scenario& scenario) {
  Harness second = harness.OnNextDevice();
  if (harness.on_host() || !second.Open().ok()) return Skip("this case needs two GPUs");
  QUIRE_RETURN_IF_ERROR(Run(second, scenario).status());
  QUIRE_RETURN_IF_ERROR(Run(harness, scenario).status());
  DeviceMemory elsewhere(second);
  return CheckForeignQuery(harness, scenario, elsewhere.Allocate(1 << 20));
}

}  // namespace

void AddMemoryCases(CaseList& list) {
  for (auto [name, scenario] : Workloads()) {
    const int q_len = std::min(scenario.LongestQuery(), 19);
    scenario.config.page_size = 16;
    scenario.sequences = {{q_len, 19}, {q_len, 131}};
    list.Add("UnusedSlots" + name, scenario, CheckUnusedSlots);
    scenario.config.kv_type = DType::kFloat8E4M3;
    list.Add("UnusedFp8Slots" + name, scenario, CheckUnusedSlots);
  }

  const Scenario mixed = {.config = Gqa(4, 1, 64), .sequences = {{1, 9}, {40, 40}}, .append = true};
  list.Add("MisalignedTensors", mixed, CheckMisaligned);
  Scenario to_fp8 = mixed;
  to_fp8.output_scale = kOutputScale;
  list.Add("Fp8OutputMisalignedTensors", to_fp8, CheckMisaligned);
  list.Add("QueryOutsideTheDevice", mixed, CheckHostQuery);
  list.Add("TwoDevices", {Gqa(2, 2, 256), {{256, 256}}}, CheckTwoDevices);
}

}  // namespace quire::conformance
