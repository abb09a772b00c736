#include "backend/cpu/cache_writer.h"

#include <algorithm>
#include <array>
#include <span>

#include "backend/cpu/tensors.h"
#include "backend/kv_format.h"
#include "kernels/cpu/rows.h"

namespace quire::cpu {
namespace {

void WritePackedToken(const Simd& simd, const AttentionConfig& config, const NewKv& source,
                      int64_t token, TokenAddress slot) {
  std::array<float, kMaxDim> row;
  const auto widen = [&](const InputRows& rows, int first, int end) {
    simd.widen(ElementOf(config.query_type), RowAt(rows, config.query_type, token, 0), end - first,
               row.data() + first);
  };
  const bool has_rope = source.key_rope.data != nullptr;
  widen(source.keys, 0, has_rope ? config.value_dim : config.key_dim);
  if (has_rope) widen(source.key_rope, config.value_dim, config.key_dim);
  FormatOf(config).key.Store(std::span(row).first(config.key_dim), slot.key, slot.scales);
}

}  // namespace

void WriteToken(const Simd& simd, const AttentionConfig& config, const KvCache& cache,
                const NewKv& source, int64_t token, TokenAddress slot) {
  if (slot.key == nullptr) return;
  const KvFormat format = FormatOf(config);
  if (format.packed()) return WritePackedToken(simd, config, source, token, slot);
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
    for (int64_t token = 0; token < config.page_size; ++token) {
      const TokenPlace place = format.Place(token, tensor.token_stride, config.page_size);
      for (int64_t head = 0; head < config.kv_heads; ++head) {
        const auto start = [&](int64_t page) {
          return static_cast<std::byte*>(tensor.data) +
                 (page * tensor.page_stride + head * tensor.head_stride) * format.stride_bytes;
        };
        row.Copy(start(from) + place.row, start(from) + place.scales, start(to) + place.row,
                 start(to) + place.scales);
      }
    }
  };
  copy(cache.keys, format.key);
  if (!config.latent) copy(cache.values, format.value);
}

}  // namespace quire::cpu
