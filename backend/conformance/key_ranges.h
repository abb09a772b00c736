// The key ranges that a scenario's rule gives its queries.

#pragma once

#include <cstdint>

#include "backend/conformance/scenario.h"

namespace quire::conformance {

// Inclusive, and empty if last < first.
struct Bounds {
  int64_t first = 0;
  int64_t last = -1;

  bool contains(int64_t position) const { return position >= first && position <= last; }
  int64_t size() const { return last < first ? 0 : last - first + 1; }
};

// As the batch gives them. REQUIRES: the scenario has key ranges.
Bounds GivenRange(const Scenario& scenario, int sequence, int token);

// The keys that the token's mask allows, by key ranges or without. Slots have no mask.
// REQUIRES: the scenario has no tree mask.
Bounds SeenKeys(const Scenario& scenario, int sequence, int token);

}  // namespace quire::conformance
