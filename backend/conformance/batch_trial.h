// A scenario's batch on the device: what the trials of Attend and of TopKeys share.

#pragma once

#include "backend/conformance/harness.h"
#include "backend/conformance/paging.h"
#include "backend/conformance/pool.h"
#include "backend/conformance/row_tensor.h"

namespace quire::conformance {

class BatchTrial {
 public:
  BatchTrial(const BatchTrial&) = delete;
  BatchTrial& operator=(const BatchTrial&) = delete;

  const Scenario& scenario() const { return scenario_; }
  const Paging& paging() const { return paging_; }
  const BatchLimits& limits() const { return limits_; }
  const Batch& batch() const { return batch_; }

  // Adds the scenario and the plan's kernels to a failure.
  absl::Status Explain(const absl::Status& status, const Plan* plan) const;

 protected:
  // Uploads the batch but for its table and tree mask. The pool is still empty, and on the host.
  BatchTrial(Scenario scenario, DeviceMemory& memory);
  ~BatchTrial() = default;

  Scenario scenario_;
  DeviceMemory* memory_;
  TokenRows tokens_;
  Paging paging_;
  Pool pool_;
  BatchLimits limits_;
  Batch batch_;

 private:
  void UploadBatch();
  void UploadKeyRanges();
};

template <typename Visit>
void ForEachRow(const Scenario& scenario, int heads, Visit visit) {
  for (int s = 0; s < scenario.size(); ++s) {
    for (int token = 0; token < scenario.sequences[s].q_len; ++token) {
      for (int head = 0; head < heads; ++head) visit(s, token, head);
    }
  }
}

}  // namespace quire::conformance
