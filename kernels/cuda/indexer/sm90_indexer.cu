// The indexer with FP8 wgmma, for Hopper. See docs/kernels/indexer.md.

#include <cstdint>

#include "kernels/cuda/indexer/top_keys.cuh"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/ptx/barrier.cuh"
#include "kernels/cuda/ptx/wgmma.cuh"

namespace quire::cuda {
namespace {

// The Products of scores.cuh. A query is one row of a swizzled panel.
class Fp8Products {
 public:
  static QUIRE_DEVICE void Put(const AttendParams& /*params*/, char* queries, int column, int word,
                               int t, uint32_t bytes) {
    reinterpret_cast<uint32_t*>(queries + ChunkOffset<kIndexColumns>(column, word))[t] = bytes;
  }

  static QUIRE_DEVICE void Publish() { FenceAsyncProxy(); }

  QUIRE_DEVICE Fp8Products(const AttendParams& /*params*/, const KeyWords& words) {
    uint32_t in_order[4 * kSteps];
#pragma unroll
    for (int i = 0; i < 4 * kSteps; ++i) in_order[i] = words[i % 2][i / 2];
    CopyOperand(in_order, keys_);
  }

  QUIRE_DEVICE void Multiply(uint32_t queries, int block, float (&dots)[kIndexColumns / 2]) {
    const SharedOperand<kIndexColumns> columns(queries + (block * kIndexColumns * kPanelBytes));
    Pin(keys_);
    BeginWgmmas();
    WgmmaFp8<false>(&keys_[0], columns.Columns(0), dots);
#pragma unroll
    for (int step = 1; step < kSteps; ++step) {
      WgmmaFp8<true>(&keys_[4 * step], columns.Columns(step), dots);
    }
    CommitWgmmas();
    WaitForWgmmas<0>();
    Pin(dots);
  }

 private:
  static constexpr int kSteps = kIndexDim / 32;

  uint32_t keys_[4 * kSteps];
};

}  // namespace

Kernel Sm90IndexerEntry(const Shape& /*shape*/, const Tile& /*tile*/) {
  return AsKernel(TopKeys<Fp8Products>);
}

}  // namespace quire::cuda
