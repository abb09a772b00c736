// Turns a warp's rows of queries into fp16, in shared memory. FP8 widens to fp16 in one instruction
// and to bf16 in four, so Hopper's kernels multiply it in fp16 whatever Q is.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/swizzle.h"
#include "kernels/cuda/ptx/copy.cuh"
#include "kernels/cuda/ptx/grid.cuh"
#include "kernels/cuda/ptx/math.cuh"

namespace quire::cuda {

// A lane has a quarter of row lane / 4, in each of kEights groups of eight rows.
template <int kTileRows, int kEights = 2>
class HalfQueries {
 public:
  // Reads all the rows' panels. `rows` is the address of the first.
  QUIRE_DEVICE HalfQueries(uint32_t rows, int panels, Element type = Element::kBFloat16)
      : rows_(rows), is_half_(type == Element::kHalf) {
    uint32_t largest[kEights] = {};
    ForEachSixteen(0, panels, [&](int r, uint32_t address) {
      for (const uint4 words : {LoadSharedChunk(address), LoadSharedChunk(address ^ kChunkBytes)}) {
        for (const uint32_t pair : {words.x, words.y, words.z, words.w}) {
          largest[r] = __vmaxu2(largest[r], pair & 0x7FFF7FFF);
        }
      }
    });
#pragma unroll
    for (int r = 0; r < kEights; ++r) {
      const float2 pair = Unpack<Element::kBFloat16>(largest[r]);
      scales_[r] = HalfScaleFor(MaxOverLanes<1, 4>(fmaxf(pair.x, pair.y)));
    }
  }

  QUIRE_DEVICE float unit(int r) const { return is_half_ ? 1 : scales_[r].unit; }

  // With kInFp8Order, each 16 dims are left in the order in which ldmatrix delivers as many bytes:
  // the even pairs, and then the odd ones.
  template <bool kInFp8Order = false>
  QUIRE_DEVICE void Convert(int first_panel, int end_panel) const {
    ForEachSixteen(first_panel, end_panel, [&](int r, uint32_t address) {
      const uint4 low = LoadSharedChunk(address);
      const uint4 high = LoadSharedChunk(address ^ kChunkBytes);
      uint32_t pairs[8] = {low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w};
#pragma unroll
      for (uint32_t& word : pairs) {
        const float2 pair = Unpack<Element::kBFloat16>(word);
        const float scale = scales_[r].scale;
        if (!is_half_) word = Pack<Element::kHalf>(pair.x * scale, pair.y * scale);
      }
      const auto at = [&](int i) { return pairs[kInFp8Order ? (2 * (i % 4)) + (i / 4) : i]; };
      StoreShared(address, {at(0), at(1), at(2), at(3)});
      StoreShared(address ^ kChunkBytes, {at(4), at(5), at(6), at(7)});
    });
  }

 private:
  template <typename Visit>
  QUIRE_DEVICE void ForEachSixteen(int first_panel, int end_panel, Visit visit) const {
    const int lane = LaneHere();
    const uint32_t first = rows_ + ChunkOffset<kTileRows>(lane / 4, 2 * (lane % 4));
#pragma unroll 1
    for (int panel = first_panel; panel < end_panel; ++panel) {
#pragma unroll
      for (int r = 0; r < kEights; ++r)
        visit(r, first + ((panel * kTileRows) + (8 * r)) * kPanelBytes);
    }
  }

  uint32_t rows_;
  bool is_half_;
  HalfScale scales_[kEights];
};

}  // namespace quire::cuda
