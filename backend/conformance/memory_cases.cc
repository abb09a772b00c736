// Memory that must not matter, and arguments that point where they should not.

#include <algorithm>

#include "backend/conformance/cases.h"
#include "backend/conformance/trial.h"
#include "quire/validation.h"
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

// A host backend refuses each bad batch. One that cannot see the values runs it without a fault.
// Either way the plan is then as good as before.
// REQUIRES: `scenario` has one sequence of two full pages, and a pool of 8.
absl::Status CheckBadIndices(Harness& harness, const Scenario& scenario) {
  constexpr int64_t kHuge = 1 << 30;
  struct Bad {
    int64_t kv_len;
    std::vector<int64_t> entries;
    std::string field;
  };
  const int64_t full = scenario.sequences[0].kv_len;
  DeviceMemory memory(harness);
  Trial trial(scenario, memory);
  QUIRE_ASSIGN_OR_RETURN(const GuardedPlan plan, GuardedPlan::Prepare(harness, trial, memory));
  const auto run = [&](const Batch& batch) {
    const absl::Status status = plan.ScheduleAndAttend(batch, trial.args(), harness.stream());
    return status.ok() ? memory.Finish() : status;
  };
  for (const Bad& bad : {Bad{full + 1, {1, 7}, "kv_lens"},
                         {kHuge, {1, 7}, "kv_lens"},
                         {-5, {1, 7}, "kv_lens"},
                         {full, {1, 8}, "pages.entries"},
                         {full, {kHuge, -kHuge}, "pages.entries"}}) {
    Batch batch = trial.batch();
    batch.kv_lens = memory.UploadIndices({bad.kv_len}, false);
    batch.pages.entries = memory.UploadIndices(bad.entries, false);
    QUIRE_RETURN_IF_ERROR(
        ExpectRefusal(ValidateBatch(harness.device(), scenario.config, trial.limits(), batch,
                                    trial.args().cache.num_pages, harness.stream()),
                      bad.field));
    const absl::Status status = run(batch);
    QUIRE_RETURN_IF_ERROR(trial.Explain(
        harness.on_host() ? ExpectRefusal(status, bad.field) : status, plan.plan.get()));
  }
  Batch oversized = trial.batch();
  ++oversized.num_sequences;
  QUIRE_RETURN_IF_ERROR(ExpectRefusal(run(oversized), "max_sequences"));
  QUIRE_RETURN_IF_ERROR(run(trial.batch()));
  QUIRE_RETURN_IF_ERROR(trial.Explain(trial.Verify().status(), plan.plan.get()));
  return plan.CheckGuard(memory);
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
  list.Add("QueryOutsideTheDevice", mixed, CheckHostQuery);
  list.Add("TwoDevices", {Gqa(2, 2, 256), {{256, 256}}}, CheckTwoDevices);

  // Last, since these are the likeliest to ruin the device.
  for (auto [name, scenario] : std::vector<NamedScenario>{{"Decode", {Gqa(4, 1, 128), {{1, 32}}}},
                                                          {"Prefill", {Gqa(4, 1, 128), {{32, 32}}}},
                                                          {"Latent", {Latent(64), {{1, 128}}}}}) {
    scenario.capacity.pages = 8;
    list.Add("SmokeBadIndices" + name, scenario, CheckBadIndices);
  }
}

}  // namespace quire::conformance
