// The kernels for a selection or a packed cache. See docs/kernels/sparse.md.

#pragma once

#include <array>

#include "kernels/cuda/latent/spec.h"
#include "kernels/cuda/narrow/limits.h"
#include "kernels/cuda/spec.h"

namespace quire::cuda {

// Every latent shape runs as this one.
inline constexpr int kSparseValueDim = 512;
inline constexpr int kSparseKeyDim = kSparseValueDim + kRotaryDim;

inline constexpr auto kSparseLatentTypes = std::to_array<Types>({
    {Element::kHalf, Element::kHalf},
    {Element::kHalf, Element::kFp8},
    {Element::kBFloat16, Element::kBFloat16},
    {Element::kBFloat16, Element::kFp8},
    {Element::kBFloat16, Element::kPacked},
});

// A block is one crew, with two stages of 16-bit rows.
constexpr Tile Sm80SparseTile(int key_dim, bool latent) {
  constexpr int kControlBytes = 256;
  const int stage_bytes = kCrewKeys * key_dim * (latent ? 2 : 4);
  return {.key_dim = key_dim,
          .value_dim = latent ? kSparseValueDim : key_dim,
          .rows = kMaxWarpRows,
          .keys = kCrewKeys,
          .threads = kCrewWarps * kWarpSize,
          .stages = 2,
          .shared_bytes = (2 * stage_bytes) + kExchangeBytes + kControlBytes,
          .most_blocks = key_dim <= 128 ? 4 : 2};
}

Kernel Sm80SparseEntry(const Shape& shape, const Tile& tile);

inline constexpr KernelSpec kSm80SparseLatent = ForValueDim(
    {.role = Role::kSparse,
     .types = kSparseLatentTypes,
     .tile = [](const Shape&, const Gpu&) { return Sm80SparseTile(kSparseKeyDim, true); },
     .entry = QUIRE_ENTRY(Sm80SparseEntry)},
    "sm80 sparse latent", kSparseValueDim, true);
inline constexpr KernelSpec kSm80SparseSmallLatent =
    ForValueDim(kSm80SparseLatent, "sm80 sparse latent 256", 256, true);

inline constexpr KernelSpec kSm80SparseGqa = {
    .name = "sm80 sparse gqa",
    .role = Role::kSparse,
    .key_dims = {8, 256},
    .value_dims = {8, 256},
    .types = kSixteenBitQueries,
    .tile =
        [](const Shape& shape, const Gpu&) {
          return Sm80SparseTile(Max(shape.key_dim, shape.value_dim) <= 128 ? 128 : 256, false);
        },
    .entry = QUIRE_ENTRY(Sm80SparseEntry),
};

// Two stages, five panels of queries, five of FP8 bytes, and what the warps tell each other.
inline constexpr Tile kSm90SparseTile = {
    .key_dim = kSparseKeyDim,
    .value_dim = kSparseValueDim,
    .rows = 64,
    .keys = 64,
    .threads = 4 * kWarpgroupSize,
    .stages = 2,
    .shared_bytes = (2 * 64 * kSparseKeyDim * 2) + ((5 + 5) * 64 * 128) + 3072,
    .is_persistent = true};

Kernel Sm90SparseEntry(const Shape& shape, const Tile& tile);

inline constexpr KernelSpec kSm90Sparse = {
    .name = "sm90 sparse",
    .role = Role::kSparse,
    .needs = kWgmma | kTensorCopies | kFp8Conversion,
    .latent = true,
    .key_dims = kSm80SparseLatent.key_dims,
    .value_dims = kSm80SparseLatent.value_dims,
    .types = kSparseLatentTypes,
    .tile = [](const Shape&, const Gpu&) { return kSm90SparseTile; },
    .entry = QUIRE_ENTRY(Sm90SparseEntry),
};

}  // namespace quire::cuda
