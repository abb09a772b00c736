// A warp's matrix instructions. With g = lane / 4 and t = lane % 4, a lane holds:
//
//   A (row, k)       a[0] = (g, 2t..)  a[1] = (g + 8, 2t..)  a[2] = (g, 2t + 8..)  a[3] = both + 8
//   B (k, column)    b0 = (2t.., g)    b1 = (2t + 8.., g)
//   C (row, column)  c[0], c[1] = (g, 2t..)    c[2], c[3] = (g + 8, 2t..)

#pragma once

#include <cstdint>

#include "kernels/cuda/params.h"

namespace quire::cuda {

// Four 8 x 8 matrices of 16-bit values. Lanes 8i to 8i + 7 give the rows of matrix i.
QUIRE_DEVICE void LoadMatrices(uint32_t address, uint32_t (&matrices)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(address)
               : "memory");
}

QUIRE_DEVICE void LoadMatricesTransposed(uint32_t address, uint32_t (&matrices)[4]) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
               : "=r"(matrices[0]), "=r"(matrices[1]), "=r"(matrices[2]), "=r"(matrices[3])
               : "r"(address)
               : "memory");
}

// Hopper only.
QUIRE_DEVICE void StoreMatrices(uint32_t address, const uint32_t* matrices) {
  asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),
               "r"(matrices[0]), "r"(matrices[1]), "r"(matrices[2]), "r"(matrices[3])
               : "memory");
}

QUIRE_DEVICE void StoreTwoMatrices(uint32_t address, const uint32_t* matrices) {
  asm volatile("stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0], {%1, %2};" ::"r"(address),
               "r"(matrices[0]), "r"(matrices[1])
               : "memory");
}

QUIRE_DEVICE uint32_t Transpose(uint32_t matrix) {
  uint32_t transposed;
  asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;" : "=r"(transposed) : "r"(matrix));
  return transposed;
}

// c (16 x 8) += a (16 x 16) * b (16 x 8).
template <Element kType>
QUIRE_DEVICE void Mma(const uint32_t* a, uint32_t b0, uint32_t b1, float* c) {
#define QUIRE_MMA(type)                                                               \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." type "." type                 \
               ".f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])                       \
               : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1))
  if constexpr (kType == Element::kHalf) {
    QUIRE_MMA("f16");
  } else {
    QUIRE_MMA("bf16");
  }
#undef QUIRE_MMA
}

}  // namespace quire::cuda
