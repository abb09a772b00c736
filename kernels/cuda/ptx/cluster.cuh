// A cluster's barrier, and reads of its other blocks' shared memory. Before sm_90 there are no
// clusters, and nothing calls these.

#pragma once

#include <cstdint>

#include "kernels/cuda/ptx/copy.cuh"

#if __CUDA_ARCH__ >= 900
#define QUIRE_FROM_SM90(...) asm volatile(__VA_ARGS__)
#else
#define QUIRE_FROM_SM90(...)
#endif

namespace quire::cuda {

// By every thread of the cluster that has not exited.
QUIRE_DEVICE void ArriveInCluster() {
  QUIRE_FROM_SM90("barrier.cluster.arrive.release;" :: : "memory");
}

// The same, for a thread that has nothing to show the others.
QUIRE_DEVICE void ArriveInClusterRelaxed() {
  QUIRE_FROM_SM90("barrier.cluster.arrive.relaxed;" :: : "memory");
}

QUIRE_DEVICE void WaitForCluster() {
  QUIRE_FROM_SM90("barrier.cluster.wait.acquire;" :: : "memory");
}

// What block `rank` has where this block has `own`.
QUIRE_DEVICE float2 LoadFromBlock([[maybe_unused]] int rank, const float2& own) {
  float2 value = {};
  QUIRE_FROM_SM90(
      "{ .reg .b32 at; mapa.shared::cluster.u32 at, %2, %3;"
      "  ld.shared::cluster.v2.f32 {%0, %1}, [at]; }" : "=f"(value.x),
      "=f"(value.y) : "r"(SharedAddress(&own)), "r"(rank) : "memory");
  return value;
}

QUIRE_DEVICE float4 LoadFromBlock([[maybe_unused]] int rank, const float4& own) {
  float4 value = {};
  QUIRE_FROM_SM90(
      "{ .reg .b32 at; mapa.shared::cluster.u32 at, %4, %5;"
      "  ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [at]; }" : "=f"(value.x),
      "=f"(value.y), "=f"(value.z), "=f"(value.w) : "r"(SharedAddress(&own)), "r"(rank) : "memory");
  return value;
}

}  // namespace quire::cuda

#undef QUIRE_FROM_SM90
