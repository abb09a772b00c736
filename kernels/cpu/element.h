// The storage formats, and their conversions to and from float.
//
// Narrowing rounds to nearest even. Highway's own conversions are not used for it, because they
// truncate on some targets. These have no branches, so loops over them vectorise.

#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace quire::cpu {

enum class Element : uint8_t { kFloat16, kBFloat16, kFloat32, kFloat8 };

constexpr int BytesOf(Element element) {
  if (element == Element::kFloat32) return 4;
  return element == Element::kFloat8 ? 1 : 2;
}

namespace float32 {
inline constexpr int kMantissaBits = 23;
inline constexpr uint32_t kBias = 127;
inline constexpr uint32_t kSign = 0x80000000;
inline constexpr uint32_t kInfinity = 0x7F800000;
inline constexpr uint32_t kNan = 0x7FC00000;

// Drops the low `count` bits, rounding to nearest even. A carry moves into the exponent.
constexpr uint32_t RoundOff(uint32_t bits, int count) {
  return (bits + (1U << (count - 1)) - 1 + ((bits >> count) & 1)) >> count;
}
}  // namespace float32

struct Float32 {
  using Bits = float;
  static constexpr float Widen(float value) { return value; }
  static constexpr float Narrow(float value) { return value; }
};

struct BFloat16 {
  using Bits = uint16_t;
  static constexpr float Widen(Bits bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }
  static constexpr Bits Narrow(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const bool nan = (bits & ~float32::kSign) > float32::kInfinity;
    return static_cast<Bits>(nan ? 0x7FFF : float32::RoundOff(bits, 16));
  }
};

// A format with fewer exponent bits than float. Too large a magnitude becomes the code kOverflow,
// which is either infinity or the largest finite value. The codes above it are NaN.
template <typename Storage, int kMantissaBits, uint32_t kBias, uint32_t kOverflow, bool kSaturates>
struct SmallFloat {
  using Bits = Storage;

  static constexpr float Widen(Bits bits) {
    const uint32_t code = bits & kMagnitude;
    // The step between floats near kPivot is this format's subnormal step.
    const float subnormal = std::bit_cast<float>(kPivot + code) - std::bit_cast<float>(kPivot);
    uint32_t magnitude = (code << kDropped) + kRebias;
    if (code < (1U << kMantissaBits)) magnitude = std::bit_cast<uint32_t>(subnormal);
    if (!kSaturates && code == kOverflow) magnitude = float32::kInfinity;
    if (code > kOverflow) magnitude = float32::kNan;
    return std::bit_cast<float>(magnitude | ((uint32_t{bits} << kSignShift) & float32::kSign));
  }

  static constexpr Bits Narrow(float value) {
    const auto bits = std::bit_cast<uint32_t>(value);
    const uint32_t magnitude = bits & ~float32::kSign;
    // Adding the pivot lets the hardware round to the subnormal step.
    const float pivoted = std::bit_cast<float>(magnitude) + std::bit_cast<float>(kPivot);
    const uint32_t subnormal = std::bit_cast<uint32_t>(pivoted) - kPivot;
    const uint32_t normal = std::min(float32::RoundOff(magnitude - kRebias, kDropped), kOverflow);
    const uint32_t code = magnitude < kSmallestNormal ? subnormal : normal;
    const uint32_t sign = (bits & float32::kSign) >> kSignShift;
    return static_cast<Bits>(magnitude > float32::kInfinity ? kMagnitude : code | sign);
  }

 private:
  static constexpr int kSignShift = 32 - 8 * sizeof(Storage);
  static constexpr int kDropped = float32::kMantissaBits - kMantissaBits;
  static constexpr uint32_t kMagnitude = ~float32::kSign >> kSignShift;
  static constexpr uint32_t kRebias = (float32::kBias - kBias) << float32::kMantissaBits;
  static constexpr uint32_t kSmallestNormal = kRebias + (1U << float32::kMantissaBits);
  static constexpr uint32_t kPivot =
      kSmallestNormal + (uint32_t{kDropped} << float32::kMantissaBits);
};

using Float16 = SmallFloat<uint16_t, 10, 15, 0x7C00, /*kSaturates=*/false>;
using Float8 = SmallFloat<uint8_t, 3, 7, 0x7E, /*kSaturates=*/true>;  // E4M3.

}  // namespace quire::cpu
