// Shared-memory addresses, and asynchronous copies into them by ordinary threads.

#pragma once

#include <cstdint>

#include "kernels/cuda/portable.h"

namespace quire::cuda {

QUIRE_DEVICE uint32_t SharedAddress(const void* pointer) {
  return static_cast<uint32_t>(__cvta_generic_to_shared(pointer));
}

QUIRE_DEVICE uint2 LoadShared(uint32_t address) {
  uint2 value;
  asm volatile("ld.shared.v2.b32 {%0, %1}, [%2];"
               : "=r"(value.x), "=r"(value.y)
               : "r"(address)
               : "memory");
  return value;
}

QUIRE_DEVICE uint4 LoadSharedChunk(uint32_t address) {
  uint4 value;
  asm volatile("ld.shared.v4.b32 {%0, %1, %2, %3}, [%4];"
               : "=r"(value.x), "=r"(value.y), "=r"(value.z), "=r"(value.w)
               : "r"(address)
               : "memory");
  return value;
}

QUIRE_DEVICE void StoreShared(uint32_t address, uint4 value) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(value.x),
               "r"(value.y), "r"(value.z), "r"(value.w)
               : "memory");
}

template <typename T>
QUIRE_DEVICE T& SharedAt(uint32_t address) {
  return *static_cast<T*>(__cvta_shared_to_generic(address));
}

// For an address that has been through a shuffle, so that the compiler no longer knows its space.
template <typename T>
QUIRE_DEVICE void StoreGlobal(T* address, T value) {
  __builtin_assume(__isGlobal(address));
  *address = value;
}

// These two leave `value` as it is unless `condition` holds.
QUIRE_DEVICE void LoadPastL1If(bool condition, const float2* address, float2& value) {
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %3, 0; @p ld.global.cg.v2.f32 {%0, %1}, [%2]; }"
               : "+f"(value.x), "+f"(value.y)
               : "l"(address), "r"(static_cast<int>(condition))
               : "memory");
}

QUIRE_DEVICE void LoadPastL1If(bool condition, const float4* address, float4& value) {
  asm volatile(
      "{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.cg.v4.f32 {%0, %1, %2, %3}, [%4]; }"
      : "+f"(value.x), "+f"(value.y), "+f"(value.z), "+f"(value.w)
      : "l"(address), "r"(static_cast<int>(condition))
      : "memory");
}

// Four words of global memory, or zeros, as one predicated load.
QUIRE_DEVICE void LoadChunkIf(bool condition, const void* address, uint32_t* words) {
  words[0] = words[1] = words[2] = words[3] = 0;
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %5, 0; @p ld.global.v4.b32 {%0, %1, %2, %3}, [%4]; }"
               : "+r"(words[0]), "+r"(words[1]), "+r"(words[2]), "+r"(words[3])
               : "l"(address), "r"(static_cast<int>(condition))
               : "memory");
}

// Whether L2 should give up a line before any other. A stream of bytes that are read once would
// otherwise push out the plan, the partial results and even the kernel's own code.
enum class Reuse : uint8_t { kLikely, kNever };

// Copies kBytes, or writes as many zeros without reading `source`.
template <int kBytes, Reuse kReuse>
QUIRE_DEVICE void CopyAsync(uint32_t destination, const char* source, bool zeros) {
  static_assert(kBytes == 8 || kBytes == 16);
#define QUIRE_COPY(instruction, ...)                                                 \
  asm volatile("{ .reg .pred zeros; setp.ne.b32 zeros, %2, 0; cp.async." instruction \
               "; }" ::"r"(destination),                                             \
               "l"(source), "r"(static_cast<int>(zeros))__VA_OPT__(, ) __VA_ARGS__   \
               : "memory")
  if constexpr (kBytes == 8) {
    QUIRE_COPY("ca.shared.global [%0], [%1], 8, zeros");
  } else if constexpr (kReuse == Reuse::kLikely) {
    QUIRE_COPY("cg.shared.global [%0], [%1], 16, zeros");
  } else {
    uint64_t policy;
    asm("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    QUIRE_COPY("cg.shared.global.L2::cache_hint [%0], [%1], 16, zeros, %3", "l"(policy));
  }
#undef QUIRE_COPY
}

QUIRE_DEVICE void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's committed groups are unfinished.
template <int kPending>
QUIRE_DEVICE void WaitForCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

QUIRE_DEVICE void PrefetchToL2(const void* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

QUIRE_DEVICE void PrefetchToL1(const void* address) {
  asm volatile("prefetch.global.L1 [%0];" ::"l"(address));
}

}  // namespace quire::cuda
