// Combines two finished results over disjoint keys. A warp takes one row at a time.

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <cstdint>

#include "kernels/cuda/common/results.cuh"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/ptx/grid.cuh"

namespace quire::cuda {
namespace {

template <typename T>
QUIRE_DEVICE void MergeRow(const MergePairParams& params, const QueryRow& row) {
  const auto lse_of = [&](const MergePairParams::Result& part) {
    const float lse = *reinterpret_cast<const float*>(AddressOf(part.lse, row));
    return isinf(lse) ? -kInfinity : lse;
  };
  const float first_lse = lse_of(params.first);
  const float second_lse = lse_of(params.second);
  const float max = Baseline(fmaxf(first_lse, second_lse));
  const float first_weight = Exp2(kLog2E * (first_lse - max));
  const float second_weight = Exp2(kLog2E * (second_lse - max));
  const float sum = first_weight + second_weight;
  __syncwarp();  // The merged LSE may overwrite one that other lanes have yet to read.

  for (int column = Lane(); column < params.dim; column += kWarpSize) {
    const auto term = [&](const MergePairParams::Result& part, float weight) {
      if (weight == 0) return 0.0F;
      const T value = reinterpret_cast<const T*>(AddressOf(part.output, row))[column];
      return weight / sum * static_cast<float>(value);
    };
    reinterpret_cast<T*>(AddressOf(params.merged.output, row))[column] =
        static_cast<T>(term(params.first, first_weight) + term(params.second, second_weight));
  }
  if (Lane() == 0 && params.merged.lse.data != nullptr) {
    *reinterpret_cast<float*>(AddressOf(params.merged.lse, row)) =
        sum == 0 ? params.empty_lse : max + logf(sum);
  }
}

__global__ void __launch_bounds__(kSimpleThreads)
    MergePair(const __grid_constant__ MergePairParams params) {
  WaitForPreviousKernel();
  LetNextKernelStart();
  ForEachInGrid(int64_t{params.tokens} * params.heads * kWarpSize, [&](int64_t index) {
    index /= kWarpSize;
    const QueryRow row = {{.token = static_cast<int32_t>(index / params.heads)},
                          static_cast<int32_t>(index % params.heads)};
    if (params.type == Element::kFloat) {
      MergeRow<float>(params, row);
    } else if (params.type == Element::kHalf) {
      MergeRow<__half>(params, row);
    } else {
      MergeRow<__nv_bfloat16>(params, row);
    }
  });
}

}  // namespace

Kernel MergePairKernel() { return AsKernel(MergePair); }

}  // namespace quire::cuda
