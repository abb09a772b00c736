// FP8 e4m3 by integer arithmetic, which gives the same bytes on every card.

#pragma once

#include <cstdint>
#include <cstring>

#include "kernels/cuda/portable.h"

namespace quire::cuda {

// Takes an FP8 value in the high byte of each half. Returns two fp16 values 256 times too small.
// Exact, subnormals included.
QUIRE_PORTABLE uint32_t Fp8ToScaledHalves(uint32_t high_bytes) {
  const uint32_t magnitudes = (high_bytes >> 1) & 0x3F803F80;
  // Only NaN carries into the top bit of the exponent.
  const uint32_t nans = (magnitudes + 0x00800080) & 0x40004000;
  return (high_bytes & 0x80008000) | magnitudes | nans;
}

// To nearest even, saturating at 448.
QUIRE_PORTABLE uint32_t FloatToFp8(float value) {
  const auto bits_of = [](float number) {
    uint32_t bits = 0;
    memcpy(&bits, &number, sizeof bits);
    return bits;
  };
  const uint32_t sign = (bits_of(value) >> 24) & 0x80;
  const uint32_t magnitude = bits_of(value) & 0x7FFFFFFF;
  if (magnitude > 0x7F800000) return sign | 0x7F;
  constexpr float kSmallestNormal = 0x1p-6F;
  if (magnitude < bits_of(kSmallestNormal)) {
    // The last place of 2^14 is 2^-9, so the addition rounds to a subnormal's step.
    return sign | (bits_of((value < 0 ? -value : value) + 0x1p14F) & 0xF);
  }
  const uint32_t rounded = (magnitude + 0x7FFFF + ((magnitude >> 20) & 1)) >> 20;
  return sign | Min(rounded - (120U << 3), 0x7EU);
}

}  // namespace quire::cuda
