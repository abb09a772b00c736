// What the cases of plain and of packed caches share.

#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

#include "absl/functional/function_ref.h"
#include "backend/conformance/trial.h"

namespace quire::conformance {

// Puts the scenario before the message of a failure.
absl::Status Explained(const Scenario& scenario, const absl::Status& status);

// The bytes of a page that a copy moves, in the same order for every page.
using PageRuns = std::vector<std::span<std::byte>>;

// Any bytes at all, NaN included, must survive, and the padding between them must not be touched.
absl::Status CheckPageCopies(Harness& harness, const Scenario& scenario, int64_t pages,
                             absl::FunctionRef<PageRuns(Pool&, int64_t page)> runs_of);

}  // namespace quire::conformance
