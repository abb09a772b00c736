// Chooses a plan's kernels from the catalog. It needs no device, and never looks at the KV limit:
// engines capture their graphs at the longest context and replay them at any.

#pragma once

#include <string>

#include "absl/status/statusor.h"
#include "kernels/cuda/planner/params.h"
#include "kernels/cuda/spec.h"
#include "quire/types.h"

namespace quire {

struct ChosenKernel {
  const cuda::KernelSpec* spec = nullptr;  // Null if the plan has none in this role.
  cuda::Tile tile = {};

  explicit operator bool() const { return spec != nullptr; }
};

struct KernelSelection {
  ChosenKernel narrow;
  cuda::NarrowModel narrow_model = {};
  ChosenKernel wide;
  cuda::WideModel wide_model = {};  // The workspace's layout fills in its capacities.

  bool shares_prefixes = false;
  bool has_merge_kernel = false;  // Otherwise the last attention kernel does that work.
  cuda::Segments segments = {};
  int planner_shared_bytes = 0;  // That the card has for the planner's tables.

  std::string Describe() const;
};

// Unimplemented if the card has too little shared memory for any kernel.
// REQUIRES: the cuda backend supports `config`.
absl::StatusOr<KernelSelection> SelectKernels(const AttentionConfig& config,
                                              const BatchLimits& limits, const cuda::Gpu& gpu);

}  // namespace quire
