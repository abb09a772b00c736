// The soft cap for a warp's tile of scores, where the special functions of Tanh would outlast the
// products.

#pragma once

#include "kernels/cuda/params.h"
#include "kernels/cuda/ptx/grid.cuh"
#include "kernels/cuda/ptx/math.cuh"

namespace quire::cuda {

// A minimax fit that errs by 4e-6. REQUIRES: |x| <= 1.
QUIRE_DEVICE float TanhUpToOne(float x) {
  const float square = x * x;
  float series = fmaf(square, 0.00886798F, -0.04450687F);
  series = fmaf(square, series, 0.13021584F);
  series = fmaf(square, series, -0.33297878F);
  return x * fmaf(square, series, 1);
}

// Multiplies score i by factor(i), and caps. Few scores pass the cap, and the others get the same
// bits whether or not one does.
template <int kCount, typename Factor>
QUIRE_DEVICE void SoftCapTile(const Scoring& scoring, Factor factor, float (&scores)[kCount]) {
  float largest[4] = {};  // Independent chains.
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    scores[i] *= factor(i) * scoring.inverse_cap;
    largest[i % 4] = fmaxf(largest[i % 4], fabsf(scores[i]));
  }
  if (AnyLane(fmaxf(fmaxf(largest[0], largest[1]), fmaxf(largest[2], largest[3])) > 1)) {
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float near = TanhUpToOne(scores[i]);
      const float far = Tanh(scores[i]);
      scores[i] = scoring.cap * (fabsf(scores[i]) > 1 ? far : near);
    }
  } else {
#pragma unroll
    for (int i = 0; i < kCount; ++i) scores[i] = scoring.cap * TanhUpToOne(scores[i]);
  }
}

}  // namespace quire::cuda
