// Hopper's decode, for GQA and for a latent cache. See docs/kernels/stream.md.

#pragma once

#include "kernels/cuda/common/swizzle.h"
#include "kernels/cuda/latent/spec.h"
#include "kernels/cuda/spec.h"

namespace quire::cuda {

inline constexpr int kStreamRows = 32;
inline constexpr int kStreamKeys = 64;
inline constexpr int kStreamPanelBytes = kStreamKeys * kPanelBytes;
inline constexpr int kStreamLoaderWarps = 4;
inline constexpr int kStreamControlBytes = 3072;

// A reader has two buffers for queries, and then stages of one tile each: its keys' panels and its
// values'.
struct StreamLayout {
  int value_dim;
  bool is_latent;
  bool is_fp8;

  constexpr int key_dim() const { return value_dim + (is_latent ? kRotaryDim : 0); }
  constexpr int Panels(int dim) const { return CeilDiv(dim * (is_fp8 ? 1 : 2), kPanelBytes); }
  constexpr int stage_bytes() const {
    return (Panels(key_dim()) + (is_latent ? 0 : Panels(value_dim))) * kStreamPanelBytes;
  }
  constexpr int query_bytes() const { return kStreamRows * key_dim() * 2; }
  constexpr int readers() const { return stage_bytes() <= 32 << 10 ? 2 : 1; }
  constexpr int stages() const {
    return (((224 << 10) / readers()) - (2 * query_bytes())) / stage_bytes();
  }
  constexpr int reader_bytes() const { return (2 * query_bytes()) + (stages() * stage_bytes()); }

  constexpr Tile tile() const {
    // Widening FP8 takes longer than reading it, unless two readers hide each other's.
    const float cost = is_fp8 && (is_latent || value_dim == 64) ? 1.5F : 1.0F;
    return {.key_dim = key_dim(),
            .value_dim = value_dim,
            .rows = kStreamRows,
            .keys = kStreamKeys,
            .threads = (readers() * kWarpgroupSize) + (kStreamLoaderWarps * kWarpSize),
            .stages = stages(),
            .shared_bytes = (readers() * reader_bytes()) + kStreamControlBytes,
            .warp_rows = kStreamRows,
            .best_rows = kStreamRows,
            .best_rows_of_few = 2 * kStreamRows,
            .readers = readers(),
            .merging = Merging::kTogether,
            .uncut_steps = is_latent ? 3 : 5,
            .step_costs = {cost, cost, cost}};
  }
};

constexpr Tile StreamTile(const Shape& shape, const Gpu& /*gpu*/) {
  int dim = 64;
  while (dim < (shape.latent ? shape.value_dim : Max(shape.key_dim, shape.value_dim))) dim *= 2;
  return StreamLayout{dim, shape.latent, shape.kv_type == Element::kFp8}.tile();
}

Kernel GqaStreamEntry(const Shape& shape, const Tile& tile);
Kernel LatentStreamEntry(const Shape& shape, const Tile& tile);

inline constexpr KernelSpec kGqaStream = {
    .name = "sm90 decode",
    .role = Role::kNarrow,
    .needs = kWgmma | kTensorCopies | kFp8Conversion,
    .key_dims = {8, 256},
    .value_dims = {8, 256},
    .types = kSixteenBitQueries,
    .tile = StreamTile,
    .entry = QUIRE_ENTRY(GqaStreamEntry),
};

inline constexpr KernelSpec kLatentStream = ForValueDim({.role = Role::kNarrow,
                                                         .needs = kGqaStream.needs,
                                                         .types = kSixteenBitQueries,
                                                         .tile = StreamTile,
                                                         .entry = QUIRE_ENTRY(LatentStreamEntry)},
                                                        "sm90 latent decode", 512, true);

}  // namespace quire::cuda
