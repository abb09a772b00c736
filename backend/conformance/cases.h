// The list of cases, and the batches that several files of them start from.

#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "backend/conformance/harness.h"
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
  // Runs the scenario and verifies it.
  void Add(std::string name, const Scenario& scenario);
  // Runs `check` on the scenario instead.
  void Add(std::string name, const Scenario& scenario,
           std::function<absl::Status(Harness&, const Scenario&)> check);

  const std::vector<Case>& cases() const { return cases_; }

 private:
  std::vector<Case> cases_;
};

struct NamedScenario {
  std::string name;
  Scenario scenario;
};

// One small batch for each kind of work that a backend may have a kernel for. Kernels are chosen by
// the rows that share a KV head, which are a sequence's query tokens times the group size.
std::vector<NamedScenario> Workloads();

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

const std::vector<Case>& AllCases();

}  // namespace quire::conformance
