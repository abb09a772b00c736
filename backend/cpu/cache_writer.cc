#include "backend/cpu/cache_writer.h"

#include <algorithm>
#include <cstring>

#include "backend/cpu/tensors.h"
#include "kernels/cpu/rows.h"

namespace quire::cpu {

void WriteToken(const Simd& simd, const AttentionConfig& config, const KvCache& cache,
                const NewKv& source, int64_t token, TokenAddress slot) {
  if (slot.key == nullptr) return;
  const bool has_rope = source.key_rope.data != nullptr;
  const int dim = has_rope ? config.value_dim : config.key_dim;
  for (int64_t head = 0; head < config.kv_heads; ++head) {
    const auto store = [&](const InputRows& rows, int count, const Scales& scales, std::byte* start,
                           int64_t offset) {
      ConvertRow(simd, ElementOf(config.query_type), RowAt(rows, config.query_type, token, head),
                 count, ScaleOf(scales, head), ElementOf(config.kv_type),
                 Advance(start, offset, config.kv_type));
    };
    const int64_t key_offset = head * cache.keys.head_stride;
    store(source.keys, dim, cache.key_scales, slot.key, key_offset);
    if (has_rope) {
      store(source.key_rope, config.key_dim - dim, cache.key_scales, slot.key, key_offset + dim);
    }
    if (!config.latent) {
      store(source.values, config.value_dim, cache.value_scales, slot.value,
            head * cache.values.head_stride);
    }
  }
}

void CopyPage(const AttentionConfig& config, const KvCache& cache, int64_t from, int64_t to) {
  if (std::min(from, to) < 0 || std::max(from, to) >= cache.num_pages) return;
  const auto copy = [&](const CacheTensor& tensor, int64_t dim) {
    for (int64_t token = 0; token < config.page_size; ++token) {
      for (int64_t head = 0; head < config.kv_heads; ++head) {
        const int64_t row = token * tensor.token_stride + head * tensor.head_stride;
        std::memmove(Advance(tensor.data, to * tensor.page_stride + row, config.kv_type),
                     Advance(tensor.data, from * tensor.page_stride + row, config.kv_type),
                     dim * SizeOf(config.kv_type));
      }
    }
  };
  copy(cache.keys, config.key_dim);
  if (!config.latent) copy(cache.values, config.value_dim);
}

}  // namespace quire::cpu
