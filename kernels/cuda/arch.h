// What each generation of cards offers the kernels.

#pragma once

#include <array>
#include <cstdint>

namespace quire::cuda {

// A set of the constants below.
using ArchFeatures = uint32_t;

inline constexpr ArchFeatures kFp8Conversion = 1;
inline constexpr ArchFeatures kEarlyLaunch = 2;  // A kernel may start before the previous one ends.
inline constexpr ArchFeatures kTensorCopies = 4;
inline constexpr ArchFeatures kClusters = 8;
inline constexpr ArchFeatures kWgmma = 16;

inline constexpr int kMaxClusterBlocks = 8;

// What one SM does in a microsecond when it has the memory or the power to itself. The planner uses
// only their ratios. Hopper's are measured on an H200, and the others estimated from datasheets.
struct Rates {
  float read_bytes;
  float written_bytes;
  float flops;
};

struct Arch {
  int capability;
  const char* cards;
  ArchFeatures features;
  int shared_bytes;  // For one block.
  int cached_bytes;  // Of keys and values, that L2 can be expected to keep.
  Rates rates;
};

inline constexpr ArchFeatures kFromSm90 = kFp8Conversion | kEarlyLaunch | kTensorCopies | kClusters;

inline constexpr auto kArchs = std::to_array<Arch>({
    {80, "A100, A30", 0, 166912, 24 << 20, {28e3, 18e3, 1.8e6}},
    {86, "A10, A40, RTX 30", 0, 101376, 4 << 20, {16e3, 10e3, 1.0e6}},
    {89, "L4, L40S, RTX 40", kFp8Conversion, 101376, 32 << 20, {14e3, 9e3, 1.2e6}},
    {90, "H100, H200", kFromSm90 | kWgmma, 232448, 32 << 20, {55e3, 35e3, 5e6}},
    {100, "B200, B300", kFromSm90, 232448, 64 << 20, {75e3, 50e3, 2.5e6}},
    {120, "RTX 50, RTX PRO 6000", kFromSm90, 101376, 48 << 20, {18e3, 12e3, 1.2e6}},
});

// The last row that is no newer. REQUIRES: capability >= kArchs.front().capability.
constexpr const Arch& ArchOf(int capability) {
  const Arch* found = kArchs.data();
  for (const Arch& arch : kArchs) {
    if (arch.capability <= capability) found = &arch;
  }
  return *found;
}

// What the kernels may use of one card.
struct Gpu : Arch {
  int sms = 0;
  // How many clusters of each size it holds, at one block to an SM. 0 where nobody has asked it.
  std::array<int, kMaxClusterBlocks + 1> clusters = {};

  constexpr int ClustersOf(int blocks) const {
    if (blocks == 1 || clusters[blocks] > 0) return blocks == 1 ? sms : clusters[blocks];
    // A cluster lies within one group of up to 18 SMs, so large ones leave about a tenth unused.
    return (blocks == 2 ? sms : sms * 10 / 11) / blocks;
  }

  constexpr bool Has(ArchFeatures needs) const { return (features & needs) == needs; }
};

}  // namespace quire::cuda
