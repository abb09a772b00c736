// Turns a warp's 16 rows of bf16 queries into fp16, in shared memory. FP8 widens to fp16 in one
// instruction and to bf16 in four, so Hopper's wide kernels multiply it in fp16 whatever Q is.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/swizzle.h"
#include "kernels/cuda/ptx/copy.cuh"
#include "kernels/cuda/ptx/grid.cuh"
#include "kernels/cuda/ptx/math.cuh"

namespace quire::cuda {

// A lane has a quarter of each of the two rows whose scores it holds.
template <int kTileRows>
class HalfQueries {
 public:
  // Reads all the rows' panels. `rows` is the address of the first.
  QUIRE_DEVICE HalfQueries(uint32_t rows, int panels) : rows_(rows) {
    uint32_t largest[2] = {};
    ForEachChunk(0, panels, [&](int r, uint32_t address) {
      const uint4 words = LoadSharedChunk(address);
      for (const uint32_t pair : {words.x, words.y, words.z, words.w}) {
        largest[r] = __vmaxu2(largest[r], pair & 0x7FFF7FFF);
      }
    });
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      const float2 pair = Unpack<Element::kBFloat16>(largest[r]);
      scales_[r] = HalfScaleFor(MaxOverLanes<1, 4>(fmaxf(pair.x, pair.y)));
    }
  }

  QUIRE_DEVICE float unit(int r) const { return scales_[r].unit; }

  QUIRE_DEVICE void Convert(int first_panel, int end_panel) const {
    ForEachChunk(first_panel, end_panel, [&](int r, uint32_t address) {
      const auto convert = [&](uint32_t word) {
        const float2 pair = Unpack<Element::kBFloat16>(word);
        return Pack<Element::kHalf>(pair.x * scales_[r].scale, pair.y * scales_[r].scale);
      };
      const uint4 words = LoadSharedChunk(address);
      StoreShared(address,
                  {convert(words.x), convert(words.y), convert(words.z), convert(words.w)});
    });
  }

 private:
  template <typename Visit>
  QUIRE_DEVICE void ForEachChunk(int first_panel, int end_panel, Visit visit) const {
    const int lane = LaneHere();
    const uint32_t first = rows_ + ChunkOffset<kTileRows>(lane / 4, 2 * (lane % 4));
#pragma unroll 1
    for (int panel = first_panel; panel < end_panel; ++panel) {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        visit(i / 2,
              ChunkAfter<kTileRows>(first, 8 * (i / 2), i % 2) + (panel * kTileRows * kPanelBytes));
      }
    }
  }

  uint32_t rows_;
  HalfScale scales_[2];
};

}  // namespace quire::cuda
