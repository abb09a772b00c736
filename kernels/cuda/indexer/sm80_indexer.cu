// The indexer with fp16 mma.sync, for every card. See docs/kernels/indexer.md.

#include <cstdint>

#include "kernels/cuda/indexer/top_keys.cuh"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/ptx/math.cuh"
#include "kernels/cuda/ptx/mma.cuh"

namespace quire::cuda {
namespace {

// The Products of scores.cuh. A word widens to one step's operand, and the queries lie so that a
// lane reads two steps of eight columns as one chunk.
class HalfProducts {
 public:
  static QUIRE_DEVICE void Put(const AttendParams& params, char* queries, int column, int word,
                               int t, uint32_t bytes) {
    auto* chunk =
        reinterpret_cast<uint2*>(queries + Offset(column / 8, word, (column % 8 * 4) + t));
    WithWidening(params, [&](auto way) { chunk[word % 2] = way(bytes); });
  }

  static QUIRE_DEVICE void Publish() {}

  QUIRE_DEVICE HalfProducts(const AttendParams& params, const KeyWords& words) {
    WithWidening(params, [&](auto way) {
#pragma unroll
      for (int step = 0; step < kSteps; ++step) {
        const uint2 upper = way(words[0][step]);
        const uint2 lower = way(words[1][step]);
        uint32_t(&a)[4] = keys_[step];
        a[0] = upper.x, a[1] = lower.x, a[2] = upper.y, a[3] = lower.y;
      }
    });
  }

  QUIRE_DEVICE void Multiply(uint32_t queries, int block, float (&dots)[kIndexColumns / 2]) const {
    constexpr int kEights = kIndexColumns / 8;
    const uint32_t first = queries + Offset(block * kEights, 0, Lane());
#pragma unroll
    for (float& dot : dots) dot = 0;
#pragma unroll
    for (int step = 0; step < kSteps; step += 2) {
#pragma unroll
      for (int eight = 0; eight < kEights; ++eight) {
        const uint4 b = LoadSharedChunk(first + Offset(eight, step, 0));
        Mma<Element::kHalf>(keys_[step], b.x, b.y, &dots[4 * eight]);
        Mma<Element::kHalf>(keys_[step + 1], b.z, b.w, &dots[4 * eight]);
      }
    }
  }

 private:
  static constexpr int kSteps = kIndexDim / 16;

  static QUIRE_DEVICE constexpr int Offset(int eight, int step, int lane) {
    return ((((eight * kSteps / 2) + (step / 2)) * kWarpSize) + lane) * kChunkBytes;
  }

  uint32_t keys_[kSteps][4];
};

}  // namespace

Kernel Sm80IndexerEntry(const Shape& /*shape*/, const Tile& /*tile*/) {
  return AsKernel(TopKeys<HalfProducts>);
}

}  // namespace quire::cuda
