#include "capi/convert.h"

#include <cstdint>
#include <optional>
#include <utility>

#include "absl/strings/str_format.h"
#include "capi/structs.h"
#include "util/status_macros.h"

namespace quire::capi {
namespace {

absl::StatusOr<DType> ToDType(const char* name, quire_dtype type) {
  switch (type) {
    case QUIRE_FLOAT16:
      return DType::kFloat16;
    case QUIRE_BFLOAT16:
      return DType::kBFloat16;
    case QUIRE_FLOAT32:
      return DType::kFloat32;
    case QUIRE_FLOAT8_E4M3:
      return DType::kFloat8E4M3;
    default:
      return absl::InvalidArgumentError(
          absl::StrFormat("%s is %d; use QUIRE_FLOAT16, QUIRE_BFLOAT16, QUIRE_FLOAT32 or "
                          "QUIRE_FLOAT8_E4M3",
                          name, type));
  }
}

absl::StatusOr<PageTableForm> ToTableForm(quire_table_form form) {
  switch (form) {
    case QUIRE_TABLE:
      return PageTableForm::kTable;
    case QUIRE_CSR:
      return PageTableForm::kCsr;
    case QUIRE_POINTERS:
      return PageTableForm::kPointers;
    case QUIRE_RAGGED:
      return PageTableForm::kRagged;
    default:
      return absl::InvalidArgumentError(absl::StrFormat(
          "config.table_form is %d; use QUIRE_TABLE, QUIRE_CSR, QUIRE_POINTERS or QUIRE_RAGGED",
          form));
  }
}

absl::StatusOr<CacheFormat> ToCacheFormat(quire_kv_format format) {
  switch (format) {
    case QUIRE_PLAIN:
      return CacheFormat::kPlain;
    case QUIRE_LATENT_656:
      return CacheFormat::kLatent656;
    case QUIRE_LATENT_584:
      return CacheFormat::kLatent584;
    case QUIRE_INDEX_132:
      return CacheFormat::kIndex132;
    default:
      return absl::InvalidArgumentError(
          absl::StrFormat("config.kv_format is %d; use QUIRE_PLAIN, QUIRE_LATENT_656, "
                          "QUIRE_LATENT_584 or QUIRE_INDEX_132",
                          format));
  }
}

IndexArray ToIndices(const quire_indices& indices) {
  if (indices.is_int64 != 0) return static_cast<const int64_t*>(indices.data);
  return static_cast<const int32_t*>(indices.data);
}

template <typename Element = const void>
Rows<Element> ToRows(const quire_rows& rows) {
  return {.data = static_cast<Element*>(rows.data),
          .token_stride = rows.token_stride,
          .head_stride = rows.head_stride,
          .sequence_stride = rows.sequence_stride};
}

CacheTensor ToCacheTensor(const quire_pages& pages) {
  return {.data = pages.data,
          .page_stride = pages.page_stride,
          .token_stride = pages.token_stride,
          .head_stride = pages.head_stride};
}

absl::StatusOr<Scales> ToScales(const char* name, const quire_scales& scales) {
  if (!std::in_range<int32_t>(scales.head_stride)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%s.head_stride is %d, which exceeds 32 bits; use 0 or 1", name, scales.head_stride));
  }
  return Scales{.data = scales.data, .head_stride = static_cast<int32_t>(scales.head_stride)};
}

absl::StatusOr<KvCache> ToKvCache(const quire_kv* given) {
  QUIRE_ASSIGN_OR_RETURN(const auto kv, ReadInput("kv", given));
  KvCache cache = {.keys = ToCacheTensor(kv.keys),
                   .values = ToCacheTensor(kv.values),
                   .num_pages = kv.num_pages,
                   .pointer_offset = kv.pointer_offset};
  QUIRE_ASSIGN_OR_RETURN(cache.key_scales, ToScales("kv.key_scales", kv.key_scales));
  QUIRE_ASSIGN_OR_RETURN(cache.value_scales, ToScales("kv.value_scales", kv.value_scales));
  return cache;
}

Selection ToSelection(const quire_rows& entries, const quire_rows& counts) {
  return {.entries = ToRows<const int32_t>(entries), .counts = ToRows<const int32_t>(counts)};
}

absl::StatusOr<ExtraKeys> ToExtraKeys(const quire_attend_args& args) {
  ExtraKeys extra = {.cache = {.keys = ToCacheTensor(args.extra_keys),
                               .values = ToCacheTensor(args.extra_values),
                               .num_pages = args.extra_num_pages},
                     .page_size = args.extra_page_size,
                     .selection = ToSelection(args.extra_entries, args.extra_counts)};
  QUIRE_ASSIGN_OR_RETURN(extra.cache.key_scales,
                         ToScales("args.extra_key_scales", args.extra_key_scales));
  QUIRE_ASSIGN_OR_RETURN(extra.cache.value_scales,
                         ToScales("args.extra_value_scales", args.extra_value_scales));
  return extra;
}

// Zero is a value of such a field too, so a flag says whether it is given.
absl::StatusOr<std::optional<float>> ToOptional(const char* name, int32_t flag, float value) {
  if (flag != 0) return value;
  if (value == 0) return std::nullopt;
  return absl::InvalidArgumentError(
      absl::StrFormat("args.%s is %g, but has_%s is 0; set it to 1", name, value, name));
}

}  // namespace

absl::StatusOr<AttentionConfig> ToConfig(const quire_config* given) {
  QUIRE_ASSIGN_OR_RETURN(const auto config, ReadInput("config", given));
  AttentionConfig result = {.query_heads = config.query_heads,
                            .kv_heads = config.kv_heads,
                            .key_dim = config.key_dim,
                            .value_dim = OrDefault(config.value_dim, config.key_dim),
                            .latent = config.latent != 0,
                            .causal = config.causal != 0,
                            .batch_invariant = config.batch_invariant != 0,
                            .selection = {.max_entries = config.max_entries,
                                          .span = OrDefault(config.span, 1),
                                          .slots = config.selects_slots != 0,
                                          .max_extra_entries = config.max_extra_entries}};
  QUIRE_ASSIGN_OR_RETURN(result.kv_format, ToCacheFormat(config.kv_format));
  const quire_dtype stored =
      config.kv_format == QUIRE_PLAIN ? config.query_type : QUIRE_FLOAT8_E4M3;
  QUIRE_ASSIGN_OR_RETURN(result.query_type, ToDType("config.query_type", config.query_type));
  QUIRE_ASSIGN_OR_RETURN(result.kv_type,
                         ToDType("config.kv_type", OrDefault(config.kv_type, stored)));
  QUIRE_ASSIGN_OR_RETURN(result.table_form, ToTableForm(config.table_form));
  result.page_size = OrDefault(config.page_size, result.page_size);
  if (config.has_window != 0) {
    result.window = {.left = config.window_left, .right = config.window_right};
  } else if (config.window_left > 0 || config.window_right > 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("config has the window (%d, %d), but has_window is 0; set it to 1",
                        config.window_left, config.window_right));
  }
  return result;
}

