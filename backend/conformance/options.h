// Every option and layout, as an edit of a scenario.

#pragma once

#include <functional>
#include <string>
#include <vector>

#include "backend/conformance/scenario.h"

namespace quire::conformance {

struct Option {
  std::string name;
  std::function<void(Scenario&)> apply;
};

std::vector<Option> Options();

// Applies an option and reconciles the result. False, with no change, if the scenario's key ranges,
// selection or cache format exclude it.
bool TryOption(const Option& option, Scenario& scenario);

// As an engine declares them: far beyond the batch in hand.
void LoosenLimits(Scenario& scenario, int max_query_len);

// Resolves what the options of `scenario` exclude in each other, or ask of its lengths.
void Reconcile(Scenario& scenario);

}  // namespace quire::conformance
