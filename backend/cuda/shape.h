// A config's shape and types, as the kernels name them.

#pragma once

#include "backend/kv_format.h"
#include "kernels/cuda/params.h"
#include "kernels/cuda/spec.h"
#include "quire/types.h"

namespace quire {

constexpr cuda::Element ElementOf(DType type) {
  switch (type) {
    case DType::kFloat16:
      return cuda::Element::kHalf;
    case DType::kBFloat16:
      return cuda::Element::kBFloat16;
    case DType::kFloat32:
      return cuda::Element::kFloat;
    case DType::kFloat8E4M3:
      return cuda::Element::kFp8;
  }
  __builtin_unreachable();  // Validation has refused any other value.
}

constexpr cuda::Shape ShapeOf(const AttentionConfig& config) {
  return {.kv_heads = config.kv_heads,
          .group = cuda::Divisor(config.query_heads / config.kv_heads),
          .key_dim = config.key_dim,
          .value_dim = config.value_dim,
          .query_type = ElementOf(config.query_type),
          .kv_type = FormatOf(config).packed() ? cuda::Element::kPacked : ElementOf(config.kv_type),
          .latent = config.latent};
}

// Of the kernel that can take any batch of `config` alone.
constexpr cuda::Role RoleOf(const AttentionConfig& config) {
  if (IsIndex(config)) return cuda::Role::kIndexer;
  const bool is_sparse = config.selection.max_entries > 0 || FormatOf(config).packed();
  return is_sparse ? cuda::Role::kSparse : cuda::Role::kNarrow;
}

}  // namespace quire
