// A thread's place in its block, exchanges within a warp, and the order between kernels.

#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/cuda/portable.h"

namespace quire::cuda {

inline constexpr uint32_t kAllLanes = 0xFFFFFFFF;

QUIRE_DEVICE int Thread() { return static_cast<int>(threadIdx.x); }
QUIRE_DEVICE int Lane() { return static_cast<int>(threadIdx.x % kWarpSize); }

// The lane, read where it is used. Whatever is derived from Lane() gets hoisted out of every loop,
// into registers that a kernel cannot spare for its rare paths.
QUIRE_DEVICE int LaneHere() {
  int lane;
  asm volatile("mov.u32 %0, %%laneid;" : "=r"(lane));
  __builtin_assume(lane >= 0 && lane < kWarpSize);
  return lane;
}

QUIRE_DEVICE int ThreadHere() {
  int thread;
  asm volatile("mov.u32 %0, %%tid.x;" : "=r"(thread));
  __builtin_assume(thread >= 0);
  return thread;
}

// The shuffle tells the compiler that the value is uniform, so it can live in a uniform register.
QUIRE_DEVICE int Uniform(int value) { return __shfl_sync(kAllLanes, value, 0); }
QUIRE_DEVICE int Warp() { return Uniform(static_cast<int>(threadIdx.x / kWarpSize)); }

QUIRE_DEVICE int WarpHere() { return Uniform(ThreadHere() / kWarpSize); }

template <typename T>
QUIRE_DEVICE T FromLane(T value, int lane) {
  return __shfl_sync(kAllLanes, value, lane);
}

template <typename T>
QUIRE_DEVICE T* FromLane(T* pointer, int lane) {
  return reinterpret_cast<T*>(__shfl_sync(kAllLanes, reinterpret_cast<uint64_t>(pointer), lane));
}

// Applies a shuffle to each word of a struct.
template <typename T, typename Shuffle>
QUIRE_DEVICE T ShuffleWords(T value, Shuffle shuffle) {
  uint32_t words[sizeof(T) / sizeof(uint32_t)];
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (uint32_t& word : words) word = shuffle(word);
  memcpy(&value, words, sizeof(T));
  return value;
}

template <typename T>
QUIRE_DEVICE T WordsFromLane(T value, int lane) {
  return ShuffleWords(value, [lane](uint32_t word) { return FromLane(word, lane); });
}

template <typename T>
QUIRE_DEVICE T FromLaneXor(T value, int mask) {
  return __shfl_xor_sync(kAllLanes, value, mask);
}

QUIRE_DEVICE bool AnyLane(bool predicate) { return __any_sync(kAllLanes, predicate) != 0; }

// Over the lanes whose numbers differ only in the bits from kFirst up to, but not including, kEnd.
template <int kFirst, int kEnd>
QUIRE_DEVICE float MaxOverLanes(float value) {
#pragma unroll
  for (int mask = kFirst; mask < kEnd; mask *= 2) value = fmaxf(value, FromLaneXor(value, mask));
  return value;
}

template <int kFirst, int kEnd>
QUIRE_DEVICE float SumOverLanes(float value) {
#pragma unroll
  for (int mask = kFirst; mask < kEnd; mask *= 2) value += FromLaneXor(value, mask);
  return value;
}

// The sum of `value` over this lane and those below it, among the first kLanes.
template <int kLanes, typename T>
QUIRE_DEVICE T ScanLanes(T value) {
#pragma unroll
  for (int distance = 1; distance < kLanes; distance *= 2) {
    const T below = ShuffleWords(
        value, [distance](uint32_t word) { return __shfl_up_sync(kAllLanes, word, distance); });
    if (Lane() >= distance) value = below + value;
  }
  return value;
}

// The grid's threads share the calls of visit(i) for each i < count.
template <typename Visit>
QUIRE_DEVICE void ForEachInGrid(int64_t count, Visit visit) {
  const int64_t threads = int64_t{gridDim.x} * blockDim.x;
#pragma unroll 1
  for (int64_t i = (int64_t{blockIdx.x} * blockDim.x) + threadIdx.x; i < count; i += threads) {
    visit(i);
  }
}

// The compiler would share a return with the kernel's last one, and jump there.
QUIRE_DEVICE void ExitThread() { asm volatile("exit;" ::: "memory"); }

// Named barriers. Barrier 0 belongs to __syncthreads.
QUIRE_DEVICE void SyncAt(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Also returns whether any of the threads came with `vote` set.
QUIRE_DEVICE bool SyncAndVote(int barrier, int threads, bool vote) {
  int any;
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %3, 0; bar.red.or.pred p, %1, %2, p; selp.b32 %0, 1, 0, p; }"
      : "=r"(any)
      : "r"(barrier), "r"(threads), "r"(static_cast<int>(vote))
      : "memory");
  return AnyLane(any != 0);  // Tells the compiler that it is uniform.
}

