// A cluster's barrier, and its other blocks' shared memory. Before sm_90 there are no clusters, and
// nothing calls these. From there on, a block that was launched without one is a cluster by itself.

#pragma once

#include <cstdint>

#include "kernels/cuda/ptx/copy.cuh"

#if __CUDA_ARCH__ >= 900
#define QUIRE_FROM_SM90(...) asm volatile(__VA_ARGS__)
#else
#define QUIRE_FROM_SM90(...)
#endif

// A fence for shared memory alone does not wait for the thread's stores to global memory.
#if __CUDACC_VER_MAJOR__ >= 13
#define QUIRE_CLUSTER_FENCE(kind, space) "fence." kind ".sync_restrict::shared::" space ".cluster;"
#else
#define QUIRE_CLUSTER_FENCE(kind, space) "fence.acq_rel.cluster;"
#endif

namespace quire::cuda {

QUIRE_DEVICE int ClusterNumber() {
  int number = 0;
  QUIRE_FROM_SM90("mov.u32 %0, %%clusterid.x;" : "=r"(number));
  return number;
}

QUIRE_DEVICE int RankInCluster() {
  int rank = 0;
  QUIRE_FROM_SM90("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
  return rank;
}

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

// Shows the barriers that this thread has initialised to those that wait for its next arrival.
QUIRE_DEVICE void PublishBarriers() {
  QUIRE_FROM_SM90("fence.mbarrier_init.release.cluster;" :: : "memory");
}

// Where block `rank` has what this one has at `address`.
QUIRE_DEVICE uint32_t InBlock([[maybe_unused]] int rank, uint32_t address) {
#if __CUDA_ARCH__ >= 900
  asm("mapa.shared::cluster.u32 %0, %0, %1;" : "+r"(address) : "r"(rank));
#endif
  return address;
}

// Arrives at that block's barrier. Whoever then waits there and calls AcquireClusterMemory finds
// what this block had in shared memory when it last met.
QUIRE_DEVICE void ArriveInBlock([[maybe_unused]] int rank, [[maybe_unused]] uint32_t barrier) {
  QUIRE_FROM_SM90(QUIRE_CLUSTER_FENCE(
      "release", "cta") "mbarrier.arrive.relaxed.cluster.shared::cluster.b64 _, [%0];" ::
                      "r"(InBlock(rank, barrier)) : "memory");
}

QUIRE_DEVICE void AcquireClusterMemory() {
  QUIRE_FROM_SM90(QUIRE_CLUSTER_FENCE("acquire", "cluster"):: : "memory");
}

// A float2 or a float4, from an address that InBlock made.
template <typename T>
QUIRE_DEVICE T LoadInCluster([[maybe_unused]] uint32_t address) {
  T value = {};
  if constexpr (sizeof(T) == sizeof(float2)) {
    QUIRE_FROM_SM90("ld.shared::cluster.v2.f32 {%0, %1}, [%2];" : "=f"(value.x),
                    "=f"(value.y) : "r"(address) : "memory");
  } else {
    QUIRE_FROM_SM90("ld.shared::cluster.v4.f32 {%0, %1, %2, %3}, [%4];" : "=f"(value.x),
                    "=f"(value.y), "=f"(value.z), "=f"(value.w) : "r"(address) : "memory");
  }
  return value;
}

// What block `rank` has where this block has `own`.
template <typename T>
QUIRE_DEVICE T LoadFromBlock(int rank, const T& own) {
  return LoadInCluster<T>(InBlock(rank, SharedAddress(&own)));
}

}  // namespace quire::cuda

#undef QUIRE_CLUSTER_FENCE
#undef QUIRE_FROM_SM90
