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

// Resolves what the options of `scenario` exclude in each other, or ask of its lengths.
void Reconcile(Scenario& scenario);

}  // namespace quire::conformance
