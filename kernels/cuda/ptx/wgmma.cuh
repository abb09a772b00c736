// A warpgroup's matrix instructions on Hopper. Each is 64 x N x 16. Warp w owns rows 16w to
// 16w + 15, and its accumulators and register operands are laid out as mma.cuh describes, tile
// after tile.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/swizzle.h"
#include "kernels/cuda/params.h"

namespace quire::cuda {

// A swizzled tile of kRows rows in shared memory, as an operand.
template <int kRows>
class SharedOperand {
 public:
  QUIRE_DEVICE explicit SharedOperand(uint32_t address) : start_((address & 0x3FFFF) >> 4) {}

  // Columns 16 * step onwards, for a product that sums over columns.
  QUIRE_DEVICE uint64_t Columns(int step) const {
    return Describe(((step / 4) * kPanelStride) + ((step % 4) * 32), 16);
  }

  // Rows 16 * step onwards, for a product that sums over rows.
  QUIRE_DEVICE uint64_t Rows(int step) const {
    return Describe(step * 16 * kPanelBytes, kPanelStride);
  }

  // For a loop that stays rolled: to the next 64 columns, or the next 16 rows.
  QUIRE_DEVICE void SkipPanel() { start_ += kPanelStride >> 4; }
  QUIRE_DEVICE void SkipRows() { start_ += 16 * kPanelBytes >> 4; }

 private:
  static constexpr int kPanelStride = kRows * kPanelBytes;

  QUIRE_DEVICE uint64_t Describe(int offset, int leading_bytes) const {
    constexpr uint64_t kSwizzle128 = uint64_t{1} << 62;
    constexpr uint64_t kEightRows = uint64_t{8 * kPanelBytes >> 4} << 32;
    return kSwizzle128 | kEightRows | (start_ + ((offset >> 4) + (leading_bytes >> 4 << 16)));
  }

  uint32_t start_;
};

// The waits name no registers, so without this the compiler could move their uses across one.
template <int kCount>
QUIRE_DEVICE void Pin(float (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+f"(registers[i])::"memory");
}

template <int kCount>
QUIRE_DEVICE void Pin(uint32_t (&registers)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) asm volatile("" : "+r"(registers[i])::"memory");
}

// ptxas would fold a plain copy away, and then find the operand written while a wgmma reads it.
// REQUIRES: the grid has one dimension, so that blockIdx.y is a zero that ptxas cannot see.
template <int kCount>
QUIRE_DEVICE void CopyOperand(const uint32_t (&from)[kCount], uint32_t (&to)[kCount]) {
#pragma unroll
  for (int i = 0; i < kCount; ++i) {
    asm volatile("add.u32 %0, %1, %2;" : "=r"(to[i]) : "r"(from[i]), "r"(blockIdx.y));
  }
}

QUIRE_DEVICE void BeginWgmmas() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
QUIRE_DEVICE void CommitWgmmas() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until only the newest kPending groups are running.
template <int kPending>
QUIRE_DEVICE void WaitForWgmmas() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(kPending) : "memory");
}

template <int kCount>
QUIRE_DEVICE void RaiseRegisterLimit() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(kCount));
}

template <int kCount>
QUIRE_DEVICE void LowerRegisterLimit() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(kCount));
}

// Inline PTX has no arrays, so the preprocessor spells out the operands of each width.
#define QUIRE_REGISTERS_4 "%0, %1, %2, %3"
#define QUIRE_REGISTERS_8 QUIRE_REGISTERS_4 ", %4, %5, %6, %7"
#define QUIRE_REGISTERS_16 QUIRE_REGISTERS_8 ", %8, %9, %10, %11, %12, %13, %14, %15"
#define QUIRE_REGISTERS_32 \
  QUIRE_REGISTERS_16       \
  ", %16, %17, %18, %19, %20, %21, %22, %23, %24, %25, %26, %27, %28, %29, %30, %31"
#define QUIRE_REGISTERS_40 QUIRE_REGISTERS_32 ", %32, %33, %34, %35, %36, %37, %38, %39"
#define QUIRE_REGISTERS_48 QUIRE_REGISTERS_40 ", %40, %41, %42, %43, %44, %45, %46, %47"
#define QUIRE_REGISTERS_64 \
  QUIRE_REGISTERS_48       \
  ", %48, %49, %50, %51, %52, %53, %54, %55, %56, %57, %58, %59, %60, %61, %62, %63"
#define QUIRE_REGISTERS_128                                                        \
  QUIRE_REGISTERS_64                                                               \
  ", %64, %65, %66, %67, %68, %69, %70, %71, %72, %73, %74, %75, %76"              \
  ", %77, %78, %79, %80, %81, %82, %83, %84, %85, %86, %87, %88, %89"              \
  ", %90, %91, %92, %93, %94, %95, %96, %97, %98, %99, %100, %101, %102"           \
  ", %103, %104, %105, %106, %107, %108, %109, %110, %111, %112, %113, %114, %115" \
  ", %116, %117, %118, %119, %120, %121, %122, %123, %124, %125, %126, %127"

