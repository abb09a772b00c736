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

// Has no spec if no kernel in that role takes the shape and fits the card.
ChosenKernel FirstThatFits(cuda::Role role, const cuda::Shape& shape, const cuda::Gpu& gpu);

// The kernel that can take any batch of `config` alone. Unimplemented if the card has too little
// shared memory for one. REQUIRES: the cuda backend supports `config`.
absl::StatusOr<ChosenKernel> MainKernel(const AttentionConfig& config, const cuda::Gpu& gpu);

int BlocksPerSm(const cuda::Tile& tile, const cuda::Gpu& gpu);

// How many blocks of a narrow kernel share each span, in a batch within `limits`.
int SpanBlocks(const cuda::Shape& shape, const BatchLimits& limits, const cuda::Tile& tile,
               const cuda::Gpu& gpu);

// For dense attention over a plain cache.
struct KernelSelection {
  ChosenKernel narrow;
  cuda::NarrowModel narrow_model = {};
  int narrow_blocks = 0;  // The most that a call has, with or without a planner.
  ChosenKernel wide;
  cuda::WideModel wide_model = {};  // The workspace's layout fills in its capacities.

  bool shares_prefixes = false;
  bool narrow_can_be_plain = false;  // See Tile::plain_rows.
  bool has_merge_kernel = false;     // Otherwise the last attention kernel does that work.
  cuda::Segments segments = {};
  int planner_shared_bytes = 0;  // That the card has for the planner's tables.

  std::string Describe() const;
};

// Fails as MainKernel does. REQUIRES: that kernel is narrow.
absl::StatusOr<KernelSelection> SelectKernels(const AttentionConfig& config,
                                              const BatchLimits& limits, const cuda::Gpu& gpu);

}  // namespace quire
