// Describes a cache to Hopper's copy engine.

#pragma once

#include "kernels/cuda/params.h"

namespace quire {

// For tiles of `tile_keys` keys. Gives box_tokens = 0 for a cache that the engine cannot read,
// which the kernels then gather: page pointers, rows aligned to only 8 bytes, and pages that share
// no factor of 8 with the tile.
cuda::TensorMaps MapCache(const cuda::AttendParams& params, int tile_keys);

}  // namespace quire