#define QUIRE_BIND_4(i) "+f"(d[i]), "+f"(d[(i) + 1]), "+f"(d[(i) + 2]), "+f"(d[(i) + 3])
#define QUIRE_BIND_8(i) QUIRE_BIND_4(i), QUIRE_BIND_4((i) + 4)
#define QUIRE_BIND_16(i) QUIRE_BIND_8(i), QUIRE_BIND_8((i) + 8)
#define QUIRE_BIND_32(i) QUIRE_BIND_16(i), QUIRE_BIND_16((i) + 16)
#define QUIRE_BIND_40(i) QUIRE_BIND_32(i), QUIRE_BIND_8((i) + 32)
#define QUIRE_BIND_48(i) QUIRE_BIND_40(i), QUIRE_BIND_8((i) + 40)
#define QUIRE_BIND_64(i) QUIRE_BIND_32(i), QUIRE_BIND_32((i) + 32)
#define QUIRE_BIND_128(i) QUIRE_BIND_64(i), QUIRE_BIND_64((i) + 64)

#define QUIRE_WGMMA_OF(type, n, count, operands, ...)                          \
  asm volatile("wgmma.mma_async.sync.aligned.m64n" #n "k16.f32." type "." type \
               " {" QUIRE_REGISTERS_##count "}, " operands ";"                 \
               : QUIRE_BIND_##count(0)                                         \
               : __VA_ARGS__)

#define QUIRE_WGMMA(n, count, operands, ...)                    \
  if constexpr (kCount == (count) && kType == Element::kHalf) { \
    QUIRE_WGMMA_OF("f16", n, count, operands, __VA_ARGS__);     \
  } else if constexpr (kCount == (count)) {                     \
    QUIRE_WGMMA_OF("bf16", n, count, operands, __VA_ARGS__);    \
  }

// Whether an operand is SharedOperand::Columns, as keys are, or SharedOperand::Rows, as values are.
enum class SumOver : int { kColumns = 0, kRows = 1 };

// For any other count of accumulators, Wgmma would issue nothing.
template <int kCount>
inline constexpr bool kHasWgmma = kCount == 4 || kCount == 8 || kCount == 16 || kCount == 32 ||
                                  kCount == 48 || kCount == 64 || kCount == 128;

// d = a * b, plus d if kAdds, with a in shared memory.
template <Element kType, SumOver kB, bool kAdds, SumOver kA = SumOver::kColumns, int kCount>
QUIRE_DEVICE void Wgmma(uint64_t a, uint64_t b, float (&d)[kCount]) {
  static_assert(kHasWgmma<kCount> || kCount == 40);
#define QUIRE_INPUTS \
  "l"(a), "l"(b), "n"(int{kAdds}), "n"(static_cast<int>(kA)), "n"(static_cast<int>(kB))
  QUIRE_WGMMA(8, 4, "%4, %5, %6, 1, 1, %7, %8", QUIRE_INPUTS)
  QUIRE_WGMMA(16, 8, "%8, %9, %10, 1, 1, %11, %12", QUIRE_INPUTS)
  QUIRE_WGMMA(32, 16, "%16, %17, %18, 1, 1, %19, %20", QUIRE_INPUTS)
  QUIRE_WGMMA(64, 32, "%32, %33, %34, 1, 1, %35, %36", QUIRE_INPUTS)
  QUIRE_WGMMA(80, 40, "%40, %41, %42, 1, 1, %43, %44", QUIRE_INPUTS)
  QUIRE_WGMMA(96, 48, "%48, %49, %50, 1, 1, %51, %52", QUIRE_INPUTS)
  QUIRE_WGMMA(128, 64, "%64, %65, %66, 1, 1, %67, %68", QUIRE_INPUTS)
  QUIRE_WGMMA(256, 128, "%128, %129, %130, 1, 1, %131, %132", QUIRE_INPUTS)
#undef QUIRE_INPUTS
}

// The same with a in four registers.
template <Element kType, SumOver kB, bool kAdds, int kCount>
QUIRE_DEVICE void Wgmma(const uint32_t* a, uint64_t b, float (&d)[kCount]) {
  static_assert(kHasWgmma<kCount>);
#define QUIRE_INPUTS \
  "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAdds}), "n"(static_cast<int>(kB))
  QUIRE_WGMMA(8, 4, "{%4, %5, %6, %7}, %8, %9, 1, 1, %10", QUIRE_INPUTS)
  QUIRE_WGMMA(16, 8, "{%8, %9, %10, %11}, %12, %13, 1, 1, %14", QUIRE_INPUTS)
  QUIRE_WGMMA(32, 16, "{%16, %17, %18, %19}, %20, %21, 1, 1, %22", QUIRE_INPUTS)
  QUIRE_WGMMA(64, 32, "{%32, %33, %34, %35}, %36, %37, 1, 1, %38", QUIRE_INPUTS)
  QUIRE_WGMMA(96, 48, "{%48, %49, %50, %51}, %52, %53, 1, 1, %54", QUIRE_INPUTS)
  QUIRE_WGMMA(128, 64, "{%64, %65, %66, %67}, %68, %69, 1, 1, %70", QUIRE_INPUTS)
  QUIRE_WGMMA(256, 128, "{%128, %129, %130, %131}, %132, %133, 1, 1, %134", QUIRE_INPUTS)
#undef QUIRE_INPUTS
}

// 64 x 64 x 32 in FP8. A register of `a` has four elements, and `b` is SharedOperand::Columns.
template <bool kAdds>
QUIRE_DEVICE void WgmmaFp8(const uint32_t* a, uint64_t b, float (&d)[32]) {
  asm volatile("wgmma.mma_async.sync.aligned.m64n64k32.f32.e4m3.e4m3 {" QUIRE_REGISTERS_32
               "}, {%32, %33, %34, %35}, %36, %37, 1, 1;"
               : QUIRE_BIND_32(0)
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b), "n"(int{kAdds}));
}

}  // namespace quire::cuda
