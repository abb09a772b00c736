#include "python/native/translate.h"

#include <algorithm>
#include <string>
#include <tuple>
#include <utility>

#include "python/native/overlap.h"

namespace quire::python {
namespace {

quire_dtype QueryType(const Tensor& tensor) {
  RequireType(tensor, {Type::kFloat16, Type::kBFloat16, Type::kFloat32});
  return static_cast<quire_dtype>(tensor.type);
}

// Engines keep FP8 caches as bytes.
quire_dtype CacheType(const Tensor& tensor) {
  if (tensor.type == Type::kUint8) return QUIRE_FLOAT8_E4M3;
  RequireType(tensor, {Type::kFloat16, Type::kBFloat16, Type::kFloat32, Type::kFloat8});
  return static_cast<quire_dtype>(tensor.type);
}

// ---- Rows of tokens ----

// What the leading axes of a tensor of tokens must be.
struct Tokens {
  int64_t count = 0;
  // If not 0, [sequences, count / sequences] is allowed as well as [count].
  int64_t sequences = 0;
  bool allow_padding = false;
};

// `dim` is 0 for an LSE, which has no such axis.
quire_rows ToRows(const Tensor& tensor, const Tokens& tokens, Type type, int64_t heads,
                  int64_t dim) {
  RequireType(tensor, {type});
  const int head_axis = tensor.rank - (dim != 0 ? 2 : 1);
  const bool flat = head_axis == 1 && (tokens.allow_padding ? tensor.shape[0] >= tokens.count
                                                            : tensor.shape[0] == tokens.count);
  const bool batched = head_axis == 2 && tokens.sequences != 0 &&
                       tensor.shape[0] == tokens.sequences &&
                       tensor.shape[0] * tensor.shape[1] == tokens.count;
  if (!(flat || batched) || tensor.shape.at(head_axis) != heads ||
      (dim != 0 && tensor.last_size() != dim)) {
    Refuse(ShapeOf{&tensor}, ", but must hold ", tokens.count, " tokens of ", heads, " heads",
           dim != 0 ? " of " + std::to_string(dim) + " values" : "",
           tokens.sequences != 0 ? ", with or without a first axis for the sequences" : "");
  }
  if (dim != 0) RequireContiguousLastAxis(tensor);
  quire_rows rows = {.data = tensor.data,
                     .token_stride = tensor.strides.at(head_axis - 1),
                     .head_stride = tensor.strides.at(head_axis)};
  if (flat) return rows;
  // Kernels have fast paths for evenly spaced tokens, so a sequence stride is the last resort.
  if (tensor.shape[1] == 1) {
    rows.token_stride = tensor.strides[0];
  } else if (tensor.strides[0] != tensor.shape[1] * tensor.strides[1]) {
    if (tensor.strides[0] == 0) Refuse(tensor.name, " has stride 0 on its first axis; copy it");
    rows.sequence_stride = tensor.strides[0];
  }
  return rows;
}

quire_rows ToOutputRows(const Tensor* tensor, const Tokens& tokens, Type type, int64_t heads,
                        int64_t dim) {
  if (tensor == nullptr) return {};
  RequireWritable(*tensor);
  return ToRows(*tensor, tokens, type, heads, dim);
}

// Queries or keys, which with a latent cache may come as a latent and a rotary part.
std::pair<quire_rows, quire_rows> ToSplitRows(const Tensor& first, const Tensor* rope,
                                              const Tokens& tokens, int64_t heads,
                                              const quire_config& config) {
  const auto type = static_cast<Type>(config.query_type);
  if (rope == nullptr) return {ToRows(first, tokens, type, heads, config.key_dim), {}};
  if (config.latent == 0 || config.key_dim == config.value_dim) {
    Refuse(rope->name, " is given, but needs a latent cache with keys wider than its values");
  }
  return {ToRows(first, tokens, type, heads, config.value_dim),
          ToRows(*rope, tokens, type, heads, config.key_dim - config.value_dim)};
}

// ---- The cache ----

CacheNames CacheNamesOf(const Arguments& arguments) {
  return arguments.Find("k_cache") != nullptr ? kWriteKvCacheNames : CacheNames{};
}

// As [pages, page_size, kv_heads, dim]: a ragged tensor has pages of one token, and a latent one
// may leave out its only head.
Tensor WithFourAxes(const Tensor& cache, const quire_config& config) {
  Tensor full = cache;
  const auto insert_axis = [&full](int axis) {
    for (int moved = full.rank++; moved > axis; --moved) {
      full.shape.at(moved) = full.shape.at(moved - 1);
      full.strides.at(moved) = full.strides.at(moved - 1);
    }
    full.shape.at(axis) = 1;
    full.strides.at(axis) = full.strides.at(axis + 1) * full.shape.at(axis + 1);
  };
  if (config.table_form == QUIRE_RAGGED) {
    RequireRank(cache, 3, 3, "[tokens, kv_heads, dim] without a page_table");
    insert_axis(1);
    full.strides[1] = full.strides[0];
  } else {
    RequireRank(cache, config.latent != 0 ? 3 : 4, 4, "[pages, page_size, kv_heads, dim]");
    if (cache.rank == 3) insert_axis(2);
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
           ragged ? "" : std::to_string(config.page_size) + ", ", config.kv_heads, ", ", dim, ")");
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

// Everything but the query's heads and type and the mask. `rope_part` may give a latent value_dim.
quire_config InferCacheConfig(const Arguments& arguments, quire_table_form form,
                              const Tensor* rope_part) {
  const CacheNames names = CacheNamesOf(arguments);
  const Tensor& keys = arguments.Get(names.keys);
  const Tensor* values = arguments.Find(names.values);
  quire_config config = {.struct_size = sizeof(config),
                         .value_dim = arguments.Integer("value_dim"),
                         .latent = values == nullptr ? 1 : 0,
                         .kv_type = CacheType(keys),
                         .table_form = form};
  const Tensor full = WithFourAxes(keys, config);
  config.page_size = Narrow(keys, std::max<int64_t>(full.shape[1], 1));
  config.kv_heads = Narrow(keys, full.shape[2]);
  config.key_dim = Narrow(keys, full.shape[3]);
  if (config.value_dim != 0) return config;
  if (values != nullptr) {
    config.value_dim = Narrow(*values, values->last_size());
  } else {
    config.value_dim = config.key_dim - (rope_part ? Narrow(keys, rope_part->last_size()) : 0);
  }
  return config;
}

const float* PerHead(const Tensor* tensor, const quire_config& config, int highest_rank) {
  if (tensor == nullptr) return nullptr;
  RequireType(*tensor, {Type::kFloat32});
  if (tensor->rank < 1 || tensor->rank > highest_rank ||
      tensor->last_size() != config.query_heads) {
    Refuse(ShapeOf{tensor}, ", but needs one value for each of ", config.query_heads, " heads");
  }
  RequireContiguousLastAxis(*tensor);
  return static_cast<const float*>(tensor->data);
}

// Stores an optional number in the pair of fields that quire.h uses for one.
void SetOptional(std::optional<double> number, int32_t& has_value, float& value) {
  has_value = number ? 1 : 0;
  value = static_cast<float>(number.value_or(0));
}

}  // namespace

quire_config InferAttentionConfig(const Arguments& arguments) {
  const Tensor& q = arguments.Get("q");
  const Tensor* rope = arguments.Find("q_rope");
  RequireRank(q, 3, 4, "[tokens, heads, dim] or [sequences, tokens, heads, dim]");
  if (arguments.Find("v") == nullptr && rope == nullptr && !arguments.Number("value_dim")) {
    Refuse("v is None, which means a latent cache; pass v, or else value_dim or q_rope");
  }
  quire_table_form form = QUIRE_RAGGED;
  if (const Tensor* table = arguments.Find("page_table")) {
    form = table->rank == 1 ? QUIRE_CSR : QUIRE_TABLE;
  }
  quire_config config = InferCacheConfig(arguments, form, rope);
  config.query_type = QueryType(q);
  config.query_heads = Narrow(q, q.shape.at(q.rank - 2));
  config.causal = arguments.Integer("causal");
  config.has_window = 1;
  config.window_left = arguments.Integer("window_left", -1);
  config.window_right = arguments.Integer("window_right", -1);
  config.batch_invariant = arguments.Integer("batch_invariant");
  return config;
}

quire_config InferWriteConfig(const Arguments& arguments) {
  quire_config config = InferCacheConfig(arguments, QUIRE_TABLE, arguments.Find("k_rope"));
  config.query_heads = config.kv_heads;
  config.query_type = QueryType(arguments.Get("k"));
  return config;
}

quire_attend_args ToAttendArgs(const Arguments& arguments, const quire_config& config,
                               const quire_batch& batch) {
  const Tokens tokens = {.count = batch.num_tokens,
                         .sequences = batch.q_offsets.data == nullptr ? batch.num_sequences : 0,
                         .allow_padding = batch.q_offsets.data != nullptr};
  const auto type = static_cast<Type>(config.query_type);
  const int32_t heads = config.query_heads;
  quire_attend_args args = {.struct_size = sizeof(args)};
  std::tie(args.query, args.query_rope) =
      ToSplitRows(arguments.Get("q"), arguments.Find("q_rope"), tokens, heads, config);
  args.output = ToOutputRows(&arguments.Get("out"), tokens, type, heads, config.value_dim);
  args.lse = ToOutputRows(arguments.Find("lse"), tokens, Type::kFloat32, heads, 0);
  RefuseOverlap(arguments, {"out", "lse"});

  args.soft_cap = static_cast<float>(arguments.Number("soft_cap").value_or(0));
  SetOptional(arguments.Number("scale"), args.has_scale, args.scale);
  SetOptional(arguments.Number("empty_lse"), args.has_empty_lse, args.empty_lse);
  args.sinks = PerHead(arguments.Find("sinks"), config, 1);
  const Tensor* slopes = arguments.Find("alibi_slopes");
  args.alibi_slopes = PerHead(slopes, config, 2);
  if (slopes != nullptr && slopes->rank == 2) {
    if (slopes->shape[0] != batch.num_sequences) {
      Refuse(ShapeOf{slopes}, ", but the batch has ", batch.num_sequences, " sequences");
    }
    args.alibi_sequence_stride = slopes->strides[0];
  }

  const Tensor* new_keys = arguments.Find("new_k");
  if (new_keys == nullptr) {
    RefuseIfGiven(arguments, {"new_v", "new_k_rope"}, "new_k is not");
    return args;
  }
  std::tie(args.new_keys, args.new_key_rope) =
      ToSplitRows(*new_keys, arguments.Find("new_k_rope"), tokens, config.kv_heads, config);
  if (config.latent != 0) {
    RefuseIfGiven(arguments, {"new_v"}, "a latent cache stores only keys");
  } else {
    args.new_values =
        ToRows(arguments.Get("new_v"), tokens, type, config.kv_heads, config.value_dim);
  }
  return args;
}

quire_kv ToKvScales(const Arguments& arguments, const quire_config& config) {
  if (config.latent != 0) RefuseIfGiven(arguments, {"v_scale"}, "a latent cache has only k_scale");
  return {.struct_size = sizeof(quire_kv),
          .key_scales = ToScales(arguments.Find("k_scale"), config),
          .value_scales = ToScales(arguments.Find("v_scale"), config)};
}

quire_kv ToKv(const Arguments& arguments, const quire_config& config, bool written) {
  const CacheNames names = CacheNamesOf(arguments);
  const Tensor& keys = arguments.Get(names.keys);
  quire_kv kv = ToKvScales(arguments, config);
  kv.num_pages = keys.shape[0];
  kv.keys = ToPages(keys, config, kv.num_pages, config.key_dim, written);
  if (config.latent != 0) {
    RefuseIfGiven(arguments, {names.values}, "a latent cache holds its values in its keys");
  } else {
    kv.values =
        ToPages(arguments.Get(names.values), config, kv.num_pages, config.value_dim, written);
  }
  if (written) RefuseCacheOverlap(arguments, names);
  return kv;
}

quire_write_args ToWriteArgs(const Arguments& arguments, const quire_config& config) {
  const Tensor& slots = arguments.Get("slots");
  quire_write_args args = {
      .struct_size = sizeof(args), .num_tokens = Length(slots), .slots = ToIndices(slots)};
  const Tokens tokens = {.count = args.num_tokens, .allow_padding = true};
  std::tie(args.keys, args.key_rope) =
      ToSplitRows(arguments.Get("k"), arguments.Find("k_rope"), tokens, config.kv_heads, config);
  if (config.latent != 0) {
    RefuseIfGiven(arguments, {"v"}, "v_cache is not");
  } else {
    args.values = ToRows(arguments.Get("v"), tokens, static_cast<Type>(config.query_type),
                         config.kv_heads, config.value_dim);
  }
  return args;
}

quire_merge_args ToMergeArgs(const Arguments& arguments) {
  const Tensor& first = arguments.Get("out_a");
  RequireRank(first, 3, 3, "[tokens, heads, dim]");
  quire_merge_args args = {.struct_size = sizeof(args),
                           .dtype = QueryType(first),
                           .num_tokens = Narrow(first, first.shape[0]),
                           .heads = Narrow(first, first.shape[1]),
                           .dim = Narrow(first, first.shape[2])};
  const Tokens tokens = {.count = args.num_tokens};
  args.first_output = ToRows(first, tokens, first.type, args.heads, args.dim);
  args.first_lse = ToRows(arguments.Get("lse_a"), tokens, Type::kFloat32, args.heads, 0);
  args.second_output = ToRows(arguments.Get("out_b"), tokens, first.type, args.heads, args.dim);
  args.second_lse = ToRows(arguments.Get("lse_b"), tokens, Type::kFloat32, args.heads, 0);
  args.output = ToOutputRows(&arguments.Get("out"), tokens, first.type, args.heads, args.dim);
  args.lse = ToOutputRows(arguments.Find("lse"), tokens, Type::kFloat32, args.heads, 0);
  RefuseOverlap(arguments, {"out", "lse"},
                {{"out", "out_a"}, {"out", "out_b"}, {"lse", "lse_a"}, {"lse", "lse_b"}});
  SetOptional(arguments.Number("empty_lse"), args.has_empty_lse, args.empty_lse);
  return args;
}

}  // namespace quire::python
