#include "backend/conformance/cases.h"

#include <utility>

#include "absl/strings/str_cat.h"
#include "backend/conformance/index_trial.h"
#include "backend/conformance/trial.h"
#include "backend/kv_format.h"

namespace quire::conformance {

void CaseList::Add(std::string name, const Scenario& scenario) {
  Add(std::move(name), scenario, [](Harness& harness, const Scenario& given) {
    return IsIndex(given.config) ? RunTopKeys(harness, given).status()
                                 : Run(harness, given).status();
  });
}

void CaseList::Add(std::string name, const Scenario& scenario,
                   std::function<absl::Status(Harness&, const Scenario&)> check) {
  cases_.push_back({.name = std::move(name),
                    .config = scenario.config,
                    .work = scenario.Work(),
                    .run = [scenario, check = std::move(check)](Harness& harness) {
                      return check(harness, scenario);
                    }});
}

std::vector<NamedScenario> Workloads() {
  const std::vector<Sequence> mixed = {{1, 300}, {70, 70}, {4, 131}, {0, 20}, {1, 1},
                                       {9, 200}, {1, 0},   {33, 97}, {5, 2},  {1, 600}};
  return {
      {"Decode", {Gqa(8, 2, 128), Uniform(1, {1100, 1, 17, 0, 64, 333})}},
      {"Draft", {Gqa(16, 2, 128, DType::kBFloat16), {{8, 400}, {3, 3}, {5, 130}, {4, 257}}}},
      {"Chunk", {Gqa(8, 2, 128), {{40, 290}, {17, 17}, {64, 130}}}},
      {"Prefill", {Gqa(4, 2, 128, DType::kBFloat16), {{300, 300}, {129, 129}, {260, 700}}}},
      {"Mixed", {Gqa(8, 2, 64), mixed}},
      {"LatentDecode", {Latent(16), Uniform(1, {700, 1, 65, 0, 256})}},
      {"LatentDraft", {Latent(64, DType::kFloat16), {{2, 330}, {1, 64}, {2, 129}}}},
      {"LatentMixed", {Latent(16), {{37, 150}, {1, 200}, {0, 9}, {3, 70}, {20, 20}}}},
  };
}

void AddOptionsInTurn(CaseList& list, const std::string& prefix,
                      const std::vector<NamedScenario>& bases, const std::vector<Option>& options,
                      int each) {
  size_t turn = 0;
  for (const Option& option : options) {
    int added = 0;
    for (size_t tried = 0; tried < bases.size() && added < each; ++tried) {
      auto [name, scenario] = bases[turn++ % bases.size()];
      if (!TryOption(option, scenario)) continue;
      list.Add(absl::StrCat(prefix, name, "_", option.name), scenario);
      ++added;
    }
  }
}

const std::vector<Case>& AllCases() {
  static const CaseList* const all = [] {
    auto* list = new CaseList;
    // Bad batches come last, since they are the likeliest to ruin the device.
    for (const auto add :
         {AddSmokeCases, AddCacheCases, AddMergeCases, AddShapeCases, AddOptionCases,
          AddLiteralCases, AddPlanCases, AddRandomCases, AddStepCases, AddNumberCases,
          AddMemoryCases, AddLargeShapeCases, AddKeyRangeCases, AddPackedCases, AddSelectionCases,
          AddTopKeysCases, AddFp8OutputCases, AddBadBatchCases}) {
      add(*list);
    }
    return list;
  }();
  return all->cases();
}

}  // namespace quire::conformance
