// Writes and copies the rows of a packed cache, eight elements to a thread. Those rows may be
// aligned to only four bytes.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/store_token.cuh"

namespace quire::cuda {

QUIRE_DEVICE void LoadElements(Element type, const char* from, float (&values)[kStoreWidth]) {
#pragma unroll
  for (int i = 0; i < kStoreWidth; i += 2) {
    const float2 pair = type == Element::kFloat
                            ? reinterpret_cast<const float2*>(from)[i / 2]
                            : Unpack(type, reinterpret_cast<const uint32_t*>(from)[i / 2]);
    values[i] = pair.x, values[i + 1] = pair.y;
  }
}

// The least power of two under which none of a group's finite elements saturates. Each of the
// group's threads works it out, so that none needs another.
QUIRE_DEVICE float GroupScale(const Packing& packing, Element type, const char* group) {
  constexpr float kLargestFp8 = 448;
  constexpr uint32_t kMantissa = (1 << 23) - 1;
  float largest = 0;
#pragma unroll 4
  for (int element = 0; element < packing.group; element += kStoreWidth) {
    float values[kStoreWidth];
    LoadElements(type, group + (element * BytesOf(type)), values);
    for (const float value : values) largest = fmaxf(largest, isfinite(value) ? fabsf(value) : 0);
  }
  const float bound = fmaxf(largest / kLargestFp8, packing.least_scale);
  return __uint_as_float((__float_as_uint(bound) + kMantissa) & ~kMantissa);
}

// In bytes from the start of a row.
QUIRE_DEVICE int PackedOffset(const Packing& packing, int element) {
  const int in_tail = element - packing.fp8_elements;
  return in_tail < 0 ? element : packing.tail_offset + (2 * in_tail);
}

// `from` is the source of `element`, and `in_page` the token's place in its page.
QUIRE_DEVICE void StorePacked(const Cache& cache, const Packing& packing, Element type,
                              const char* from, char* row, int element, int in_page) {
  float values[kStoreWidth];
  LoadElements(type, from, values);
  auto* to = reinterpret_cast<uint32_t*>(row + PackedOffset(packing, element));
  if (element >= packing.fp8_elements) {
#pragma unroll
    for (int i = 0; i < kStoreWidth; i += 2) {
      to[i / 2] = Pack<Element::kBFloat16>(values[i], values[i + 1]);
    }
    return;
  }
  const int in_group = element % packing.group;
  const float scale = GroupScale(packing, type, from - (in_group * BytesOf(type)));
  uint32_t words[2] = {};
#pragma unroll
  for (int i = 0; i < kStoreWidth; ++i)
    words[i / 4] |= FloatToFp8(values[i] / scale) << (i % 4 * 8);
  to[0] = words[0], to[1] = words[1];
  if (in_group > 0) return;

  char* scales = row + ScalesOffset(cache, packing, in_page);
  const int group = element / packing.group;
  if (!packing.exponents) {
    reinterpret_cast<float*>(scales)[group] = scale;
    return;
  }
  scales[group] = static_cast<char>(__float_as_uint(scale) >> 23);
  if (element + packing.group < packing.fp8_elements) return;
  for (int spare = group + 1; spare < packing.scale_bytes; ++spare) scales[spare] = 0;
}

// StoreElements, for a cache that may be packed.
template <typename FindRow>
QUIRE_DEVICE void StoreInAnyFormat(const Shape& shape, const Cache& cache, const Packing& packing,
                                   const NewTokens& source, const QueryRow& token, int index,
                                   int in_page, FindRow find_row) {
  if (shape.kv_type != Element::kPacked) {
    StoreElements(shape, cache, source, token, index, find_row);
  } else if (char* row = find_row(cache.keys)) {
    const int element = index * kStoreWidth;
    StorePacked(cache, packing, shape.query_type, SourceOf(shape, source, token, element), row,
                element, in_page);
  }
}

// Copies what store number `index` of a row wrote. The first few also copy a word of the scales.
QUIRE_DEVICE void CopyPacked(const Cache& cache, const Packing& packing, const char* from, char* to,
                             int index, int in_page) {
  const auto copy_word = [&](int64_t offset) {
    *reinterpret_cast<uint32_t*>(to + offset) = *reinterpret_cast<const uint32_t*>(from + offset);
  };
  const int element = index * kStoreWidth;
  const int bytes = element < packing.fp8_elements ? kStoreWidth : 2 * kStoreWidth;
  for (int byte = 0; byte < bytes; byte += 4) copy_word(PackedOffset(packing, element) + byte);
  if (4 * index < packing.scale_bytes) {
    copy_word(ScalesOffset(cache, packing, in_page) + (4 * index));
  }
}

}  // namespace quire::cuda
