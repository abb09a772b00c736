// The kernels for a latent cache. See docs/kernels/latent.md.

#pragma once

#include "kernels/cuda/narrow/limits.h"
#include "kernels/cuda/spec.h"

namespace quire::cuda {

inline constexpr int kLatentKeyDim = 576;
inline constexpr int kLatentValueDim = 512;

// The whole block is one reader.
struct LatentDecodeLayout {
  static constexpr int kKeys = 32;
  static constexpr int kWarps = 4;  // In a crew, which has 16 rows.
  static constexpr int kCrews = 2;
  static constexpr int kThreads = kCrews * kWarps * kWarpSize;
  static constexpr int kFewStages = 2;
  static constexpr int kManyStages = 4;
  // FP8 fills half of it, but a stage must also have room for the output.
  static constexpr int kStageBytes = kKeys * kLatentKeyDim * 2;
  static constexpr int kOtherBytes =
      (kCrews * kWarps * kMaxWarpRows * kKeys * 4) + kWarpResultsBytes;
};

constexpr Tile LatentDecodeTile(const Shape& shape, const Gpu& gpu) {
  using Layout = LatentDecodeLayout;
  const auto shared_bytes = [](int stages) {
    return (stages * Layout::kStageBytes) + Layout::kOtherBytes;
  };
  const bool is_roomy = shared_bytes(Layout::kManyStages) <= gpu.shared_bytes;
  const int stages = is_roomy ? Layout::kManyStages : Layout::kFewStages;
  return {
      .key_dim = kLatentKeyDim,
      .value_dim = kLatentValueDim,
      .rows = Layout::kCrews * kMaxWarpRows,
      .keys = Layout::kKeys,
      .threads = Layout::kThreads,
      .stages = stages,
      .shared_bytes = shared_bytes(stages),
      .warp_rows = kMaxWarpRows,
      .best_rows = kMaxWarpRows,
      .step_costs = shape.kv_type == Element::kFp8 ? StepCosts{2.0F, 4.5F} : StepCosts{1.0F, 2.0F}};
}

Kernel LatentDecodeEntry(const Shape& shape, const Tile& tile);

inline constexpr KernelSpec kLatentDecode = {
    .name = "latent decode",
    .role = Role::kNarrow,
    .latent = true,
    .key_dims = {kLatentKeyDim, kLatentKeyDim},
    .value_dims = {kLatentValueDim, kLatentValueDim},
    .types = kSixteenBitQueries,
    .tile = LatentDecodeTile,
    .entry = QUIRE_ENTRY(LatentDecodeEntry),
};

// Q and two stages are three tiles of the same size.
inline constexpr Tile kSm90LatentTile = {.key_dim = kLatentKeyDim,
                                         .value_dim = kLatentValueDim,
                                         .rows = 64,
                                         .keys = 64,
                                         .threads = 3 * kWarpgroupSize,
                                         .stages = 2,
                                         .shared_bytes = (3 * 64 * kLatentKeyDim * 2) + 3072};

Kernel Sm90LatentEntry(const Shape& shape, const Tile& tile);

inline constexpr KernelSpec kSm90Latent = {
    .name = "sm90 latent",
    .role = Role::kWide,
    .needs = kWgmma | kTensorCopies | kFp8Conversion,
    .latent = true,
    .key_dims = kLatentDecode.key_dims,
    .value_dims = kLatentDecode.value_dims,
    .types = kSixteenBitQueries,
    .tile = [](const Shape&, const Gpu&) { return kSm90LatentTile; },
    .entry = QUIRE_ENTRY(Sm90LatentEntry),
};

}  // namespace quire::cuda
