// The kernels for a latent cache. They also take GQA at dim 512, whose rows are as long. See
// docs/kernels/latent.md.

#pragma once

#include "kernels/cuda/narrow/limits.h"
#include "kernels/cuda/spec.h"

namespace quire::cuda {

// The most that a latent key has beyond its value.
inline constexpr int kRotaryDim = 64;

// The whole block is one reader. It has two crews of 16 rows each, and a third that loads.
struct LatentDecodeLayout {
  static constexpr int kCrews = 2;
  static constexpr int kThreads = (kCrews + 1) * kCrewWarps * kWarpSize;
  static constexpr int kFewStages = 2;
  static constexpr int kManyStages = 4;
  static constexpr int kOtherBytes =
      (kCrews * kExchangeBytes) + kWarpResultsBytes + (kThreads / kWarpSize * sizeof(Span));

  // FP8 fills half of it, but a stage must also have room for the output.
  static constexpr int StageBytes(int key_dim) { return kCrewKeys * key_dim * 2; }
};

constexpr Tile LatentDecodeTile(const Shape& shape, const Gpu& gpu) {
  using Layout = LatentDecodeLayout;
  const int key_dim = shape.value_dim + (shape.latent ? kRotaryDim : 0);
  const auto shared_bytes = [&](int stages) {
    return (stages * Layout::StageBytes(key_dim)) + Layout::kOtherBytes;
  };
  const bool is_roomy = shared_bytes(Layout::kManyStages) <= gpu.shared_bytes;
  const int stages = is_roomy ? Layout::kManyStages : Layout::kFewStages;
  const int rows = Layout::kCrews * kMaxWarpRows;
  return {
      .key_dim = key_dim,
      .value_dim = shape.value_dim,
      .rows = rows,
      .keys = kCrewKeys,
      .threads = Layout::kThreads,
      .stages = stages,
      .shared_bytes = shared_bytes(stages),
      .warp_rows = kMaxWarpRows,
      .best_rows = kMaxWarpRows,
      .best_rows_of_few = rows,
      .step_costs = shape.kv_type == Element::kFp8 ? StepCosts{2.0F, 4.5F} : StepCosts{1.0F, 2.0F}};
}

Kernel LatentDecodeEntry(const Shape& shape, const Tile& tile);

// `spec`, for values of exactly `value_dim`.
constexpr KernelSpec ForValueDim(KernelSpec spec, const char* name, int value_dim, bool latent) {
  spec.name = name;
  spec.latent = latent;
  spec.key_dims = {value_dim, value_dim + (latent ? kRotaryDim : 0)};
  spec.value_dims = {value_dim, value_dim};
  return spec;
}

inline constexpr KernelSpec kLatentDecode = ForValueDim({.role = Role::kNarrow,
                                                         .types = kSixteenBitQueries,
                                                         .tile = LatentDecodeTile,
                                                         .entry = QUIRE_ENTRY(LatentDecodeEntry)},
                                                        "latent decode", 512, true);
inline constexpr KernelSpec kSmallLatentDecode =
    ForValueDim(kLatentDecode, "latent decode 256", 256, true);
inline constexpr KernelSpec kLargeGqaDecode =
    ForValueDim(kLatentDecode, "gqa decode 512", 512, false);

// Q and two stages are three tiles of the same size.
constexpr Tile Sm90LatentTile(int value_dim) {
  return {.key_dim = value_dim + kRotaryDim,
          .value_dim = value_dim,
          .rows = 64,
          .keys = 64,
          .threads = 3 * kWarpgroupSize,
          .stages = 2,
          .shared_bytes = (3 * 64 * (value_dim + kRotaryDim) * 2) + 3072};
}

Kernel Sm90LatentEntry(const Shape& shape, const Tile& tile);

inline constexpr KernelSpec kSm90Latent = ForValueDim(
    {.role = Role::kWide,
     .needs = kWgmma | kTensorCopies | kFp8Conversion,
     .types = kSixteenBitQueries,
     .tile = [](const Shape& shape, const Gpu&) { return Sm90LatentTile(shape.value_dim); },
     .entry = QUIRE_ENTRY(Sm90LatentEntry)},
    "sm90 latent", 512, true);
inline constexpr KernelSpec kSm90SmallLatent =
    ForValueDim(kSm90Latent, "sm90 latent 256", 256, true);
inline constexpr KernelSpec kSm90LargeGqa = ForValueDim(kSm90Latent, "sm90 gqa 512", 512, false);

}  // namespace quire::cuda