absl::StatusOr<BatchLimits> ToLimits(const quire_limits* given) {
  QUIRE_ASSIGN_OR_RETURN(const auto limits, ReadInput("limits", given));
  return BatchLimits{.max_sequences = limits.max_sequences,
                     .max_tokens = limits.max_tokens,
                     .max_query_len = limits.max_query_len,
                     .max_kv_len = limits.max_kv_len};
}

absl::StatusOr<Batch> ToBatch(const quire_batch* given) {
  QUIRE_ASSIGN_OR_RETURN(const auto batch, ReadInput("batch", given));
  return Batch{
      .num_sequences = batch.num_sequences,
      .num_tokens = batch.num_tokens,
      .q_offsets = ToIndices(batch.q_offsets),
      .q_lens = ToIndices(batch.q_lens),
      .kv_lens = ToIndices(batch.kv_lens),
      .kv_len_offset = batch.kv_len_offset,
      .kv_starts = ToIndices(batch.kv_starts),
      .pages = {.entries = ToIndices(batch.entries),
                .key_pages = batch.key_pages,
                .value_pages = batch.value_pages,
                .row_stride = batch.row_stride,
                .width = batch.width,
                .rows = ToIndices(batch.rows),
                .num_rows = batch.num_rows,
                .holds_slots = batch.holds_slots != 0,
                .offsets = ToIndices(batch.offsets),
                .num_entries = batch.num_entries},
      .tree_mask = batch.tree_mask,
      .shard = {.rank = batch.shard_rank,
                .world_size = OrDefault(batch.shard_world_size, 1),
                .interleave = OrDefault(batch.shard_interleave, 1),
                .total_lens = ToIndices(batch.total_lens)},
      .key_ranges = {.first = ToIndices(batch.first_keys), .last = ToIndices(batch.last_keys)}};
}

