#include "backend/numeric.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstddef>
#include <cstring>
#include <limits>

namespace quire {
namespace {

constexpr int kFloatMantissaBits = 23;
constexpr uint32_t kFloatBias = 127;

constexpr float PowerOfTwo(int exponent) {
  return std::bit_cast<float>((kFloatBias + exponent) << kFloatMantissaBits);
}

constexpr uint32_t ShiftToNearestEven(uint32_t bits, int shift) {
  return (bits + (1U << (shift - 1)) - 1 + ((bits >> shift) & 1)) >> shift;
}

// The finite magnitudes of a format whose exponent is narrower than float's.
template <int kMantissaBits, int kBias>
struct NarrowFormat {
  static constexpr int kShift = kFloatMantissaBits - kMantissaBits;
  static constexpr uint32_t kRebias = (kFloatBias - kBias) << kFloatMantissaBits;
  static constexpr float kSmallestNormal = PowerOfTwo(1 - kBias);
  static constexpr float kSubnormalStep = PowerOfTwo(1 - kBias - kMantissaBits);

  static float Widen(uint32_t bits) {
    if (bits < (1U << kMantissaBits)) return static_cast<float>(bits) * kSubnormalStep;
    return std::bit_cast<float>((bits << kShift) + kRebias);
  }

  static uint32_t Narrow(float magnitude) {
    if (magnitude < kSmallestNormal) {
      return static_cast<uint32_t>(std::nearbyint(magnitude / kSubnormalStep));
    }
    return ShiftToNearestEven(std::bit_cast<uint32_t>(magnitude) - kRebias, kShift);
  }
};

using Float16Format = NarrowFormat<10, 15>;
using E4M3Format = NarrowFormat<3, 7>;

constexpr uint32_t kFloat16Infinity = 0x7C00;
constexpr uint32_t kFloat16NaN = 0x7E00;
constexpr uint32_t kBFloat16NaN = 0x7FC0;
constexpr uint32_t kE4M3Largest = 0x7E;
constexpr uint32_t kE4M3NaN = 0x7F;

uint32_t SignOf(float value) { return std::bit_cast<uint32_t>(value) >> 31; }

float WithSign(float magnitude, uint32_t sign) {
  return std::bit_cast<float>(std::bit_cast<uint32_t>(magnitude) | (sign << 31));
}

template <typename Bits, float (*kWiden)(Bits)>
void Load(const void* source, std::span<float> destination) {
  for (size_t i = 0; i < destination.size(); ++i) {
    Bits bits = 0;
    std::memcpy(&bits, static_cast<const std::byte*>(source) + (i * sizeof(Bits)), sizeof(Bits));
    destination[i] = kWiden(bits);
  }
}

template <typename Bits, Bits (*kNarrow)(float)>
void Store(std::span<const float> source, void* destination) {
  for (size_t i = 0; i < source.size(); ++i) {
    const Bits bits = kNarrow(source[i]);
    std::memcpy(static_cast<std::byte*>(destination) + (i * sizeof(Bits)), &bits, sizeof(Bits));
  }
}

float Unchanged(float value) { return value; }

}  // namespace

float Float16ToFloat(uint16_t bits) {
  const uint32_t magnitude = bits & 0x7FFFU;
  if (magnitude > kFloat16Infinity) return std::numeric_limits<float>::quiet_NaN();
  return WithSign(magnitude == kFloat16Infinity ? std::numeric_limits<float>::infinity()
                                                : Float16Format::Widen(magnitude),
                  bits >> 15);
}

float BFloat16ToFloat(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

float E4M3ToFloat(uint8_t bits) {
  const uint32_t magnitude = bits & 0x7FU;
  if (magnitude == kE4M3NaN) return std::numeric_limits<float>::quiet_NaN();
  return WithSign(E4M3Format::Widen(magnitude), bits >> 7);
}

uint16_t FloatToFloat16(float value) {
  if (std::isnan(value)) return kFloat16NaN;
  return (SignOf(value) << 15) | std::min(Float16Format::Narrow(std::abs(value)), kFloat16Infinity);
}

uint16_t FloatToBFloat16(float value) {
  if (std::isnan(value)) return kBFloat16NaN;
  return ShiftToNearestEven(std::bit_cast<uint32_t>(value), 16);
}

uint8_t FloatToE4M3(float value) {
  if (std::isnan(value)) return kE4M3NaN;
  return (SignOf(value) << 7) | std::min(E4M3Format::Narrow(std::abs(value)), kE4M3Largest);
}

float RoundTo(DType type, float value) {
  switch (type) {
    case DType::kFloat16:
      return Float16ToFloat(FloatToFloat16(value));
    case DType::kBFloat16:
      return BFloat16ToFloat(FloatToBFloat16(value));
    case DType::kFloat8E4M3:
      return E4M3ToFloat(FloatToE4M3(value));
    case DType::kFloat32:
      break;
  }
  return value;
}

void LoadElements(DType type, const void* source, std::span<float> destination) {
  switch (type) {
    case DType::kFloat16:
      Load<uint16_t, Float16ToFloat>(source, destination);
      break;
    case DType::kBFloat16:
      Load<uint16_t, BFloat16ToFloat>(source, destination);
      break;
    case DType::kFloat8E4M3:
      Load<uint8_t, E4M3ToFloat>(source, destination);
      break;
    case DType::kFloat32:
      Load<float, Unchanged>(source, destination);
      break;
  }
}

void StoreElements(DType type, std::span<const float> source, void* destination) {
  switch (type) {
    case DType::kFloat16:
      Store<uint16_t, FloatToFloat16>(source, destination);
      break;
    case DType::kBFloat16:
      Store<uint16_t, FloatToBFloat16>(source, destination);
      break;
    case DType::kFloat8E4M3:
      Store<uint8_t, FloatToE4M3>(source, destination);
      break;
    case DType::kFloat32:
      Store<float, Unchanged>(source, destination);
      break;
  }
}

}  // namespace quire
