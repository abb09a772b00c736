// The interface's tensors in the terms of the CPU kernels.

#pragma once

#include <cstddef>
#include <cstdint>

#include "backend/host_batch.h"
#include "backend/kv_format.h"
#include "kernels/cpu/element.h"
#include "kernels/cpu/row_block.h"
#include "kernels/cpu/tile.h"
#include "quire/types.h"

namespace quire::cpu {

constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

// Both round up to a multiple of kScratchAlignment.
constexpr size_t Align(size_t bytes) {
  return (bytes + kScratchAlignment - 1) / kScratchAlignment * kScratchAlignment;
}

inline std::byte* Align(void* memory) {
  const auto address = reinterpret_cast<uintptr_t>(memory);
  return static_cast<std::byte*>(memory) + (Align(address) - address);
}

constexpr Element ElementOf(DType type) {
  switch (type) {
    case DType::kFloat16:
      return Element::kFloat16;
    case DType::kBFloat16:
      return Element::kBFloat16;
    case DType::kFloat8E4M3:
      return Element::kFloat8;
    case DType::kFloat32:
      break;
  }
  return Element::kFloat32;
}

// The bodies read rows of one type, so those of a packed format reach them as floats.
constexpr HeadShape ShapeOf(const AttentionConfig& config) {
  const KvFormat format = FormatOf(config);
  return {
      .query_element = ElementOf(config.query_type),
      .kv_element = format.packed() ? Element::kFloat32 : ElementOf(format.key.segments[0].type),
      .key_dim = config.key_dim,
      .value_dim = config.value_dim,
      .latent = config.latent};
}

// `offset` elements of `type` past `data`.
inline const std::byte* Advance(const void* data, int64_t offset, DType type) {
  return static_cast<const std::byte*>(data) + offset * SizeOf(type);
}

inline std::byte* Advance(void* data, int64_t offset, DType type) {
  return static_cast<std::byte*>(data) + offset * SizeOf(type);
}

// The part of a tensor that belongs to one sequence.
template <typename T>
Rows<T> OfSequence(Rows<T> rows, DType type, const HostSequence& sequence) {
  if (rows.data != nullptr) rows.data = Advance(rows.data, sequence.RowOffset(rows, 0, 0), type);
  return rows;
}

// The address of one head of one token, in a tensor without sequences.
template <typename T>
auto* RowAt(const Rows<T>& rows, DType type, int64_t token, int64_t head) {
  return Advance(rows.data, token * rows.token_stride + head * rows.head_stride, type);
}

inline float ScaleOf(const Scales& scales, int64_t head) {
  return scales.data != nullptr ? scales.data[head * scales.head_stride] : 1;
}

// `cache` with the values of a latent one spelled out.
inline KvCache WithValues(const AttentionConfig& config, KvCache cache) {
  if (config.latent) {
    cache.values = cache.keys;
    cache.value_scales = cache.key_scales;
  }
  return cache;
}

}  // namespace quire::cpu