absl::StatusOr<AttendArgs> ToAttendArgs(const quire_attend_args* given, const quire_kv* kv) {
  QUIRE_ASSIGN_OR_RETURN(const auto args, ReadInput("args", given));
  AttendArgs result = {.query = ToRows(args.query),
                       .query_rope = ToRows(args.query_rope),
                       .output = ToRows<void>(args.output),
                       .lse = ToRows<float>(args.lse),
                       .soft_cap = args.soft_cap,
                       .sinks = args.sinks,
                       .alibi_slopes = args.alibi_slopes,
                       .alibi_sequence_stride = args.alibi_sequence_stride,
                       .append = {.keys = ToRows(args.new_keys),
                                  .values = ToRows(args.new_values),
                                  .key_rope = ToRows(args.new_key_rope)},
                       .output_scale = args.output_scale,
                       .selection = ToSelection(args.entries, args.counts),
                       .max_scores = ToRows<float>(args.max_scores),
                       .lse_omits_sinks = args.lse_omits_sinks != 0};
  QUIRE_ASSIGN_OR_RETURN(result.cache, ToKvCache(kv));
  QUIRE_ASSIGN_OR_RETURN(result.extra, ToExtraKeys(args));
  QUIRE_ASSIGN_OR_RETURN(result.scale, ToOptional("scale", args.has_scale, args.scale));
  QUIRE_ASSIGN_OR_RETURN(const auto empty_lse,
                         ToOptional("empty_lse", args.has_empty_lse, args.empty_lse));
  result.empty_lse = empty_lse.value_or(result.empty_lse);
  return result;
}

absl::StatusOr<TopKeysArgs> ToTopKeysArgs(const quire_top_keys_args* given, const quire_kv* kv) {
  QUIRE_ASSIGN_OR_RETURN(const auto args, ReadInput("args", given));
  TopKeysArgs result = {.query = ToRows(args.query),
                        .weights = ToRows<const float>(args.weights),
                        .entries = ToRows<int32_t>(args.entries)};
  QUIRE_ASSIGN_OR_RETURN(result.cache, ToKvCache(kv));
  return result;
}

absl::StatusOr<WriteKvArgs> ToWriteArgs(const quire_config* config, const quire_write_args* given,
                                        const quire_kv* kv) {
  QUIRE_ASSIGN_OR_RETURN(const auto args, ReadInput("args", given));
  WriteKvArgs result = {.source = {.keys = ToRows(args.keys),
                                   .values = ToRows(args.values),
                                   .key_rope = ToRows(args.key_rope)},
                        .slots = ToIndices(args.slots),
                        .num_tokens = args.num_tokens};
  QUIRE_ASSIGN_OR_RETURN(result.config, ToConfig(config));
  QUIRE_ASSIGN_OR_RETURN(result.cache, ToKvCache(kv));
  return result;
}

absl::StatusOr<CopyPagesArgs> ToCopyArgs(const quire_config* config, const quire_copy_args* given,
                                         const quire_kv* kv) {
  QUIRE_ASSIGN_OR_RETURN(const auto args, ReadInput("args", given));
  CopyPagesArgs result = {.sources = ToIndices(args.sources),
                          .destinations = ToIndices(args.destinations),
                          .count = args.count};
  QUIRE_ASSIGN_OR_RETURN(result.config, ToConfig(config));
  QUIRE_ASSIGN_OR_RETURN(result.cache, ToKvCache(kv));
  return result;
}

absl::StatusOr<MergeArgs> ToMergeArgs(const quire_merge_args* given) {
  QUIRE_ASSIGN_OR_RETURN(const auto args, ReadInput("args", given));
  MergeArgs result = {
      .num_tokens = args.num_tokens,
      .heads = args.heads,
      .dim = args.dim,
      .first = {.output = ToRows(args.first_output), .lse = ToRows<const float>(args.first_lse)},
      .second = {.output = ToRows(args.second_output), .lse = ToRows<const float>(args.second_lse)},
      .output = ToRows<void>(args.output),
      .lse = ToRows<float>(args.lse)};
  QUIRE_ASSIGN_OR_RETURN(result.type, ToDType("args.dtype", args.dtype));
  QUIRE_ASSIGN_OR_RETURN(const auto empty_lse,
                         ToOptional("empty_lse", args.has_empty_lse, args.empty_lse));
  result.empty_lse = empty_lse.value_or(result.empty_lse);
  return result;
}

}  // namespace quire::capi
