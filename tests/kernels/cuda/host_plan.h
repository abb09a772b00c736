// Runs the GPU's survey and planner, or its rules for doing without them, on the host. The
// workspace has exactly the reported size.

#pragma once

#include <cstdint>
#include <vector>

#include "backend/cuda/direct.h"
#include "backend/cuda/selection.h"
#include "kernels/cuda/planner/params.h"
#include "quire/types.h"

namespace quire {

inline constexpr cuda::Gpu kH200 = {cuda::ArchOf(90), 132};
inline constexpr cuda::Gpu kSm86 = {cuda::ArchOf(86), 82};

// The next so many keys of sequence s are on the same pages as those of its group, s % groups. The
// first `odd` sequences share nothing from here on.
struct PrefixLevel {
  int32_t keys = 0;
  int32_t groups = 1;
  int32_t odd = 0;
};

struct PlannedStep {
  AttentionConfig config = {.query_heads = 32, .kv_heads = 8, .key_dim = 128, .value_dim = 128};
  cuda::Gpu gpu = kH200;
  std::vector<int32_t> q_lens;
  std::vector<int32_t> kv_lens;
  std::vector<PrefixLevel> prefixes = {};
  int32_t forced_parts = 0;
  bool may_be_direct = false;
  int32_t chunk = 0;  // If above 0, key ranges keep each query within its chunk of so many keys.
};

class HostPlan {
 public:
  explicit HostPlan(const PlannedStep& step);

  const cuda::AttendParams& params() const { return params_; }
  const cuda::NarrowModel& narrow_model() const { return planner_.narrow; }
  const cuda::WideModel& wide_model() const { return planner_.wide; }
  int64_t partial_rows() const { return planner_.first_free_row + planner_.free_rows; }
  int32_t PageOf(int32_t sequence, int32_t key) const;

  // For each narrow block, or cluster of them, its pieces.
  std::vector<std::vector<cuda::NarrowPiece>> spans;
  std::vector<cuda::WidePiece> wide_pieces;
  std::vector<cuda::MergeTask> merge_tasks;

 private:
  void Plan(const KernelSelection& selection);
  void Deal(const DirectRun& run);

  std::vector<int32_t> q_offsets_;
  std::vector<int32_t> table_;
  std::vector<int32_t> first_keys_;
  std::vector<int32_t> last_keys_;
  std::vector<char> workspace_;
  cuda::PlannerParams planner_;
  cuda::AttendParams params_;
};

}  // namespace quire
