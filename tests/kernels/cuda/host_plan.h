// Runs the GPU's planner on the host, in a workspace of exactly the reported size.

#pragma once

#include <cstdint>
#include <vector>

#include "backend/cuda/selection.h"
#include "kernels/cuda/planner/params.h"
#include "quire/types.h"

namespace quire {

inline constexpr cuda::Gpu kH200 = {cuda::ArchOf(90), 132};
inline constexpr cuda::Gpu kSm86 = {cuda::ArchOf(86), 82};

struct PlannedStep {
  AttentionConfig config = {.query_heads = 32, .kv_heads = 8, .key_dim = 128, .value_dim = 128};
  cuda::Gpu gpu = kH200;
  std::vector<int32_t> q_lens;
  std::vector<int32_t> kv_lens;
  int32_t shared_prefix = 0;  // Keys at the start of every sequence that are on the same pages.
  int32_t forced_parts = 0;
};

class HostPlan {
 public:
  explicit HostPlan(const PlannedStep& step);

  const cuda::PlannerParams& params() const { return params_; }
  const cuda::WorkCounts& counts() const { return *params_.work.counts; }
  int64_t partial_rows() const { return partial_rows_; }

  // The pieces of each narrow block that has any.
  std::vector<std::vector<cuda::Piece>> Spans() const;
  std::vector<cuda::Piece> WidePieces() const;
  std::vector<cuda::MergeTask> MergeTasks() const;

 private:
  std::vector<cuda::WorkCounts> workspace_;  // For its alignment.
  cuda::PlannerParams params_;
  int64_t partial_rows_;
};

}  // namespace quire
