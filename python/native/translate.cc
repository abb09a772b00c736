#include "python/native/translate.h"

#include <bit>
#include <cstdint>
#include <optional>
#include <tuple>
#include <utility>

#include "python/native/kv.h"
#include "python/native/overlap.h"
#include "python/native/rows.h"
#include "python/native/sparse.h"

namespace quire::python {
namespace {

quire_dtype QueryType(const Tensor& tensor) {
  RequireType(tensor, {Type::kFloat16, Type::kBFloat16, Type::kFloat32});
  return static_cast<quire_dtype>(tensor.type);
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

const float* OutputScale(const Tensor* scale, const Tensor& out) {
  if (scale == nullptr) {
    if (out.type == Type::kFloat8) Refuse("out's dtype is ", out.type, ", which needs out_scale");
    return nullptr;
  }
  RequireType(out, {Type::kFloat8, Type::kUint8});
  RequireType(*scale, {Type::kFloat32});
  for (int axis = 0; axis < scale->rank; ++axis) {
    if (scale->shape.at(axis) != 1) Refuse(ShapeOf{scale}, ", but must have 1 element");
  }
  return static_cast<const float*>(scale->data);
}

// Stores an optional number in the pair of fields that quire.h uses for one.
void SetOptional(std::optional<double> number, int32_t& has_value, float& value) {
  has_value = number ? 1 : 0;
  value = static_cast<float>(number.value_or(0));
}

quire_table_form InferTableForm(const Arguments& arguments) {
  if (const Tensor* table = arguments.Find("page_table")) {
    return table->rank == 1 ? QUIRE_CSR : QUIRE_TABLE;
  }
  if (arguments.Integer("selection.slots") == 0) return QUIRE_RAGGED;
  // Slots need no table, so only the cache tells. A latent one of three axes is [pages, page_size,
  // dim], which with pages of one token is ragged too.
  const Tensor& keys = arguments.Get("k");
  const bool ragged = keys.rank == 3 && arguments.Integer("kv_format") == QUIRE_PLAIN &&
                      (arguments.Find("v") != nullptr || keys.shape[1] == 1);
  return ragged ? QUIRE_RAGGED : QUIRE_TABLE;
}

// Adds the query's heads and the mask to what the cache implies.
quire_config InferQueryConfig(const Arguments& arguments) {
  const Tensor& q = arguments.Get("q");
  RequireRank(q, 3, 4, "[tokens, heads, dim] or [sequences, tokens, heads, dim]");
  quire_config config =
      InferCacheConfig(arguments, InferTableForm(arguments), arguments.Find("q_rope"));
  config.query_heads = Narrow(q, q.shape.at(q.rank - 2));
  config.causal = arguments.Integer("causal");
  config.has_window = 1;
  config.window_left = arguments.Integer("window_left", -1);
  config.window_right = arguments.Integer("window_right", -1);
  return config;
}

// For a call that stores rows and attends to none.
quire_config InferStorageConfig(const Arguments& arguments, const Tensor* rope_part) {
  quire_config config = InferCacheConfig(arguments, QUIRE_TABLE, rope_part);
  config.query_heads = config.kv_heads;
  // Whole latent rows do not show where the latent ends. They are stored alike wherever it does,
  // but a backend takes only shapes that it can attend to, and its latents are powers of two.
  if (config.latent != 0 && config.kv_format == QUIRE_PLAIN && rope_part == nullptr) {
    config.value_dim = static_cast<int32_t>(std::bit_floor(static_cast<uint32_t>(config.key_dim)));
  }
  return config;
}

}  // namespace

quire_config InferAttentionConfig(const Arguments& arguments) {
  if (arguments.Find("v") == nullptr && arguments.Find("q_rope") == nullptr &&
      !arguments.Number("value_dim")) {
    Refuse("v is None, which means a latent cache; pass v, or else value_dim or q_rope");
  }
  quire_config config = InferQueryConfig(arguments);
  config.query_type = QueryType(arguments.Get("q"));
  config.batch_invariant = arguments.Integer("batch_invariant");
  InferSelection(arguments, config);
  return config;
}

quire_config InferTopKeysConfig(const Arguments& arguments) {
  arguments.Get("page_table");  // An indexer's cache cannot be ragged.
  quire_config config = InferQueryConfig(arguments);
  config.query_type = QUIRE_BFLOAT16;  // That of new keys, of which there are none.
  config.max_entries = arguments.Integer("k");
  return config;
}

quire_config InferWriteConfig(const Arguments& arguments) {
  quire_config config = InferStorageConfig(arguments, arguments.Find("k_rope"));
  config.query_type = QueryType(arguments.Get("k"));
  return config;
}

quire_config InferCopyConfig(const Arguments& arguments) {
  quire_config config = InferStorageConfig(arguments, nullptr);
  config.query_type = config.kv_type == QUIRE_FLOAT8_E4M3 ? QUIRE_BFLOAT16 : config.kv_type;
  return config;
}

quire_attend_args ToAttendArgs(const Arguments& arguments, const quire_config& config,
                               const quire_batch& batch) {
  if (config.kv_format == QUIRE_INDEX_132) {
    Refuse("kv_format is 'index132', which holds an indexer's keys; call top_keys for those");
  }
  const Tokens tokens = TokensOf(batch);
  const auto type = static_cast<Type>(config.query_type);
  const int32_t heads = config.query_heads;
  quire_attend_args args = {.struct_size = sizeof(args)};
  std::tie(args.query, args.query_rope) =
      ToSplitRows(arguments.Get("q"), arguments.Find("q_rope"), tokens, heads, config);
  const Tensor& out = arguments.Get("out");
  args.output_scale = OutputScale(arguments.Find("out_scale"), out);
  args.output = ToOutputRows(&out, tokens, args.output_scale != nullptr ? out.type : type, heads,
                             config.value_dim);
  args.lse = ToOutputRows(arguments.Find("lse"), tokens, Type::kFloat32, heads, 0);
  RefuseOverlap(arguments, {"out", "lse"});
  SetSelection(arguments, config, tokens, args);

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

quire_copy_args ToCopyArgs(const Arguments& arguments) {
  const Tensor& sources = arguments.Get("sources");
  const Tensor& destinations = arguments.Get("destinations");
  if (Length(sources) != Length(destinations)) {
    Refuse(ShapeOf{&destinations}, ", but ", ShapeOf{&sources});
  }
  return {.struct_size = sizeof(quire_copy_args),
          .count = Length(sources),
          .sources = ToIndices(sources),
          .destinations = ToIndices(destinations)};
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
