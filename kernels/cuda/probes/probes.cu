#include <cstdint>

#include "kernels/cuda/probes.h"
#include "kernels/cuda/probes/matrix_probe.cuh"
#include "kernels/cuda/ptx/grid.cuh"
#include "kernels/cuda/ptx/mma.cuh"

namespace quire::cuda {
namespace {

__global__ void __launch_bounds__(kProbeThreads) ReadProbe(const uint4* words, size_t count) {
  constexpr int kInFlight = 4;
  const size_t first = (size_t{blockIdx.x} * kInFlight * kProbeThreads) + threadIdx.x;
#pragma unroll
  for (int i = 0; i < kInFlight; ++i) {
    if (first + (i * kProbeThreads) >= count) return;
    asm volatile("{ .reg .b32 a, b, c, d; ld.volatile.global.v4.b32 {a, b, c, d}, [%0]; }" ::"l"(
        words + first + (i * kProbeThreads)));
  }
}

__global__ void __launch_bounds__(kProbeThreads) MatrixProbe(int rounds, float* sink) {
  uint32_t operands[6];
#pragma unroll
  for (int i = 0; i < 6; ++i) operands[i] = ProbeOperand((6 * Thread()) + i);
  float sums[kProbeColumns / 2] = {};
#pragma unroll 1
  for (int step = 0; step < rounds * (kProbeDepth / 16); ++step) {
#pragma unroll
    for (int i = 0; i < kProbeColumns / 2; i += 4) {
      Mma<Element::kHalf>(operands, operands[4], operands[5], &sums[i]);
    }
  }
  KeepAlive(sums, sink);
}

}  // namespace

cudaError_t LaunchReadProbe(const void* data, size_t bytes, cudaStream_t stream) {
  const size_t count = bytes / sizeof(uint4);
  const auto blocks = static_cast<int>(CeilDiv<size_t>(Max<size_t>(count, 1), 4 * kProbeThreads));
  return Enqueue({AsKernel(ReadProbe), blocks, kProbeThreads}, {&data, &count}, stream);
}

cudaError_t LaunchMatrixProbe(int rounds, int sms, int compute_capability, cudaStream_t stream,
                              double* flops) {
  *flops = 2.0 * 16 * kProbeColumns * kProbeDepth * (kProbeThreads / kWarpSize) * sms * rounds;
  const float* sink = nullptr;
  const Kernel kernel = compute_capability == 90 ? Sm90MatrixProbeKernel() : AsKernel(MatrixProbe);
  return Enqueue({kernel, sms, kProbeThreads}, {&rounds, &sink}, stream);
}

}  // namespace quire::cuda
