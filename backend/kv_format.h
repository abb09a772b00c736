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

struct KvRow {
  std::array<KvSegment, 2> segments = {};  // The second is a latent key's rotary part.

  constexpr int64_t bytes() const { return segments[0].bytes() + segments[1].bytes(); }

  // Convert a whole row, without its scale. `stored` needs no alignment.
  void Load(const void* stored, std::span<float> row) const;
  void Store(std::span<const float> row, void* stored) const;
};

enum class ScalePlace : uint8_t {
  kNone,
  kBesideCache,  // In KvCache::key_scales and value_scales.
};

struct KvFormat {
  int64_t stride_bytes = 0;  // What a stride of 1 means in a CacheTensor.
  ScalePlace scales = ScalePlace::kNone;
  KvRow key = {};
  KvRow value = {};  // Empty in a latent cache, whose value is its key's first segment.

  constexpr bool takes_scales() const { return scales == ScalePlace::kBesideCache; }
  constexpr int64_t head_bytes() const { return key.bytes() + value.bytes(); }
};

// Every element is a kv_type.
constexpr KvFormat PlainFormat(const AttentionConfig& config, ScalePlace scales) {
  const DType type = config.kv_type;
  const KvSegment value = {config.value_dim, type};
  if (config.latent) {
    return {SizeOf(type), scales, {value, {config.key_dim - config.value_dim, type}}};
  }
  return {SizeOf(type), scales, {KvSegment{config.key_dim, type}}, {value}};
}

// The table of formats. Its stride_bytes is 0 if kv_type is no DType.
constexpr KvFormat FormatOf(const AttentionConfig& config) {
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
