#include "backend/cpu/cache_writer.h"

#include <algorithm>
#include <cstring>

#include "backend/cpu/tensors.h"
#include "backend/kv_format.h"
#include "kernels/cpu/rows.h"

namespace quire::cpu {

void WriteToken(const Simd& simd, const AttentionConfig& config, const KvCache& cache,
                const NewKv& source, int64_t token, TokenAddress slot) {
  if (slot.key == nullptr) return;
  const KvFormat format = FormatOf(config);
  for (int64_t head = 0; head < config.kv_heads; ++head) {
    const auto input = [&](const InputRows& rows) {
      return RowAt(rows, config.query_type, token, head);
    };
    const auto store = [&](const void* from, KvSegment segment, const Scales& scales, void* to) {
      ConvertRow(simd, ElementOf(config.query_type), from, segment.elements, ScaleOf(scales, head),
                 ElementOf(segment.type), to);
    };
    const auto [main, rope] = format.key.segments;
    std::byte* key = slot.key + head * cache.keys.head_stride * format.stride_bytes;
    store(input(source.keys), main, cache.key_scales, key);
    if (config.latent) {
      store(source.key_rope.data != nullptr
                ? input(source.key_rope)
                : Advance(input(source.keys), main.elements, config.query_type),
            rope, cache.key_scales, key + main.bytes());
    } else {
      store(input(source.values), format.value.segments[0], cache.value_scales,
            slot.value + head * cache.values.head_stride * format.stride_bytes);
    }
  }
}

void CopyPage(const AttentionConfig& config, const KvCache& cache, int64_t from, int64_t to) {
  if (std::min(from, to) < 0 || std::max(from, to) >= cache.num_pages) return;
  const KvFormat format = FormatOf(config);
  const auto copy = [&](const CacheTensor& tensor, const KvRow& row) {
    const auto at = [&](int64_t page, int64_t token, int64_t head) {
      return static_cast<std::byte*>(tensor.data) +
             (page * tensor.page_stride + token * tensor.token_stride + head * tensor.head_stride) *
                 format.stride_bytes;
    };
    for (int64_t token = 0; token < config.page_size; ++token) {
      for (int64_t head = 0; head < config.kv_heads; ++head) {
        std::memmove(at(to, token, head), at(from, token, head), row.bytes());
      }
    }
  };
  copy(cache.keys, format.key);
  if (!config.latent) copy(cache.values, format.value);
}

}  // namespace quire::cpu
