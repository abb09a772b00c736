// The list of cases, and the batches that several files of them start from.

#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "backend/conformance/harness.h"
#include "backend/conformance/options.h"
#include "backend/conformance/scenario.h"

namespace quire::conformance {

struct Case {
  std::string name;
  AttentionConfig config;  // The case is skipped if the backend does not support it.
  int64_t work = 0;
  std::function<absl::Status(Harness&)> run;
};

class CaseList {
 public:
  // Runs the scenario, through Attend or TopKeys, and verifies it.
  void Add(std::string name, const Scenario& scenario);
  // Runs `check` on the scenario instead.
  void Add(std::string name, const Scenario& scenario,
           std::function<absl::Status(Harness&, const Scenario&)> check);

  const std::vector<Case>& cases() const { return cases_; }

 private:
  std::vector<Case> cases_;
};

// Spreads most outputs over e4m3's normal numbers.
inline constexpr float kOutputScale = 0.011;

struct NamedScenario {
  std::string name;
  Scenario scenario;
};

// One small batch for each kind of work that a backend may have a kernel for. Kernels are chosen by
// the rows that share a KV head, which are a sequence's query tokens times the group size.
std::vector<NamedScenario> Workloads();

// Gives each of `options` in turn to the next `each` of `bases` that allow it. A case is named
// `prefix`, the base, "_" and the option.
void AddOptionsInTurn(CaseList& list, const std::string& prefix,
                      const std::vector<NamedScenario>& bases, const std::vector<Option>& options,
                      int each = 1);

void AddSmokeCases(CaseList& list);
void AddShapeCases(CaseList& list);
void AddOptionCases(CaseList& list);
void AddRandomCases(CaseList& list);
void AddLiteralCases(CaseList& list);
void AddPlanCases(CaseList& list);
void AddMemoryCases(CaseList& list);
void AddNumberCases(CaseList& list);
void AddStepCases(CaseList& list);
void AddBadBatchCases(CaseList& list);
void AddCacheCases(CaseList& list);
void AddMergeCases(CaseList& list);
void AddLargeShapeCases(CaseList& list);
void AddKeyRangeCases(CaseList& list);
void AddPackedCases(CaseList& list);
void AddSelectionCases(CaseList& list);
void AddTopKeysCases(CaseList& list);
void AddFp8OutputCases(CaseList& list);

const std::vector<Case>& AllCases();

}  // namespace quire::conformance