QUIRE_DEVICE void ArriveAt(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// Programmatic dependent launch: a kernel may start before the one ahead of it in the stream ends.
// Before Hopper, it cannot, and these do nothing.
QUIRE_DEVICE void WaitForPreviousKernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

QUIRE_DEVICE void LetNextKernelStart() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;" ::: "memory");
#endif
}

// A kernel's arguments start out in no cache. This takes their misses together, and before the
// wait, in place of one by one along the critical path: of the first kBytes, or of all.
template <int kBytes = 0, typename Params>
QUIRE_DEVICE void PrefetchParams(const Params& params) {
  constexpr int kLineWords = 16;
  constexpr int kWords = (kBytes > 0 ? kBytes : sizeof(Params)) / sizeof(uint32_t);
  uint32_t mixed = reinterpret_cast<const uint32_t*>(&params)[kWords - 1];
#pragma unroll
  for (int i = 0; i < kWords; i += kLineWords)
    mixed ^= reinterpret_cast<const uint32_t*>(&params)[i];
  // Harmless, and the compiler cannot drop it.
  if (mixed == 1) __nanosleep(0);
}

// A whole warp calls these, its first lane acts, and that lane alone gets the old value. A loop
// around them thus has no divergence, which would cost the rest of a kernel its uniform registers.
#define QUIRE_BY_FIRST_LANE(instruction, ...)                                \
  uint64_t earlier = 0;                                                      \
  asm volatile("{ .reg .pred p; setp.eq.b32 p, %1, 0; @p " instruction "; }" \
               : "+l"(earlier)                                               \
               : "r"(LaneHere()), "l"(counter)__VA_OPT__(, ) __VA_ARGS__     \
               : "memory");                                                  \
  return earlier

// What the block wrote before a barrier and this call is visible to whoever arrives later.
QUIRE_DEVICE uint64_t CountArrival(uint64_t* counter, uint64_t amount) {
  QUIRE_BY_FIRST_LANE("atom.acq_rel.gpu.global.add.u64 %0, [%2], %3", "l"(amount));
}

QUIRE_DEVICE uint64_t CountRelaxed(uint64_t* counter, uint64_t amount) {
  QUIRE_BY_FIRST_LANE("atom.relaxed.gpu.global.add.u64 %0, [%2], %3", "l"(amount));
}

QUIRE_DEVICE uint64_t LoadAndAcquire(const uint64_t* counter) {
  QUIRE_BY_FIRST_LANE("ld.acquire.gpu.global.u64 %0, [%2]");
}

// Stores `value` if it finds `expected`.
QUIRE_DEVICE uint64_t SwapAndAcquire(uint64_t* counter, uint64_t expected, uint64_t value) {
  QUIRE_BY_FIRST_LANE("atom.acquire.gpu.global.cas.b64 %0, [%2], %3, %4", "l"(expected),
                      "l"(value));
}
#undef QUIRE_BY_FIRST_LANE

QUIRE_DEVICE void StoreRelaxed(uint64_t* counter, uint64_t value) {
  asm volatile("st.relaxed.gpu.global.u64 [%0], %1;" ::"l"(counter), "l"(value) : "memory");
}

QUIRE_DEVICE uint32_t LoadAndAcquire(const uint32_t* word) {
  uint32_t value;
  asm volatile("ld.acquire.gpu.global.u32 %0, [%1];" : "=r"(value) : "l"(word) : "memory");
  return value;
}

// These two return the old value.
QUIRE_DEVICE uint32_t FetchAdd(uint32_t* counter, uint32_t amount) {
  uint32_t before;
  asm volatile("atom.relaxed.gpu.global.add.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(amount)
               : "memory");
  return before;
}

QUIRE_DEVICE uint32_t FetchAddAndRelease(uint32_t* counter, uint32_t amount) {
  uint32_t before;
  asm volatile("atom.release.gpu.global.add.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(counter), "r"(amount)
               : "memory");
  return before;
}

QUIRE_DEVICE void AddAndRelease(uint32_t* counter, uint32_t amount) {
  asm volatile("red.release.gpu.global.add.u32 [%0], %1;" ::"l"(counter), "r"(amount) : "memory");
}

// Returns the counter once the bits of `mask` in it are `value`. Fails the launch, rather than hang
// the card, if that takes minutes.
QUIRE_DEVICE uint32_t AcquireWhen(const uint32_t* counter, uint32_t mask, uint32_t value) {
  uint32_t seen;
  asm volatile(
      "{ .reg .pred p; .reg .u32 bits, tries;\n"
      "  mov.u32 tries, 0;\n"
      "AGAIN:\n"
      "  ld.acquire.gpu.global.u32 %0, [%1];\n"
      "  and.b32 bits, %0, %2;\n"
      "  setp.eq.u32 p, bits, %3;\n"
      "  @p bra DONE;\n"
      "  add.u32 tries, tries, 1;\n"
      "  setp.lt.u32 p, tries, 0x20000000;\n"
      "  @p bra AGAIN;\n"
      "  trap;\n"
      "DONE: }"
      : "=&r"(seen)
      : "l"(counter), "r"(mask), "r"(value)
      : "memory");
  return seen;
}

}  // namespace quire::cuda
