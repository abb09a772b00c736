// How each cache format lays out a row: one KV head's key or value for one token. Whatever sizes,
// addresses, reads or writes a cache on the host asks here, and does not look at kv_type.

#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "quire/types.h"

namespace quire {

// Consecutive elements of a row that are stored alike.
struct KvSegment {
  int32_t elements = 0;
  DType type = {};

  constexpr int64_t bytes() const { return int64_t{elements} * SizeOf(type); }
};

enum class ScalePlace : uint8_t {
  kNone,
  kBesideCache,      // In KvCache::key_scales and value_scales.
  kBetweenSegments,  // In each row.
  kAfterRows,        // In each page, after all its rows, which lie end to end.
};

// The scales that a packed format holds for the first segment of a row.
struct GroupScales {
  int32_t group = 0;           // Elements to a scale.
  int32_t bytes = 0;           // Of a row's scales, with their padding.
  bool exponents = false;      // A scale is a byte e that means 2^(e - 127), and not an fp32.
  int32_t least_exponent = 0;  // No write chooses a smaller power of two.
  ScalePlace place = ScalePlace::kNone;

  float Load(const void* stored, int index) const;
  // REQUIRES: with `exponents`, `scale` is a power of two.
  void Store(float scale, int index, void* stored) const;
};

struct KvRow {
  std::array<KvSegment, 2> segments = {};  // The second is a latent key's rotary part.
  GroupScales scales = {};

  constexpr int32_t elements() const { return segments[0].elements + segments[1].elements; }
  constexpr int32_t groups() const {
    return scales.group == 0 ? 0 : segments[0].elements / scales.group;
  }
  // With the row's own scales, wherever they lie.
  constexpr int64_t bytes() const {
    return segments[0].bytes() + segments[1].bytes() + scales.bytes;
  }
  // From the start of a row to its second segment.
  constexpr int64_t tail_offset() const {
    return segments[0].bytes() + (scales.place == ScalePlace::kBetweenSegments ? scales.bytes : 0);
  }

  // Convert a whole row. A packed one needs the address of its scales, which Load applies and Store
  // chooses. Scales beside the cache are left to the caller. Nothing needs alignment.
  void Load(const void* stored, std::span<float> row, const void* stored_scales = nullptr) const;
  void Store(std::span<const float> row, void* stored, void* stored_scales = nullptr) const;
  void Copy(const void* from, const void* from_scales, void* to, void* to_scales) const;
};

// In bytes from the start of a page.
struct TokenPlace {
  int64_t row = 0;
  int64_t scales = 0;  // Of a packed format.
};

struct KvFormat {
  int64_t stride_bytes = 0;  // What a stride of 1 means in a CacheTensor.
  ScalePlace scales = ScalePlace::kNone;
  KvRow key = {};
  KvRow value = {};  // Empty in a latent cache, whose value is the start of its key.

  constexpr bool takes_scales() const { return scales == ScalePlace::kBesideCache; }
  constexpr bool packed() const { return key.scales.group > 0; }
  // Whether a token's bytes lie in two places, so that a page cannot be cut into smaller ones.
  constexpr bool splits_tokens() const { return scales == ScalePlace::kAfterRows; }
  constexpr int64_t head_bytes() const { return key.bytes() + value.bytes(); }

  // Where KV head 0 of a page's `token`-th token lies.
  constexpr TokenPlace Place(int64_t token, int64_t token_stride, int64_t page_size) const {
    if (splits_tokens()) {
      const int64_t row = key.bytes() - key.scales.bytes;
      return {.row = token * row, .scales = (page_size * row) + (token * key.scales.bytes)};
    }
    const int64_t row = token * token_stride * stride_bytes;
    return {.row = row, .scales = row + key.segments[0].bytes()};
  }
};

struct PackedFormat {
  CacheFormat format;
  const char* name;  // As errors, Python and the docs give it.
  KvRow key;
  int32_t value_dim;
  bool is_index = false;  // Its plans run TopKeys.
};

// The table of packed formats. docs/sparse.md has them in words.
inline constexpr std::array kPackedFormatTable = {
    PackedFormat{.format = CacheFormat::kLatent656,
                 .name = "latent656",
                 .key = {{KvSegment{512, DType::kFloat8E4M3}, {64, DType::kBFloat16}},
                         {.group = 128,
                          .bytes = 16,
                          .least_exponent = -13,
                          .place = ScalePlace::kBetweenSegments}},
                 .value_dim = 512},
    PackedFormat{.format = CacheFormat::kLatent584,
                 .name = "latent584",
                 .key = {{KvSegment{448, DType::kFloat8E4M3}, {64, DType::kBFloat16}},
                         {.group = 64,
                          .bytes = 8,
                          .exponents = true,
                          .least_exponent = -22,
                          .place = ScalePlace::kAfterRows}},
                 .value_dim = 512},
    PackedFormat{
        .format = CacheFormat::kIndex132,
        .name = "index132",
        .key = {{KvSegment{128, DType::kFloat8E4M3}},
                {.group = 128, .bytes = 4, .least_exponent = -22, .place = ScalePlace::kAfterRows}},
        .value_dim = 128,
        .is_index = true},
};

// Null for kPlain.
constexpr const PackedFormat* FindPackedFormat(CacheFormat format) {
  for (const PackedFormat& row : kPackedFormatTable) {
    if (row.format == format) return &row;
  }
  return nullptr;
}

constexpr const char* CacheFormatName(CacheFormat format) {
  const PackedFormat* packed = FindPackedFormat(format);
  return packed == nullptr ? "plain" : packed->name;
}

constexpr bool IsIndex(const AttentionConfig& config) {
  const PackedFormat* packed = FindPackedFormat(config.kv_format);
  return packed != nullptr && packed->is_index;
}

// Every element is a kv_type.
constexpr KvFormat PlainFormat(const AttentionConfig& config, ScalePlace scales) {
  const DType type = config.kv_type;
  const KvSegment value = {config.value_dim, type};
  if (config.latent) {
    return {SizeOf(type), scales, {{value, {config.key_dim - config.value_dim, type}}}};
  }
  return {SizeOf(type), scales, {{KvSegment{config.key_dim, type}}}, {{value}}};
}

// Its stride_bytes is 0 if kv_type is no DType.
constexpr KvFormat FormatOf(const AttentionConfig& config) {
  if (const PackedFormat* packed = FindPackedFormat(config.kv_format)) {
    return {.stride_bytes = 1, .scales = packed->key.scales.place, .key = packed->key};
  }
  switch (config.kv_type) {
    case DType::kFloat16:
    case DType::kBFloat16:
    case DType::kFloat32:
      return PlainFormat(config, ScalePlace::kNone);
    case DType::kFloat8E4M3:
      return PlainFormat(config, ScalePlace::kBesideCache);
  }
  return {};
}

}  // namespace quire
