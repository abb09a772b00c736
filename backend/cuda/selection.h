// Chooses a plan's kernels. It needs no device, and never looks at the KV limit: engines capture
// their graphs at the longest context and replay them at any.

#pragma once

#include <cstdint>
#include <string>

#include "absl/status/statusor.h"
#include "kernels/cuda/params.h"
#include "kernels/cuda/planner/params.h"
#include "kernels/cuda/tiles.h"
#include "quire/types.h"

namespace quire {

// What the kernels may use of a card.
struct GpuBudget {
  int sms = 0;
  int shared_bytes = 0;  // Per block.
  bool hopper = false;
};

enum class NarrowKernel : uint8_t { kNone, kGqa, kLatent };
enum class WideKernel : uint8_t { kNone, kSm80Prefill, kSm90Prefill, kSm90Latent };

struct KernelSelection {
  NarrowKernel narrow = NarrowKernel::kNone;
  cuda::NarrowModel narrow_model = {};
  int narrow_warps = 0;
  int narrow_stages = 0;  // Of latent decode.
  int narrow_shared_bytes = 0;

  WideKernel wide = WideKernel::kNone;
  cuda::WideModel wide_model = {};  // The workspace's layout fills in its capacities.
  cuda::WideTile wide_tile = {};

  bool shares_prefixes = false;
  bool has_merge_kernel = false;  // A wide kernel does that work itself.
  bool fuses_append = false;      // The narrow kernel writes the new keys itself.

  std::string Describe() const;
};

cuda::Element ElementOf(DType type);
cuda::Shape ShapeOf(const AttentionConfig& config);

// Unimplemented if the card has too little shared memory for any kernel.
// REQUIRES: the cuda backend supports `config`.
absl::StatusOr<KernelSelection> SelectKernels(const AttentionConfig& config,
                                              const BatchLimits& limits, const GpuBudget& gpu);

}  // namespace quire
