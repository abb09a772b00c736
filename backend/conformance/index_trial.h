// A TopKeys scenario's arguments on the device, and the check of what a backend made of them.

#pragma once

#include <cstdint>
#include <vector>

#include "backend/conformance/batch_trial.h"
#include "backend/conformance/index_contents.h"

namespace quire::conformance {

// Each sequence's [q_len, k].
using IndexResults = std::vector<std::vector<int32_t>>;

class IndexTrial : public BatchTrial {
 public:
  // Uploads everything. memory.Finish() says whether that worked.
  IndexTrial(Scenario scenario, DeviceMemory& memory);

  const TopKeysArgs& args() const { return args_; }

  // Waits for the results, checks that nothing around them was written, and erases them.
  absl::StatusOr<IndexResults> TakeResults();
  // TakeResults, and then every token is judged.
  absl::StatusOr<IndexResults> Verify();

 private:
  void UploadCache();
  void UploadQueries();

  IndexContents contents_;
  RowTensor entries_;
  TopKeysArgs args_;
};

// Runs a scenario and verifies it, and then again, as a second layer would, for the same result.
absl::StatusOr<IndexResults> RunTopKeys(Harness& harness, const Scenario& scenario);

}  // namespace quire::conformance
