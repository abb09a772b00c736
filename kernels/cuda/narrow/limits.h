// The sizes that the narrow kernels have in common, where the host can read them.

#pragma once

#include "kernels/cuda/arch.h"

namespace quire::cuda {

inline constexpr int kRowsPerMma = 8;
inline constexpr int kMaxWarpRows = 16;
inline constexpr int kMaxNarrowWarps = 8;
inline constexpr int kWarpResultsBytes = 2176;

// A crew's warps share a tile, and divide its dims.
inline constexpr int kCrewWarps = 4;
inline constexpr int kCrewKeys = 32;
inline constexpr int kExchangeBytes = kCrewWarps * kMaxWarpRows * kCrewKeys * 4;

}  // namespace quire::cuda
