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
  constexpr int kControlBytes = 256;
  Tile tile = {.key_dim = key_dim, .value_dim = PrefillValueDim(key_dim), .rows = 64, .keys = 64};
  tile.threads = tile.rows / 16 * kWarpSize;
  tile.shared_bytes =
      (2 * ((tile.rows * key_dim) + (tile.keys * (key_dim + tile.value_dim)))) + kControlBytes;
  tile.most_blocks = key_dim <= 128 ? 3 : 2;
  return tile;
}

Kernel Sm80PrefillEntry(const Shape& shape, const Tile& tile);

inline constexpr KernelSpec kSm80Prefill = {
    .name = "sm80 prefill",
    .role = Role::kWide,
    .key_dims = {8, 256},
    .value_dims = {8, 256},
    .types = kSixteenBitQueries,
    .tile = [](const Shape& shape, const Gpu&) { return Sm80PrefillTile(PrefillKeyDim(shape)); },
    .entry = QUIRE_ENTRY(Sm80PrefillEntry),
};

// Vision encoders have dims of 72 to 96. FP8 is compiled for fewer dims.
constexpr int Sm90KeyDim(const Shape& shape) {
  const int dim = PrefillKeyDim(shape);
  if (shape.kv_type == Element::kFp8) return dim == 192 ? 256 : dim;
  return dim == 128 && Max(shape.key_dim, shape.value_dim) <= 96 ? 96 : dim;
}

struct Sm90PrefillLayout {
  int key_dim;
  bool is_fp8;

  constexpr int rows() const {
    // At dim 64 the softmax takes as long as the products, so a third consumer must cover it.
    return key_dim == 64 ? 192 : 128;
  }
  constexpr int keys() const { return key_dim == 64 ? 96 : (key_dim == 256 ? 80 : 128); }
  constexpr int key_panels() const { return CeilDiv(key_dim, 64); }
  constexpr int value_panels() const { return CeilDiv(PrefillValueDim(key_dim), 64); }
  // FP8 bytes wait in buffers of their own where there is room.
  constexpr bool is_staged() const { return is_fp8 && key_dim <= 128; }
  // So does the output, on its way out.
  constexpr bool stages_output() const { return !is_fp8 && key_dim <= 128; }
  constexpr int query_buffers() const { return key_dim <= (is_fp8 ? 64 : 128) ? 2 : 1; }

  constexpr Tile tile() const {
    constexpr int kStages = 2;
    constexpr int kControlBytes = 3072;
    const int stage_bytes = keys() * (key_panels() + value_panels()) * (is_staged() ? 192 : 128);
    return {
        .key_dim = key_dim,
        .value_dim = PrefillValueDim(key_dim),
        .rows = rows(),
        .keys = keys(),
        .threads = (1 + (rows() / 64)) * kWarpgroupSize,
        .stages = kStages,
        .shared_bytes = ((query_buffers() + int{stages_output()}) * rows() * key_panels() * 128) +
                        (kStages * stage_bytes) + kControlBytes,
        .runs_direct = true};
  }
};

constexpr Tile Sm90PrefillTile(const Shape& shape, const Gpu& /*gpu*/) {
  return Sm90PrefillLayout{Sm90KeyDim(shape), shape.kv_type == Element::kFp8}.tile();
}

Kernel Sm90PrefillEntry(const Shape& shape, const Tile& tile);

inline constexpr KernelSpec kSm90Prefill = {
    .name = "sm90 prefill",
    .role = Role::kWide,
    .needs = kWgmma | kTensorCopies | kFp8Conversion,
    .key_dims = {8, 256},
    .value_dims = {8, 256},
    .types = kSixteenBitQueries,
    .tile = Sm90PrefillTile,
    .entry = QUIRE_ENTRY(Sm90PrefillEntry),
};

}  // namespace quire::cuda
