// The indexer's kernels. See docs/kernels/indexer.md.

#pragma once

#include <array>

#include "kernels/cuda/spec.h"

namespace quire::cuda {

inline constexpr int kIndexDim = 128;
inline constexpr int kIndexerThreads = 512;
inline constexpr int kMaxTopKeys = 4096;
// A product has so many columns: the heads of one token, or of two that each have half as many.
inline constexpr int kIndexColumns = 64;
inline constexpr int kIndexQueryBytes = 64 << 10;  // Of shared memory.

// `rows` is how many columns of queries a block holds, at so many bytes an element.
constexpr Tile IndexerTile(int element_bytes) {
  constexpr int kOtherBytes = 5 << 10;
  return {.key_dim = kIndexDim,
          .value_dim = kIndexDim,
          .rows = kIndexQueryBytes / (kIndexDim * element_bytes),
          .keys = 64,
          .threads = kIndexerThreads,
          .shared_bytes = kIndexQueryBytes + kOtherBytes};
}

// The first is only the type of new keys.
inline constexpr auto kIndexerTypes = std::to_array<Types>({
    {Element::kHalf, Element::kPacked},
    {Element::kBFloat16, Element::kPacked},
    {Element::kFloat, Element::kPacked},
});

Kernel Sm80IndexerEntry(const Shape& shape, const Tile& tile);

inline constexpr KernelSpec kSm80Indexer = {
    .name = "sm80 indexer",
    .role = Role::kIndexer,
    .latent = true,
    .key_dims = {kIndexDim, kIndexDim},
    .value_dims = {kIndexDim, kIndexDim},
    .types = kIndexerTypes,
    .tile = [](const Shape&, const Gpu&) { return IndexerTile(2); },
    .entry = QUIRE_ENTRY(Sm80IndexerEntry),
};

Kernel Sm90IndexerEntry(const Shape& shape, const Tile& tile);

inline constexpr KernelSpec kSm90Indexer = {
    .name = "sm90 indexer",
    .role = Role::kIndexer,
    .needs = kWgmma,
    .latent = true,
    .key_dims = kSm80Indexer.key_dims,
    .value_dims = kSm80Indexer.value_dims,
    .types = kIndexerTypes,
    .tile = [](const Shape&, const Gpu&) { return IndexerTile(1); },
    .entry = QUIRE_ENTRY(Sm90IndexerEntry),
};

}  // namespace quire::cuda
