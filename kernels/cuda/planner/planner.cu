// The survey and the planner on a GPU.

#include <cstdint>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/planner/planner.h"
#include "kernels/cuda/planner/tokens.h"
#include "kernels/cuda/ptx/grid.cuh"

namespace quire::cuda {
namespace {

constexpr int kWarps = kPlannerThreads / kWarpSize;

// The value of the given lane, or zero for lane -1.
template <typename T>
QUIRE_DEVICE T OfLane(T value, int lane) {
  value = WordsFromLane(value, lane);
  return lane < 0 ? T{} : value;
}

struct WarpSums {
  alignas(16) char bytes[kWarps * 64];
};

// The Block of planner/block.h.
class DeviceBlock {
 public:
  QUIRE_DEVICE explicit DeviceBlock(WarpSums& sums) : sums_(sums) {}

  template <typename Visit>
  QUIRE_DEVICE void ForEach(int32_t count, Visit visit) const {
#pragma unroll 1
    for (int32_t i = Thread(); i < count; i += kPlannerThreads) visit(i);
    __syncthreads();
  }

  template <typename Value>
  QUIRE_DEVICE auto Sum(int32_t count, Value value) const {
    return Scan(count, value, [](int32_t, const auto&) {});
  }

  template <typename Value, typename Store>
  QUIRE_DEVICE auto Scan(int32_t count, Value value, Store store) const {
    using T = decltype(value(0));
    static_assert(kWarps * sizeof(T) <= sizeof(WarpSums));
    T* sums = reinterpret_cast<T*>(sums_.bytes);
    const int warp = Warp();
    T total = {};
#pragma unroll 1
    for (int32_t first = 0; first < count; first += kPlannerThreads) {
      const int32_t i = first + Thread();
      const int warps = Min(CeilDiv(count - first, kWarpSize), kWarps);
      T through = {};
      if (warp < warps) {
        through = ScanLanes<kWarpSize>(i < count ? value(i) : T{});
        if (Lane() == kWarpSize - 1) sums[warp] = through;
      }
      __syncthreads();
      T warp_sums = sums[Min(Lane(), warps - 1)];
      if (warps > 1) warp_sums = ScanLanes<kWarps>(warp_sums);
      const T before = total + OfLane(warp_sums, warp - 1) + OfLane(through, Lane() - 1);
      if (i < count) store(i, before);
      total = total + OfLane(warp_sums, warps - 1);
      __syncthreads();
    }
    return total;
  }

  static QUIRE_DEVICE int32_t Add(int32_t* target, int32_t value) {
    return atomicAdd(target, value);
  }
  template <typename T>
  static QUIRE_DEVICE T Raise(T* target, T value) {
    return atomicMax(target, value);
  }

 private:
  WarpSums& sums_;
};

__global__ void __launch_bounds__(kPlannerThreads, 2)
    SurveyTables(const __grid_constant__ PlannerParams params) {
  __shared__ WarpSums sums;
  DeviceBlock block(sums);
  PrefetchParams(params);
  WaitForPreviousKernel();
  LetNextKernelStart();
  Survey<DeviceBlock>(params, block, static_cast<int32_t>(blockIdx.x)).Run();
}

template <bool kTablesAreShared>
__global__ void __launch_bounds__(kPlannerThreads, 1)
    Planner(const __grid_constant__ PlannerParams params) {
  extern __shared__ __align__(16) char memory[];
  __shared__ Totals totals;
  __shared__ WarpSums sums;
  static_assert(sizeof totals + sizeof sums <= kPlannerStaticBytes);
  DeviceBlock block(sums);
  PrefetchParams(params);
  ClearTotals(block, totals);
  WaitForPreviousKernel();
  PlanStep(params, block, static_cast<int32_t>(blockIdx.x), totals,
           kTablesAreShared ? memory : params.tables);
  // Later kernels read the plan without waiting, so none may start before this.
  __threadfence();
  __syncthreads();
  LetNextKernelStart();
}

__global__ void __launch_bounds__(kPlannerThreads, 2)
    Tokens(const __grid_constant__ PlannerParams params) {
  __shared__ WarpSums sums;
  DeviceBlock block(sums);
  PrefetchParams(params);
  WaitForPreviousKernel();
  LetNextKernelStart();
  ListTokens(params, block, static_cast<int32_t>(blockIdx.x) * kPlannerThreads);
}

}  // namespace

Kernel SurveyKernel() { return AsKernel(SurveyTables); }
Kernel TokensKernel() { return AsKernel(Tokens); }

Kernel PlannerKernel(bool tables_are_shared) {
  return tables_are_shared ? AsKernel(Planner<true>) : AsKernel(Planner<false>);
}

}  // namespace quire::cuda
