// The prefill kernels. See docs/kernels/prefill.md.

#pragma once

#include "kernels/cuda/spec.h"

namespace quire::cuda {

// The key dims that prefill is compiled for.
constexpr int PrefillKeyDim(const Shape& shape) {
  if (shape.key_dim <= 64 && shape.value_dim <= 64) return 64;
  if (shape.key_dim > 192 || shape.value_dim > 128) return 256;
  return shape.key_dim <= 128 ? 128 : 192;
}

constexpr int PrefillValueDim(int key_dim) { return key_dim == 192 ? 128 : key_dim; }

constexpr Tile Sm80PrefillTile(int key_dim) {
  constexpr int kControlBytes = 128;
  Tile tile = {.key_dim = key_dim, .value_dim = PrefillValueDim(key_dim), .rows = 64, .keys = 64};
  tile.threads = tile.rows / 16 * kWarpSize;
  tile.shared_bytes =
      (2 * ((tile.rows * key_dim) + (tile.keys * (key_dim + tile.value_dim)))) + kControlBytes;
  tile.most_blocks = key_dim <= 128 ? 3 : 2;
  return tile;
}

Kernel Sm80PrefillEntry(const Shape& shape, const Tile& tile, int rows);

inline constexpr KernelSpec kSm80Prefill = {
    .name = "sm80 prefill",
    .role = Role::kWide,
    .key_dims = {8, 256},
    .value_dims = {8, 256},
    .types = kSixteenBitQueries,
    .tile = [](const Shape& shape, const Gpu&) { return Sm80PrefillTile(PrefillKeyDim(shape)); },
    .entry = QUIRE_ENTRY(Sm80PrefillEntry),
};

constexpr int Sm90QueryBuffers(int key_dim) { return key_dim <= 128 ? 2 : 1; }

constexpr Tile Sm90PrefillTile(int key_dim) {
  constexpr int kControlBytes = 3072;
  Tile tile = {.key_dim = key_dim, .value_dim = PrefillValueDim(key_dim), .rows = 128, .keys = 128};
  if (key_dim == 256) tile.keys = 80;
  if (key_dim == 64) {
    // The softmax takes as long as the products, so a third consumer is needed to cover it.
    tile.rows = 192;
    tile.keys = 96;
  }
  tile.threads = (1 + (tile.rows / 64)) * kWarpgroupSize;
  tile.stages = 2;
  tile.shared_bytes = (2 * Sm90QueryBuffers(key_dim) * tile.rows * key_dim) +
                      (2 * tile.stages * tile.keys * (key_dim + tile.value_dim)) + kControlBytes;
  return tile;
}

Kernel Sm90PrefillEntry(const Shape& shape, const Tile& tile, int rows);

inline constexpr KernelSpec kSm90Prefill = {
    .name = "sm90 prefill",
    .role = Role::kWide,
    .needs = kWgmma | kTensorCopies,
    .key_dims = {8, 256},
    .value_dims = {8, 256},
    .types = kSixteenBitQueries,
    .tile = [](const Shape& shape, const Gpu&) { return Sm90PrefillTile(PrefillKeyDim(shape)); },
    .entry = QUIRE_ENTRY(Sm90PrefillEntry),
};

}  // namespace quire::cuda
