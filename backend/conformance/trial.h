// A scenario's arguments on the device, and the check of what a backend made of them.

#pragma once

#include <memory>
#include <optional>
#include <set>

#include "backend/conformance/batch_trial.h"
#include "backend/conformance/contents.h"
#include "backend/conformance/harness.h"
#include "backend/conformance/judge.h"
#include "backend/conformance/pool.h"
#include "backend/conformance/row_tensor.h"

namespace quire::conformance {

class Trial : public BatchTrial {
 public:
  // Uploads everything. memory.Finish() says whether that worked.
  Trial(Scenario scenario, DeviceMemory& memory);

  const AttendArgs& args() const { return args_; }

  // Waits for the results, checks that nothing around them was written, and erases them.
  absl::StatusOr<Results> TakeResults();

  // TakeResults and Judge, and that an append left exactly the right bytes in the cache.
  // Results with the bits of `known_good` are not judged again.
  absl::StatusOr<Results> Verify(const Results& known_good = {});

  // Takes the appended tokens out of the device's cache again.
  void UndoAppend();

 private:
  RowTensor NewTensor(const std::string& name, DType type, int heads, int dim) const;
  // Uploads elements `first` to `end` of the rows that `row_of(sequence, token, head)` gives.
  template <typename RowOf>
  InputRows UploadRows(const std::string& name, int heads, int first, int end, RowOf row_of);

  std::set<int64_t> AppendedSlots() const;
  void FillPool(bool new_tokens);
  void UploadCache();
  void UploadTreeMask();
  void UploadSelection();
  void UploadQuery();
  void UploadNewTokens();
  void UploadScoreOptions();
  void ClearRefusedRows();

  Contents contents_;
  std::optional<Pool> pool_before_append_;  // pool_ is as an append leaves it.
  RowTensor output_;
  RowTensor lse_;
  RowTensor max_scores_;
  AttendArgs args_;
};

// A plan whose workspace has exactly the size asked for, starts dirty and is followed by a guard.
struct GuardedPlan {
  // Skips the case if it needs a feature that the backend does not declare.
  static absl::StatusOr<GuardedPlan> Prepare(Harness& harness, const BatchTrial& trial,
                                             DeviceMemory& memory, const AttendArgs& args = {});
  static absl::StatusOr<GuardedPlan> Prepare(Harness& harness, const Trial& trial,
                                             DeviceMemory& memory) {
    return Prepare(harness, trial, memory, trial.args());
  }

  absl::Status ScheduleAndAttend(const Batch& batch, const AttendArgs& args, Stream stream) const;
  absl::Status ScheduleAndAttend(const Batch& batch, const TopKeysArgs& args, Stream stream) const;
  // After ScheduleAndAttend, on the same batch.
  absl::Status NextLayer(const Batch& batch, const AttendArgs& args, Stream stream) const;
  absl::Status NextLayer(const Batch& batch, const TopKeysArgs& args, Stream stream) const;
  absl::Status CheckGuard(DeviceMemory& memory) const;

  std::unique_ptr<Plan> plan;
  Workspace workspace;
  bool one_call = false;  // As in Scenario.
};

// Runs a scenario and verifies it, then attends again, as a second layer would, for the same bits.
// Unless it is a large one on the host, it also runs through AttendOnce.
absl::StatusOr<Results> Run(Harness& harness, const Scenario& scenario);

// Puts one position of a sequence, on every KV head, in `slot`.
void StoreToken(const Scenario& scenario, const Contents& contents, int sequence, int position,
                int64_t slot, Pool& pool);

// The FP8 scales of `contents` as a cache refers to them.
void UploadScales(const Scenario& scenario, const Contents& contents, KvCache& cache,
                  DeviceMemory& memory);

}  // namespace quire::conformance
