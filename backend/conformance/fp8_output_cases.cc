// Outputs in e4m3, from each kind of work. The steps of servers and the bad batches have more.

#include <vector>

#include "absl/strings/str_cat.h"
#include "backend/conformance/cases.h"

namespace quire::conformance {
namespace {

std::vector<NamedScenario> Bases() {
  std::vector<NamedScenario> bases = Workloads();
  std::vector<Sequence> sharing = Uniform(1, {2060, 2049, 2200, 2100, 2304, 90});
  for (const int s : {0, 1, 2, 3, 4}) sharing[s].prefix_len = 2048;
  AttentionConfig expanded = Gqa(4, 4, 192, DType::kBFloat16);
  expanded.value_dim = 128;
  const std::vector<Sequence> mixed = {{1, 700}, {150, 150}, {3, 40}};
  bases.insert(bases.end(), {{"SharedPrefix", {Gqa(8, 2, 128), sharing}},
                             {"OneLongDecode", {Gqa(8, 2, 128), {{1, 9000}}}},
                             {"ExpandedLatent", {expanded, mixed}},
                             {"Dim72", {Gqa(6, 3, 72), mixed}},
                             {"Dim256", {Gqa(4, 2, 256), mixed}}});
  for (NamedScenario& base : bases) base.scenario.output_scale = kOutputScale;
  return bases;
}

}  // namespace

void AddFp8OutputCases(CaseList& list) {
  const std::vector<NamedScenario> bases = Bases();
  for (const NamedScenario& base : bases) {
    const auto add = [&](const char* variant, void (*change)(Scenario&)) {
      Scenario scenario = base.scenario;
      change(scenario);
      list.Add(absl::StrCat("Fp8Output", base.name, variant), scenario);
    };
    add("", [](Scenario& /*s*/) {});
    add("Saturated", [](Scenario& s) { s.output_scale /= 64; });
    add("Subnormal", [](Scenario& s) { s.output_scale = 23; });
    add("Split", [](Scenario& s) { s.kv_splits = 5; });
    add("BehindANan", [](Scenario& s) {
      s.config.kv_type = DType::kFloat8E4M3;
      s.nan = {.position = s.sequences[0].kv_len - 1};
    });
  }
  AddOptionsInTurn(list, "Fp8Output", bases, Options());
}

}  // namespace quire::conformance
