// Integer helpers that compile for the host and the device, so that index maps test anywhere.

#pragma once

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>

#ifdef __CUDACC__
#define QUIRE_PORTABLE __host__ __device__ __forceinline__
#define QUIRE_DEVICE __device__ __forceinline__
// A function that is not inlined goes after the kernel's own code, and so keeps that together.
#define QUIRE_COLD static __device__ __noinline__
#define QUIRE_PORTABLE_COLD __host__ __device__ __noinline__
#else
#define QUIRE_PORTABLE_COLD inline
#define QUIRE_PORTABLE inline
#endif

#ifdef __CUDA_ARCH__
#define QUIRE_PRAGMA(text) _Pragma(#text)
#define QUIRE_UNROLL(count) QUIRE_PRAGMA(unroll count)
#else
#define QUIRE_UNROLL(count)
#endif

namespace quire::cuda {

inline constexpr int kWarpSize = 32;
inline constexpr int kWarpgroupSize = 128;

template <typename T>
QUIRE_PORTABLE constexpr T Min(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
QUIRE_PORTABLE constexpr T Max(T a, T b) {
  return a < b ? b : a;
}

// `low` wins if the bounds cross.
template <typename T>
QUIRE_PORTABLE constexpr T Clamp(T value, T low, T high) {
  return Max(Min(value, high), low);
}

template <typename T>
QUIRE_PORTABLE constexpr T CeilDiv(T value, T divisor) {
  return (value + divisor - 1) / divisor;
}

template <typename T>
QUIRE_PORTABLE constexpr T RoundUp(T value, T multiple) {
  return CeilDiv(value, multiple) * multiple;
}

// REQUIRES: value >= 0.
QUIRE_PORTABLE int32_t BitWidth(int32_t value) {
#ifdef __CUDA_ARCH__
  return 32 - __clz(value);
#else
  return static_cast<int32_t>(std::bit_width(static_cast<uint32_t>(value)));
#endif
}

// For estimates. On the device each is one instruction.
QUIRE_PORTABLE float FastInverse(float value) {
#ifdef __CUDA_ARCH__
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return 1 / value;
#endif
}

QUIRE_PORTABLE float FastRoot(float value) {
#ifdef __CUDA_ARCH__
  asm("sqrt.approx.ftz.f32 %0, %0;" : "+f"(value));
  return value;
#else
  return std::sqrt(value);
#endif
}

// Indices that are known not to be negative multiply in half the instructions.
QUIRE_PORTABLE int64_t Times(int32_t index, int64_t stride) {
  return int64_t{static_cast<uint32_t>(index)} * stride;
}

// Hides how an offset was made. The compiler would otherwise repeat its multiplications for every
// constant that is added to it.
QUIRE_PORTABLE int64_t Opaque(int64_t offset) {
#ifdef __CUDA_ARCH__
  asm("" : "+l"(offset));
#endif
  return offset;
}

// A word of global memory, or `otherwise`. On the device it is one predicated load; the compiler
// would branch around the load and all the arithmetic that leads to it.
QUIRE_PORTABLE uint32_t LoadIf(bool condition, const void* address, uint32_t otherwise) {
#ifdef __CUDA_ARCH__
  asm volatile("{ .reg .pred p; setp.ne.b32 p, %2, 0; @p ld.global.b32 %0, [%1]; }"
               : "+r"(otherwise)
               : "l"(address), "r"(static_cast<int>(condition)));
#else
  if (condition) memcpy(&otherwise, address, sizeof otherwise);
#endif
  return otherwise;
}

// The last index below `count` at which start(index) <= target.
// REQUIRES: start ascends, and start(0) <= target.
template <typename T, typename Start>
QUIRE_PORTABLE int32_t FindLastAtMost(int32_t count, T target, Start start) {
  int32_t low = 0;
  while (count > 1) {
    const int32_t half = count / 2;
    if (start(low + half) <= target) low += half;
    count -= half;
  }
  return low;
}

// Division by a run-time constant, as a multiplication and a shift.
class Divisor {
 public:
  constexpr Divisor() = default;
  constexpr explicit Divisor(int32_t value) : value_(value) {
    while ((int64_t{1} << shift_) < value) ++shift_;
    multiplier_ = static_cast<uint32_t>(((((uint64_t{1} << shift_) - value) << 32) / value) + 1);
  }

  QUIRE_PORTABLE int32_t value() const { return value_; }

  // REQUIRES: n >= 0, unless the divisor is 1.
  QUIRE_PORTABLE int32_t Divide(int32_t n) const {
    const auto bits = static_cast<uint32_t>(n);
    const auto high = static_cast<uint32_t>((uint64_t{bits} * multiplier_) >> 32);
    return static_cast<int32_t>((high + bits) >> shift_);
  }

  QUIRE_PORTABLE int32_t DivideUp(int32_t n) const { return Divide(n + value_ - 1); }
  QUIRE_PORTABLE int32_t Remainder(int32_t n) const { return n - (Divide(n) * value_); }

 private:
  int32_t value_ = 1;
  uint32_t multiplier_ = 1;
  uint32_t shift_ = 0;
};

}  // namespace quire::cuda
