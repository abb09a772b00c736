// How FP8 rows become 16-bit panels. Their bytes land as they are stored, and each panel of bytes
// is widened in a round of its own, into two. A lane widens part of one row, and so needs only that
// row's scales.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/page_walk.h"
#include "kernels/cuda/common/swizzle.h"
#include "kernels/cuda/ptx/copy.cuh"
#include "kernels/cuda/ptx/math.cuh"

namespace quire::cuda {

// A packed row has so many rounds, and at most so many words of scales.
inline constexpr int kPackedRounds = 4;

// The kernels apply the scale of the call's own cache. This is what another's rows need besides.
QUIRE_DEVICE float RelativeScale(const PagedTensor& tensor, const PagedTensor& own, int kv_head) {
  return tensor.scales == own.scales && tensor.scale_stride == own.scale_stride
             ? 1
             : ScaleOf(tensor, kv_head) / ScaleOf(own, kv_head);
}

QUIRE_DEVICE uint32_t BitsOfExponent(uint32_t byte) {
  constexpr uint32_t kLeast = 1 << 22;  // 2^-127 is subnormal.
  return Max(byte << 23, kLeast);
}

// A row's scale for each round in turn. After the last it stays.
struct RoundScales {
  // From the words as they are stored. `half` is which of a round's two panels the lane fills.
  QUIRE_DEVICE void Decode(const Packing& packing, int half) {
    if (!packing.exponents) return;
    const uint32_t bytes[] = {words[0] >> (8 * half), words[1] >> (8 * half)};
#pragma unroll
    for (int i = 0; i < kPackedRounds; ++i) {
      words[i] = BitsOfExponent((bytes[i / 2] >> (16 * (i % 2))) & 0xFF);
    }
  }

  QUIRE_DEVICE float Next() {
    const float scale = __uint_as_float(words[0]);
#pragma unroll
    for (int i = 1; i < kPackedRounds; ++i) words[i - 1] = words[i];
    return scale;
  }

  uint32_t words[kPackedRounds];
};

// A lane's share of one round, for a warp that has kRows rows of a tile. Addresses are those of the
// warp's first row.
template <int kKeys, int kRows>
class RoundShare {
 public:
  QUIRE_DEVICE explicit RoundShare(int lane) : row_(lane % kRows), first_(lane / kRows * kChunks) {}

  QUIRE_DEVICE int row() const { return row_; }
  QUIRE_DEVICE int half() const { return first_ / (kPanelChunks / 2); }

  // The warp's other lanes may overwrite the panel once this returns.
  QUIRE_DEVICE void Read(uint32_t panel) {
    const uint32_t from = panel + ChunkOffset<kKeys>(row_, first_);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) bytes_[i] = LoadSharedChunk(from ^ (i * kChunkBytes));
    __syncwarp();
  }

  // Into `panel` or the next, as half() says.
  template <Element kType, typename Way>
  QUIRE_DEVICE void Widen(uint32_t panel, float scale, Way way) const {
#pragma unroll
    for (int i = 0; i < kChunks; ++i) WidenChunk<kType>(bytes_[i], panel, i, scale, way);
  }

  // Read and Widen, in fewer registers.
  template <Element kType, typename Way>
  QUIRE_DEVICE void WidenFrom(uint32_t bytes, uint32_t panel, float scale, Way way) const {
    const uint32_t from = bytes + ChunkOffset<kKeys>(row_, first_);
    uint4 next = LoadSharedChunk(from);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) {
      const uint4 chunk = next;
      if (i + 1 < kChunks) next = LoadSharedChunk(from ^ ((i + 1) * kChunkBytes));
      WidenChunk<kType>(chunk, panel, i, scale, way);
    }
  }

  // For bytes that are 16-bit elements already.
  QUIRE_DEVICE void CopyFrom(uint32_t bytes, uint32_t panel) const {
#pragma unroll 2
    for (int i = 0; i < kChunks; ++i) {
      const uint32_t chunk = ChunkOffset<kKeys>(row_, first_) ^ (i * kChunkBytes);
      StoreShared(panel + chunk, LoadSharedChunk(bytes + chunk));
    }
  }

  QUIRE_DEVICE void Clear(uint32_t panel) const {
    const uint32_t to = panel + ChunkOffset<kKeys>(row_, first_);
#pragma unroll
    for (int i = 0; i < kChunks; ++i) StoreShared(to ^ (i * kChunkBytes), uint4{});
  }

 private:
  static constexpr int kChunks = kPanelChunks * kRows / kWarpSize;

  template <Element kType, typename Way>
  QUIRE_DEVICE void WidenChunk(uint4 bytes, uint32_t panel, int i, float scale, Way way) const {
    const auto scaled = [&](uint32_t halves) {
      const float2 pair = Unpack<Element::kHalf>(halves);
      return Pack<kType>(pair.x * scale, pair.y * scale);
    };
    const auto widen = [&](uint32_t low, uint32_t high) {
      const uint2 first = way(low);
      const uint2 second = way(high);
      return uint4{scaled(first.x), scaled(first.y), scaled(second.x), scaled(second.y)};
    };
    const uint32_t to = panel + ChunkOffset<kKeys>(row_, 2 * first_);
    StoreShared(to ^ (2 * i * kChunkBytes), widen(bytes.x, bytes.y));
    StoreShared(to ^ (((2 * i) + 1) * kChunkBytes), widen(bytes.z, bytes.w));
  }

  int row_;
  int first_;
  uint4 bytes_[kChunks];
};

}  // namespace quire::cuda
