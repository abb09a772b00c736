// Approximate functions, and conversions between pairs of numbers and 32-bit words.

#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/cuda/common/fp8.h"
#include "kernels/cuda/params.h"

namespace quire::cuda {

inline constexpr float kInfinity = INFINITY;
inline constexpr float kLog2E = 1.4426950408889634F;
inline constexpr float kLn2 = 0.6931471805599453F;

QUIRE_DEVICE float Exp2(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

QUIRE_DEVICE float Log2(float x) {
  float result;
  asm("lg2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

QUIRE_DEVICE float Reciprocal(float x) {
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// tanh.approx errs by 2^-11, which a soft cap of 50 would turn into 2% of a weight.
QUIRE_DEVICE float Tanh(float x) { return fmaf(-2, Reciprocal(1 + Exp2(2 * kLog2E * x)), 1); }

template <Element kType>
QUIRE_DEVICE uint32_t Pack(float low, float high) {
  static_assert(BytesOf(kType) == 2);
  uint32_t pair;
  if constexpr (kType == Element::kHalf) {
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  } else {
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  }
  return pair;
}

template <Element kType>
QUIRE_DEVICE float2 Unpack(uint32_t pair) {
  static_assert(BytesOf(kType) == 2);
  if constexpr (kType == Element::kHalf) {
    float2 values;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
        "  cvt.f32.f16 %0, low; cvt.f32.f16 %1, high; }"
        : "=f"(values.x), "=f"(values.y)
        : "r"(pair));
    return values;
  } else {
    return {__uint_as_float(pair << 16), __uint_as_float(pair & 0xFFFF0000)};
  }
}

// In the low 16 bits, saturated.
QUIRE_DEVICE uint32_t PackFp8(float low, float high) {
#if __CUDA_ARCH__ >= 890
  uint16_t pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
#else
  return FloatToFp8(low) | (FloatToFp8(high) << 8);
#endif
}

// REQUIRES: `type` has 16 bits.
QUIRE_DEVICE uint32_t Pack(Element type, float low, float high) {
  return type == Element::kHalf ? Pack<Element::kHalf>(low, high)
                                : Pack<Element::kBFloat16>(low, high);
}

QUIRE_DEVICE float2 Unpack(Element type, uint32_t pair) {
  return type == Element::kHalf ? Unpack<Element::kHalf>(pair) : Unpack<Element::kBFloat16>(pair);
}

// Numbers that become fp16 are first multiplied by the power of two that puts the largest near
// 2^14, which loses nothing that matters. `unit` is what 1 then stands for.
struct HalfScale {
  float scale;
  float unit;
};

QUIRE_DEVICE HalfScale HalfScaleFor(float largest) {
  const int exponent = (__float_as_int(fmaxf(largest, 0x1p-64F)) >> 23) - 14;
  return {__int_as_float((254 - exponent) << 23), __int_as_float(exponent << 23)};
}

// The two ways from four FP8 values to two fp16 pairs. Both are exact.
struct ByConversion {
  QUIRE_DEVICE uint2 operator()(uint32_t bytes) const {
    uint2 halves;
    asm("{ .reg .b16 low, high; mov.b32 {low, high}, %2;"
        "  cvt.rn.f16x2.e4m3x2 %0, low; cvt.rn.f16x2.e4m3x2 %1, high; }"
        : "=r"(halves.x), "=r"(halves.y)
        : "r"(bytes));
    return halves;
  }
};

struct ByShifts {
  QUIRE_DEVICE uint2 operator()(uint32_t bytes) const {
    const auto widen = [](uint32_t high_bytes) {
      constexpr uint32_t kTwice256 = 0x5C005C00;
      uint32_t pair;
      asm("mul.f16x2 %0, %1, %2;"
          : "=r"(pair)
          : "r"(Fp8ToScaledHalves(high_bytes)), "r"(kTwice256));
      return pair;
    };
    return {widen(__byte_perm(bytes, 0, 0x1404)), widen(__byte_perm(bytes, 0, 0x3424))};
  }
};

// Calls work(way). A card that has the conversion can be told to shift, which tests that way.
template <bool kIsFp8 = true, typename Work>
QUIRE_DEVICE void WithWidening([[maybe_unused]] const AttendParams& params, Work work) {
#if __CUDA_ARCH__ >= 890
  if (kIsFp8 && params.converts_fp8) [[likely]] {
    work(ByConversion());
    return;
  }
#endif
  work(ByShifts());
}

// Four FP8 values as two pairs of kType.
template <Element kType, typename Way>
QUIRE_DEVICE uint2 WidenFp8(uint32_t bytes, Way way) {
  const uint2 halves = way(bytes);
  if constexpr (kType == Element::kHalf) {
    return halves;
  } else {
    const float2 low = Unpack<Element::kHalf>(halves.x);
    const float2 high = Unpack<Element::kHalf>(halves.y);
    return {Pack<kType>(low.x, low.y), Pack<kType>(high.x, high.y)};
  }
}

}  // namespace quire::cuda
