// GQA decode. See docs/kernels/decode.md.

#pragma once

#include <array>

#include "kernels/cuda/narrow/limits.h"
#include "kernels/cuda/spec.h"

namespace quire::cuda {

// Each warp is a reader, with two stages of its own. A third measures slower.
inline constexpr int kGqaStages = 2;
// Most models have it, and every instance lengthens the build.
inline constexpr int kLeanDim = 128;

// A stage has 8 KB, or 16 KB at dim 256.
QUIRE_PORTABLE constexpr int GqaTileKeys(int dim, Element kv_type) {
  return dim == 64 || BytesOf(kv_type) == 1 ? 32 : 16;
}

QUIRE_PORTABLE constexpr int GqaStageBytes(int dim, Element kv_type) {
  return GqaTileKeys(dim, kv_type) * 2 * dim * BytesOf(kv_type);
}

// Q and the output of 16 rows would take three quarters of the registers at dim 256, or in fp32.
QUIRE_PORTABLE constexpr int GqaWarpRows(int dim, Element query_type) {
  return dim == 256 || query_type == Element::kFloat ? kRowsPerMma : kMaxWarpRows;
}

constexpr Tile GqaDecodeTile(const Shape& shape, const Gpu& gpu) {
  int dim = 64;
  while (dim < Max(shape.key_dim, shape.value_dim)) dim *= 2;
  const auto shared_bytes = [&](int warps) {
    return (warps * ((kGqaStages * GqaStageBytes(dim, shape.kv_type)) + int{sizeof(NarrowPiece)})) +
           kWarpResultsBytes;
  };
  int warps = kMaxNarrowWarps;
  while (shared_bytes(warps) > gpu.shared_bytes && warps > 2) warps /= 2;
  const int warp_rows = GqaWarpRows(dim, shape.query_type);
  const bool is_fp8 = shape.kv_type == Element::kFp8;
  return {.key_dim = dim,
          .value_dim = dim,
          .rows = warp_rows * Min(warps, 1 << (kTeamSizes - 1)),
          .keys = GqaTileKeys(dim, shape.kv_type),
          .threads = warps * kWarpSize,
          .stages = kGqaStages,
          .shared_bytes = shared_bytes(warps),
          .warp_rows = warp_rows,
          .best_rows = is_fp8 ? kMaxWarpRows : 2 * warp_rows,
          .best_rows_of_few = 2 * warp_rows,
          .readers = warps,
          .merging = Merging::kByLast,
          .plain_rows = kRowsPerMma,
          .step_costs = is_fp8 ? StepCosts{1.0F, 2.5F, 4.5F} : StepCosts{1.0F, 1.25F, 2.0F}};
}

Kernel GqaDecodeEntry(const Shape& shape, const Tile& tile);

inline constexpr auto kGqaDecodeTypes = std::to_array<Types>({
    {Element::kHalf, Element::kHalf},
    {Element::kHalf, Element::kFp8},
    {Element::kBFloat16, Element::kBFloat16},
    {Element::kBFloat16, Element::kFp8},
    {Element::kFloat, Element::kHalf},
});

inline constexpr KernelSpec kGqaDecode = {
    .name = "gqa decode",
    .role = Role::kNarrow,
    .key_dims = {8, 256},
    .value_dims = {8, 256},
    .types = kGqaDecodeTypes,
    .tile = GqaDecodeTile,
    .entry = QUIRE_ENTRY(GqaDecodeEntry),
};

}  // namespace quire::cuda
