// Hopper's shared-memory barriers, and the tensor copies that complete on them.

#pragma once

#include <cstdint>

#include "kernels/cuda/params.h"
#include "kernels/cuda/ptx/copy.cuh"

namespace quire::cuda {

// A phase ends when all its arrivals and all its expected bytes have come.
class Barrier {
 public:
  QUIRE_DEVICE void Initialize(int arrivals) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(address()), "r"(arrivals)
                 : "memory");
  }

  QUIRE_DEVICE void Arrive() {
    asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(address()) : "memory");
  }

  // A whole warp arrives once.
  QUIRE_DEVICE void ArriveAsWarp() {
    __syncwarp();
    asm volatile(
        "{ .reg .pred elected; elect.sync _|elected, 0xFFFFFFFF;"
        "  @elected mbarrier.arrive.shared::cta.b64 _, [%0]; }" ::"r"(address())
        : "memory");
  }

  QUIRE_DEVICE void ArriveExpecting(int bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address()),
                 "r"(bytes)
                 : "memory");
  }

  // Arrives once this thread's CopyAsync calls so far have finished.
  QUIRE_DEVICE void ArriveAfterCopies() {
    asm volatile("cp.async.mbarrier.arrive.noinc.shared::cta.b64 [%0];" ::"r"(address())
                 : "memory");
  }

  // A whole warp waits for the end of a phase, counted from 0. Phase -1 has always ended. A wait
  // that can never end fails the launch instead of hanging the card; the trap is inside the asm
  // because a C++ one makes ptxas ignore a warpgroup's raised register limit.
  QUIRE_DEVICE void Wait(int phase) {
    asm volatile(
        "{ .reg .pred ended; .reg .u32 tries;\n"
        "  mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "  @ended bra.uni DONE;\n"
        "  mov.u32 tries, 0;\n"
        "AGAIN:\n"
        "  mbarrier.try_wait.parity.shared::cta.b64 ended, [%0], %1;\n"
        "  @ended bra.uni DONE;\n"
        "  add.u32 tries, tries, 1;\n"
        "  setp.lt.u32 ended, tries, 0x4000000;\n"
        "  @ended bra.uni AGAIN;\n"
        "  trap;\n"
        "DONE: }" ::"r"(address()),
        "r"(phase & 1)
        : "memory");
  }

  QUIRE_DEVICE uint32_t address() const { return SharedAddress(&state_); }

 private:
  uint64_t state_;
};

// Guards one buffer. Both sides count its uses from 0.
struct Handoff {
  Barrier full;
  Barrier empty;

  QUIRE_DEVICE void Initialize(int writers, int readers) {
    full.Initialize(writers);
    empty.Initialize(readers);
  }
  QUIRE_DEVICE void WaitUntilEmpty(int use) { empty.Wait(use - 1); }
  QUIRE_DEVICE void WaitUntilFull(int use) { full.Wait(use); }

  // By each reading warp.
  QUIRE_DEVICE void Release() { empty.ArriveAsWarp(); }
};

// Orders ordinary shared-memory writes before reads and writes by wgmma and tensor copies.
QUIRE_DEVICE void FenceAsyncProxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

QUIRE_DEVICE void PrefetchTensorMap(const TensorMaps::Map& map) {
  asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

QUIRE_DEVICE void PrefetchBox(const TensorMaps::Map& map, int dim, int token, int head, int page) {
  asm volatile("cp.async.bulk.prefetch.tensor.4d.L2.global [%0, {%1, %2, %3, %4}];" ::"l"(&map),
               "r"(dim), "r"(token), "r"(head), "r"(page)
               : "memory");
}

// Copies one box. What lies outside the tensor arrives as zeros.
QUIRE_DEVICE void CopyBox(uint32_t destination, const TensorMaps::Map& map, int dim, int token,
                          int head, int page, Barrier& barrier) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%2, %3, %4, %5}], [%6];" ::"r"(destination),
      "l"(&map), "r"(dim), "r"(token), "r"(head), "r"(page), "r"(barrier.address())
      : "memory");
}

}  // namespace quire::cuda
