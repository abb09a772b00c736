// Decides whether a batch can do without the planner, and if so how its blocks are dealt.
// kernels/cuda/planner/direct.h is the other half.

#pragma once

#include "backend/cuda/selection.h"
#include "kernels/cuda/params.h"
#include "quire/types.h"

namespace quire {

struct DirectRun {
  cuda::DirectModel model = {};
  cuda::Role role = cuda::Role::kNarrow;  // Of the one kernel that runs.
  int blocks = 0;
  int span_blocks = 1;

  explicit operator bool() const { return bool{model}; }
};

// For a batch that serves one layer. False if it needs the planner. max_kv_len is taken as a hint.
DirectRun ChooseDirectRun(const AttentionConfig& config, const BatchLimits& limits,
                          const KernelSelection& selection, const cuda::Gpu& gpu);

}  // namespace quire
