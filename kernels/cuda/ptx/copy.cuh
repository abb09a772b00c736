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

QUIRE_DEVICE void StoreShared(uint32_t address, uint4 value) {
  asm volatile("st.shared.v4.b32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(value.x),
               "r"(value.y), "r"(value.z), "r"(value.w)
               : "memory");
}

// Copies kBytes, or writes as many zeros without reading `source`.
template <int kBytes>
QUIRE_DEVICE void CopyAsync(uint32_t destination, const char* source, bool zeros) {
  static_assert(kBytes == 8 || kBytes == 16);
  if constexpr (kBytes == 16) {
    asm volatile(
        "{ .reg .pred zeros; setp.ne.b32 zeros, %2, 0;"
        "  cp.async.cg.shared.global [%0], [%1], 16, zeros; }" ::"r"(destination),
        "l"(source), "r"(static_cast<int>(zeros))
        : "memory");
  } else {
    asm volatile(
        "{ .reg .pred zeros; setp.ne.b32 zeros, %2, 0;"
        "  cp.async.ca.shared.global [%0], [%1], 8, zeros; }" ::"r"(destination),
        "l"(source), "r"(static_cast<int>(zeros))
        : "memory");
  }
}

QUIRE_DEVICE void CommitCopies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most kPending of this thread's committed groups are unfinished.
template <int kPending>
QUIRE_DEVICE void WaitForCopies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(kPending) : "memory");
}

QUIRE_DEVICE void PrefetchToL2(const char* address) {
  asm volatile("prefetch.global.L2 [%0];" ::"l"(address));
}

}  // namespace quire::cuda
