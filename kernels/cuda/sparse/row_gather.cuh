// A warp gathers its rows of a tile from a cache of any format, and leaves them as 16-bit panels.
//
// FP8 bytes land as they are stored, and are widened a panel of them at a time. A lane widens part
// of one row, and so needs only that row's scales.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/page_walk.h"
#include "kernels/cuda/common/row_copy.cuh"
#include "kernels/cuda/ptx/math.cuh"
#include "kernels/cuda/sparse/params.h"

namespace quire::cuda {

// The kernels apply the scale of the call's own cache. This is what another's rows need besides.
QUIRE_DEVICE float RelativeScale(const PagedTensor& tensor, const PagedTensor& own, int kv_head) {
  return tensor.scales == own.scales && tensor.scale_stride == own.scale_stride
             ? 1
             : ScaleOf(tensor, kv_head) / ScaleOf(own, kv_head);
}

// For kRows rows of kPanels panels. Lane l looks after row l % kRows.
template <Element kType, int kKeys, int kRows, int kPanels>
class RowGather {
 public:
  QUIRE_DEVICE explicit RowGather(const Packing& packing) : packing_(packing) {}

  // `rows` is the address of the warp's first. A null row becomes zeros.
  static QUIRE_DEVICE void StartWide(uint32_t rows, const PagedTensor& tensor, const char* row) {
    Copy<kPanels>::Start(rows, row, tensor.row_bytes);
  }

  // Bytes may land in the last of the panels that they will fill.
  QUIRE_DEVICE uint32_t LandingWithin(uint32_t rows) const {
    return rows + (fp8_panels() / 2 * kPanelStride);
  }

  // FP8 takes this, StartTail and Widen. A plain cache's rows are multiplied by `scale`.
  QUIRE_DEVICE void StartBytes(uint32_t landing, const Cache& cache, const PagedTensor& tensor,
                               const char* row, int in_page, float scale) {
    const int words = row != nullptr && is_packed() ? packing_.scale_bytes / 4 : 0;
    const char* scales = row + ScalesOffset(cache, packing_, in_page);
#pragma unroll
    for (int i = 0; i < kScales; ++i) {
      scales_[i] = LoadIf(i < words, scales + (4 * i), __float_as_uint(scale));
    }
    if (is_packed()) {
      Start<kScales>(cache, landing, row, packing_.fp8_elements);
    } else {
      Start<CeilDiv(kPanels, 2)>(cache, landing, row, tensor.row_bytes);
    }
  }

  // The panels of a packed row that are not FP8.
  QUIRE_DEVICE void StartTail(uint32_t rows, const Cache& cache, const char* row) const {
#pragma unroll 1
    for (int panel = fp8_panels(); panel < kPanels; ++panel) {
      const bool is_tail = row != nullptr && panel == fp8_panels();
      Start<1>(cache, rows + (panel * kPanelStride), is_tail ? row + packing_.tail_offset : nullptr,
               kPanelBytes);
    }
  }

  // REQUIRES: the lane has waited for its copies.
  template <typename Way>
  QUIRE_DEVICE void Widen(uint32_t landing, uint32_t rows, Way way) {
    const int lane = LaneHere();
    const int first = lane / kRows * kLaneChunks;
    const int half = first / (kPanelChunks / 2);  // Which of a round's two panels the lane fills.
    if (is_packed() && packing_.exponents) ExpandExponents(half);
    uint32_t from = landing + ChunkOffset<kKeys>(lane % kRows, first);
    uint32_t to = rows + ChunkOffset<kKeys>(lane % kRows, 2 * first);
    __syncwarp();
#pragma unroll 1
    for (int left = fp8_panels(); left > 0; left -= 2) {
      uint4 bytes[kLaneChunks];
#pragma unroll
      for (int i = 0; i < kLaneChunks; ++i) bytes[i] = LoadSharedChunk(from ^ (i * kChunkBytes));
      __syncwarp();
      if (half < left) {
#pragma unroll
        for (int i = 0; i < kLaneChunks; ++i) {
          StoreShared(to ^ (2 * i * kChunkBytes), Scaled(bytes[i].x, bytes[i].y, way));
          StoreShared(to ^ (((2 * i) + 1) * kChunkBytes), Scaled(bytes[i].z, bytes[i].w, way));
        }
      }
#pragma unroll
      for (int i = 1; i < kScales; ++i) scales_[i - 1] = scales_[i];
      from += kPanelStride;
      to += 2 * kPanelStride;
    }
  }

 private:
  static constexpr int kPanelStride = kKeys * kPanelBytes;
  static constexpr int kLaneChunks = kPanelChunks * kRows / kWarpSize;
  static constexpr int kScales = 4;  // A packed row has so many panels of bytes.

  template <int kCount>
  using Copy = RowCopy<kKeys, kRows, kCount * kPanelChunks, 1>;

  QUIRE_DEVICE bool is_packed() const { return kPanels > 2 * kScales && packing_.group > 0; }
  QUIRE_DEVICE int fp8_panels() const {
    return is_packed() ? packing_.fp8_elements / (kPanelBytes / 2) : kPanels;
  }

  template <int kCount>
  static QUIRE_DEVICE void Start(const Cache& cache, uint32_t to, const char* row, int bytes) {
    if (cache.half_aligned) [[unlikely]] {
      Copy<kCount>::template Start<kChunkBytes / 2>(to, row, bytes);
    } else {
      Copy<kCount>::Start(to, row, bytes);
    }
  }

  // From a byte for each panel to a float for each round.
  QUIRE_DEVICE void ExpandExponents(int half) {
    constexpr uint32_t kLeast = 1 << 22;  // 2^-127 is subnormal.
    const uint32_t words[] = {scales_[0], scales_[1]};
#pragma unroll
    for (int i = 0; i < kScales; ++i) {
      scales_[i] = Max(((words[i / 2] >> (8 * ((2 * (i % 2)) + half))) & 0xFF) << 23, kLeast);
    }
  }

  template <typename Way>
  QUIRE_DEVICE uint4 Scaled(uint32_t low, uint32_t high, Way way) const {
    const auto scaled = [scale = __uint_as_float(scales_[0])](uint32_t halves) {
      const float2 pair = Unpack<Element::kHalf>(halves);
      return Pack<kType>(pair.x * scale, pair.y * scale);
    };
    const uint2 first = way(low);
    const uint2 second = way(high);
    return {scaled(first.x), scaled(first.y), scaled(second.x), scaled(second.y)};
  }

  const Packing& packing_;
  uint32_t scales_[kScales];
};

}  // namespace quire::cuda
