// Each kernel's tile and shared-memory budget, where the host can read them without a device.

#pragma once

#include "kernels/cuda/params.h"
#include "kernels/cuda/portable.h"

namespace quire::cuda {

// Shared tiles are stored as panels of 128-byte rows, and start on a multiple of eight rows.
inline constexpr int kPanelBytes = 128;
inline constexpr int kTileAlignment = 1024;

// ---- Narrow kernels ----

inline constexpr int kNarrowRows = 16;
inline constexpr int kRowsPerMma = 8;
inline constexpr int kMaxNarrowWarps = 8;
inline constexpr int kWarpResultsBytes = 1280;

// A reader is one warp.
struct GqaDecodeTile {
  static constexpr int kStages = 2;  // For each warp. A third measures slower.

  int dim;
  Element kv_type;

  QUIRE_PORTABLE constexpr int keys() const {
    return dim == 64 || kv_type == Element::kFp8 ? 32 : 16;
  }
  // Q and the output of 16 rows of 256 dims would take three quarters of the registers.
  QUIRE_PORTABLE constexpr int rows() const { return dim == 256 ? kRowsPerMma : kNarrowRows; }
  QUIRE_PORTABLE constexpr int stage_bytes() const { return keys() * 2 * dim * BytesOf(kv_type); }
  constexpr int shared_bytes(int warps) const {
    return (warps * kStages * stage_bytes()) + kWarpResultsBytes;
  }
};

constexpr GqaDecodeTile GqaDecodeTileFor(const Shape& shape) {
  const int dim = Max(shape.key_dim, shape.value_dim);
  if (dim <= 64) return {64, shape.kv_type};
  return {dim <= 128 ? 128 : 256, shape.kv_type};
}

// The block is one reader.
struct LatentDecodeTile {
  static constexpr int kKeys = 32;
  static constexpr int kWarps = 4;  // That multiply. As many again load.
  static constexpr int kThreads = 2 * kWarps * kWarpSize;
  static constexpr int kFewStages = 2;
  static constexpr int kManyStages = 4;
  // FP8 fills half of it, but a stage must also have room for the output.
  static constexpr int kStageBytes = kKeys * kLatentKeyDim * 2;
  static constexpr int kExchangeBytes = kWarps * kNarrowRows * kKeys * 4;

  static constexpr int shared_bytes(int stages) {
    return (stages * kStageBytes) + kExchangeBytes + kWarpResultsBytes;
  }
};

// ---- Wide kernels ----

struct WideTile {
  int key_dim;
  int value_dim;
  int rows;
  int keys;
  int threads;
  int query_buffers = 1;
  int stages = 1;
  bool latent = false;
  int control_bytes = 3072;
  int most_blocks = 1;  // That an SM has registers for.

  QUIRE_PORTABLE constexpr int query_bytes() const { return rows * key_dim * 2; }
  QUIRE_PORTABLE constexpr int key_bytes() const { return keys * key_dim * 2; }
  QUIRE_PORTABLE constexpr int value_bytes() const { return latent ? 0 : keys * value_dim * 2; }
  QUIRE_PORTABLE constexpr int shared_bytes() const {
    return (query_buffers * query_bytes()) + (stages * (key_bytes() + value_bytes())) +
           control_bytes;
  }
};

// The head dims that prefill is compiled for. Others are rounded up and filled with zeros.
enum class PrefillDims : uint8_t { k64, k128, k192By128, k256 };

constexpr PrefillDims PrefillDimsFor(const Shape& shape) {
  if (shape.key_dim <= 64 && shape.value_dim <= 64) return PrefillDims::k64;
  if (shape.key_dim > 192 || shape.value_dim > 128) return PrefillDims::k256;
  return shape.key_dim <= 128 ? PrefillDims::k128 : PrefillDims::k192By128;
}

QUIRE_PORTABLE constexpr WideTile TileWithDims(PrefillDims dims) {
  if (dims == PrefillDims::k64) return {.key_dim = 64, .value_dim = 64};
  if (dims == PrefillDims::k256) return {.key_dim = 256, .value_dim = 256};
  return {.key_dim = dims == PrefillDims::k128 ? 128 : 192, .value_dim = 128};
}

QUIRE_PORTABLE constexpr WideTile Sm80PrefillTile(PrefillDims dims) {
  WideTile tile = TileWithDims(dims);
  tile.rows = tile.keys = 64;
  tile.control_bytes = 128;
  tile.most_blocks = tile.key_dim <= 128 ? 3 : 2;
  tile.threads = tile.rows / 16 * kWarpSize;
  return tile;
}

QUIRE_PORTABLE constexpr WideTile Sm90PrefillTile(PrefillDims dims) {
  WideTile tile = TileWithDims(dims);
  tile.rows = tile.keys = 128;
  if (dims == PrefillDims::k256) tile.keys = 80;
  if (dims == PrefillDims::k64) {
    // The softmax takes as long as the products, so a third consumer is needed to cover it.
    tile.rows = 192;
    tile.keys = 96;
  }
  tile.threads = (1 + (tile.rows / 64)) * kWarpgroupSize;
  tile.stages = 2;
  tile.query_buffers = tile.key_dim <= 128 ? 2 : 1;
  return tile;
}

QUIRE_PORTABLE constexpr WideTile Sm90LatentTile() {
  return {.key_dim = kLatentKeyDim,
          .value_dim = kLatentValueDim,
          .rows = 64,
          .keys = 64,
          .threads = 3 * kWarpgroupSize,
          .stages = 2,
          .latent = true};
}

}  // namespace quire::cuda
