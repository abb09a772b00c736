#include "python/native/kv.h"

#include <algorithm>
#include <array>
#include <string>
#include <string_view>
#include <utility>

#include "python/native/overlap.h"

namespace quire::python {
namespace {

struct PackedFormat {
  int32_t key_dim;
  int32_t value_dim;
  int32_t token_bytes;
};

// In the order of quire_kv_format, from the first after QUIRE_PLAIN.
constexpr std::array<PackedFormat, 3> kPackedFormats = {
    {{576, 512, 656}, {512, 512, 584}, {128, 128, 132}}};

const PackedFormat& PackedFormatOf(const quire_config& config) {
  if (config.kv_format < 1 || std::cmp_greater(config.kv_format, kPackedFormats.size())) {
    RefuseUnknown("kv_format");
  }
  return kPackedFormats.at(config.kv_format - 1);
}

// Engines keep FP8 caches as bytes.
quire_dtype CacheType(const Tensor& tensor) {
  if (tensor.type == Type::kUint8) return QUIRE_FLOAT8_E4M3;
  RequireType(tensor, {Type::kFloat16, Type::kBFloat16, Type::kFloat32, Type::kFloat8});
  return static_cast<quire_dtype>(tensor.type);
}

// As [pages, page_size, kv_heads, dim]: a ragged tensor has pages of one token, and a latent one
// may leave out its only head.
Tensor WithFourAxes(const Tensor& cache, const quire_config& config) {
  Tensor full = cache;
  if (config.table_form == QUIRE_RAGGED) {
    RequireRank(cache, 3, 3, "[tokens, kv_heads, dim] without a page_table");
    full.InsertAxis(1);
    full.strides[1] = full.strides[0];
  } else {
    RequireRank(cache, config.latent != 0 ? 3 : 4, 4, "[pages, page_size, kv_heads, dim]");
    if (cache.rank == 3) full.InsertAxis(2);
  }
  return full;
}

quire_pages ToPages(const Tensor& cache, const quire_config& config, int64_t num_pages, int64_t dim,
                    bool written) {
  const Tensor full = WithFourAxes(cache, config);
  if (CacheType(cache) != config.kv_type) RequireType(cache, {static_cast<Type>(config.kv_type)});
  const bool ragged = config.table_form == QUIRE_RAGGED;
  if (full.shape !=
      std::array<int64_t, 4>{num_pages, ragged ? 1 : config.page_size, config.kv_heads, dim}) {
    Refuse(ShapeOf{&cache}, ", but must be (", num_pages, ", ",
           ragged ? "" : std::to_string(config.page_size) + ", ", config.kv_heads, ", ", dim, ")",
           config.kv_format != QUIRE_PLAIN ? " in this kv_format" : "");
  }
  RequireContiguousLastAxis(cache);
  if (written) RequireWritable(cache);
  return {.data = num_pages > 0 ? full.data : nullptr,  // The stand-in address is not the GPU's.
          .page_stride = full.strides[0],
          .token_stride = full.strides[1],
          .head_stride = full.strides[2]};
}

// One tensor may be both halves of a cache only if both writes store the same bytes.
void RefuseCacheOverlap(const Arguments& arguments, const CacheNames& names) {
  const auto are_same = [&arguments](std::string_view first, std::string_view second) {
    return AreSame(arguments.Find(first), arguments.Find(second));
  };
  if (are_same(names.new_keys, names.new_values) && are_same("k_scale", "v_scale")) {
    RefuseOverlap(arguments, {names.keys, names.values}, {{names.keys, names.values}});
  } else {
    RefuseOverlap(arguments, {names.keys, names.values});
  }
}

quire_scales ToScales(const Tensor* scales, const quire_config& config) {
  if (scales == nullptr) return {};
  RequireType(*scales, {Type::kFloat32});
  if (config.kv_format != QUIRE_PLAIN) {
    Refuse(scales->name, " is given, but a packed cache holds its own scales");
  }
  if (config.kv_type != QUIRE_FLOAT8_E4M3) {
    Refuse(scales->name, " is given, but needs an FP8 cache");
  }
  const int64_t count = scales->last_size();
  if (scales->rank > 1 || (count != 1 && count != config.kv_heads)) {
    Refuse(ShapeOf{scales}, ", but must have 1 element, or ", config.kv_heads, " (kv_heads)");
  }
  return {.data = static_cast<const float*>(scales->data),
          .head_stride = count == 1 ? 0 : scales->strides[0]};
}

}  // namespace

const CacheNames& CacheNamesOf(const Arguments& arguments) {
  static constexpr CacheNames kAttentionNames;
  if (arguments.Find("k_cache") != nullptr) return kWriteKvCacheNames;
  return arguments.Find("index_cache") != nullptr ? kIndexCacheNames : kAttentionNames;
}

quire_config InferCacheConfig(const Arguments& arguments, quire_table_form form,
                              const Tensor* rope_part) {
  const CacheNames& names = CacheNamesOf(arguments);
  const Tensor& keys = arguments.Get(names.keys);
  const Tensor* values = arguments.Find(names.values);
  quire_config config = {.struct_size = sizeof(config),
                         .value_dim = arguments.Integer("value_dim"),
                         .latent = values == nullptr ? 1 : 0,
                         .kv_type = CacheType(keys),
                         .table_form = form,
                         .kv_format = arguments.Integer("kv_format")};
  const Tensor full = WithFourAxes(keys, config);
  config.page_size = PageSizeOf(keys, config);
  config.kv_heads = Narrow(keys, full.shape[2]);
  if (config.kv_format != QUIRE_PLAIN) {
    RefuseIfGiven(arguments, {names.values}, "a packed cache holds its values in its keys");
    RequireType(keys, {Type::kUint8, Type::kFloat8});
    config.key_dim = PackedFormatOf(config).key_dim;
    if (config.value_dim == 0) config.value_dim = PackedFormatOf(config).value_dim;
    return config;
  }
  config.key_dim = Narrow(keys, full.shape[3]);
  if (config.value_dim != 0) return config;
  if (values != nullptr) {
    config.value_dim = Narrow(*values, values->last_size());
  } else {
    config.value_dim = config.key_dim - (rope_part ? Narrow(keys, rope_part->last_size()) : 0);
  }
  return config;
}

int32_t PageSizeOf(const Tensor& cache, const quire_config& config) {
  return Narrow(cache, std::max<int64_t>(WithFourAxes(cache, config).shape[1], 1));
}

quire_kv ToKvScales(const Arguments& arguments, const quire_config& config,
                    const CacheNames& names) {
  if (config.latent != 0) {
    RefuseIfGiven(arguments, {names.value_scales}, "a latent cache has only k_scale");
  }
  return {.struct_size = sizeof(quire_kv),
          .key_scales = ToScales(arguments.Find(names.key_scales), config),
          .value_scales = ToScales(arguments.Find(names.value_scales), config)};
}

quire_kv ToKv(const Arguments& arguments, const CacheNames& names, const quire_config& config,
              bool written) {
  const Tensor& keys = arguments.Get(names.keys);
  const int32_t width =
      config.kv_format == QUIRE_PLAIN ? config.key_dim : PackedFormatOf(config).token_bytes;
  quire_kv kv = ToKvScales(arguments, config, names);
  kv.num_pages = keys.shape[0];
  kv.keys = ToPages(keys, config, kv.num_pages, width, written);
  if (config.latent != 0) {
    RefuseIfGiven(arguments, {names.values}, "a latent cache holds its values in its keys");
  } else {
    kv.values =
        ToPages(arguments.Get(names.values), config, kv.num_pages, config.value_dim, written);
  }
  if (written) RefuseCacheOverlap(arguments, names);
  return kv;
}

}  // namespace quire::python
