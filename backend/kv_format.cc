#include "backend/kv_format.h"

#include <algorithm>
#include <cmath>
#include <cstddef>
#include <cstring>

#include "backend/numeric.h"

namespace quire {
namespace {

constexpr int kExponentBias = 127;
constexpr float kLargestE4M3 = 448;

// The least power of two under which no finite element saturates.
float ChooseScale(std::span<const float> group, int least_exponent) {
  float largest = 0;
  for (const float element : group) {
    if (std::isfinite(element)) largest = std::max(largest, std::abs(element));
  }
  const float bound = std::max(largest / kLargestE4M3, std::ldexp(1.0F, least_exponent));
  const float below = std::ldexp(1.0F, std::ilogb(bound));
  return below == bound ? below : 2 * below;
}

}  // namespace

float GroupScales::Load(const void* stored, int index) const {
  const auto* from = static_cast<const uint8_t*>(stored);
  if (exponents) return std::ldexp(1.0F, from[index] - kExponentBias);
  float scale = 0;
  std::memcpy(&scale, from + (index * sizeof(float)), sizeof(float));
  return scale;
}

void GroupScales::Store(float scale, int index, void* stored) const {
  auto* to = static_cast<uint8_t*>(stored);
  if (exponents) {
    to[index] = static_cast<uint8_t>(std::ilogb(scale) + kExponentBias);
  } else {
    std::memcpy(to + (index * sizeof(float)), &scale, sizeof(float));
  }
}

void KvRow::Load(const void* stored, std::span<float> row, const void* stored_scales) const {
  const auto [main, tail] = segments;
  LoadElements(main.type, stored, row.first(main.elements));
  LoadElements(tail.type, static_cast<const std::byte*>(stored) + tail_offset(),
               row.subspan(main.elements, tail.elements));
  for (int index = 0; index < groups(); ++index) {
    const float scale = scales.Load(stored_scales, index);
    for (float& element : row.subspan(size_t{1} * index * scales.group, scales.group)) {
      element *= scale;
    }
  }
}

void KvRow::Store(std::span<const float> row, void* stored, void* stored_scales) const {
  const auto [main, tail] = segments;
  auto* to = static_cast<std::byte*>(stored);
  StoreElements(tail.type, row.subspan(main.elements, tail.elements), to + tail_offset());
  if (groups() == 0) {
    StoreElements(main.type, row.first(main.elements), to);
    return;
  }
  std::memset(stored_scales, 0, scales.bytes);
  for (int index = 0; index < groups(); ++index) {
    const std::span<const float> group =
        row.subspan(size_t{1} * index * scales.group, scales.group);
    const float scale = ChooseScale(group, scales.least_exponent);
    scales.Store(scale, index, stored_scales);
    for (const float element : group) *to++ = std::byte{FloatToE4M3(element / scale)};
  }
}

void KvRow::Copy(const void* from, const void* from_scales, void* to, void* to_scales) const {
  std::memmove(to, from, tail_offset() + segments[1].bytes());
  if (scales.place == ScalePlace::kAfterRows) std::memmove(to_scales, from_scales, scales.bytes);
}

}  // namespace quire
