// Holds a backend's results to the meaning of their scenario. It works out masks and positions for
// itself, and shares with the reference backend only the arithmetic of one row.

#pragma once

#include <vector>

#include "absl/status/status.h"
#include "backend/conformance/contents.h"

namespace quire::conformance {

struct SequenceResult {
  std::vector<float> output;           // [q_len, heads, value_dim].
  std::vector<float> lse;              // [q_len, heads], or empty.
  std::vector<float> max_scores = {};  // The same.
};

using Results = std::vector<SequenceResult>;

// Every row must be finite, unless the scenario makes it NaN. The accuracy rule is applied to all
// rows of a small scenario, and in a large one to the first and last token of each sequence and to
// a seeded sample.
absl::Status Judge(const Scenario& scenario, const Contents& contents, const Results& results);

bool SameBits(const SequenceResult& a, const SequenceResult& b);

}  // namespace quire::conformance
