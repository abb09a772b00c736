// The sizes that the narrow kernels have in common, where the host can read them.

#pragma once

namespace quire::cuda {

inline constexpr int kRowsPerMma = 8;
inline constexpr int kMaxWarpRows = 16;
inline constexpr int kMaxNarrowWarps = 8;
inline constexpr int kMaxClusterBlocks = 8;
inline constexpr int kWarpResultsBytes = 2176;

}  // namespace quire::cuda
