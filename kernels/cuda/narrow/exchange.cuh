// Where a crew of four warps, each of which has scored a quarter of the dims, adds up its scores.

#pragma once

#include "kernels/cuda/narrow/limits.h"
#include "kernels/cuda/ptx/grid.cuh"

namespace quire::cuda {

// Lives in shared memory. It is for 16 rows and 32 keys.
class Exchange {
 public:
  // Every warp adds the quarters in the same order, so all get the same bits. The crew must meet
  // once more before the next call.
  QUIRE_DEVICE void Sum(int barrier, int warp, float (&scores)[2][2][4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float(&four)[4] = scores[i / 2][i % 2];
      quarters_[warp][i][Lane()] = {four[0], four[1], four[2], four[3]};
    }
    SyncAt(barrier, kCrewWarps * kWarpSize);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float4 sum = quarters_[0][i][Lane()];
#pragma unroll
      for (int other = 1; other < kCrewWarps; ++other) {
        const float4 quarter = quarters_[other][i][Lane()];
        sum = {sum.x + quarter.x, sum.y + quarter.y, sum.z + quarter.z, sum.w + quarter.w};
      }
      float(&four)[4] = scores[i / 2][i % 2];
      four[0] = sum.x, four[1] = sum.y, four[2] = sum.z, four[3] = sum.w;
    }
  }

 private:
  float4 quarters_[kCrewWarps][4][kWarpSize];
};
static_assert(sizeof(Exchange) == kExchangeBytes);

}  // namespace quire::cuda
