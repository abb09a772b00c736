#include <cstdint>

#include "kernels/cuda/probes/matrix_probe.cuh"
#include "kernels/cuda/ptx/barrier.cuh"
#include "kernels/cuda/ptx/grid.cuh"
#include "kernels/cuda/ptx/wgmma.cuh"

namespace quire::cuda {
namespace {

__global__ void __launch_bounds__(kProbeThreads) Sm90MatrixProbe(int rounds, float* sink) {
  constexpr int kWords = kProbeColumns * kProbeDepth / 2;
  __shared__ __align__(kTileAlignment) uint32_t tile[kWords];
  for (int i = Thread(); i < kWords; i += kProbeThreads) tile[i] = ProbeOperand(i);
  FenceAsyncProxy();
  __syncthreads();

  const SharedOperand<kProbeColumns> operand(SharedAddress(tile));
  float sums[kProbeColumns / 2] = {};
#pragma unroll 1
  for (int round = 0; round < rounds; ++round) {
    Pin(sums);
    BeginWgmmas();
#pragma unroll
    for (int step = 0; step < kProbeDepth / 16; ++step) {
      Wgmma<Element::kHalf, SumOver::kColumns, true>(operand.Columns(step), operand.Columns(step),
                                                     sums);
    }
    CommitWgmmas();
    WaitForWgmmas<0>();
    Pin(sums);
  }
  KeepAlive(sums, sink);
}

}  // namespace

Kernel Sm90MatrixProbeKernel() { return AsKernel(Sm90MatrixProbe); }

}  // namespace quire::cuda
