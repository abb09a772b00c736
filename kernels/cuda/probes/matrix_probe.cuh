// What the two matrix probes have in common.

#pragma once

#include <cstdint>

#include "kernels/cuda/kernels.h"

namespace quire::cuda {

inline constexpr int kProbeThreads = 256;
// In a round, every warp multiplies 16 rows by this many columns, over a depth of 64.
inline constexpr int kProbeColumns = 256;
inline constexpr int kProbeDepth = 64;

// Two fp16 values near +-1. Zeros would draw less power than real data, and so clock higher.
QUIRE_DEVICE uint32_t ProbeOperand(uint32_t index) {
  const uint32_t mixed = (index + 1) * 0x9E3779B1;
  return ((mixed ^ (mixed << 13) ^ (mixed >> 15)) & 0x87FF87FF) | 0x38003800;
}

// Keeps the compiler from dropping the products. `sink` is null.
template <int kCount>
QUIRE_DEVICE void KeepAlive(const float (&values)[kCount], float* sink) {
  if (sink == nullptr) return;
#pragma unroll
  for (int i = 0; i < kCount; ++i) sink[i] = values[i];
}

Kernel Sm90MatrixProbeKernel();  // int rounds, float* sink.

}  // namespace quire::cuda
