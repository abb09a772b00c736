// The checks of what is fixed for a model or a graph.

#include <cstdint>
#include <limits>

#include "backend/field_checks.h"
#include "backend/kv_format.h"
#include "quire/dtype.h"
#include "quire/validation.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace quire {
namespace {

constexpr int kDimMultiple = 8;

absl::Status CheckPackedFormat(const AttentionConfig& config) {
  const PackedFormat* format = FindPackedFormat(config.kv_format);
  if (format == nullptr) {
    return InvalidArgument("kv_format is %d; use a value of CacheFormat",
                           static_cast<int>(config.kv_format));
  }
  if (config.key_dim != format->key.elements() || config.value_dim != format->value_dim) {
    return InvalidArgument(
        "kv_format is %s, but key_dim is %d and value_dim %d; that format needs %d and %d",
        format->name, config.key_dim, config.value_dim, format->key.elements(), format->value_dim);
  }
  if (!config.latent || config.kv_heads != 1) {
    return InvalidArgument(
        "kv_format is %s, but latent is %s and kv_heads %d; set latent, with one KV head",
        format->name, config.latent ? "set" : "not set", config.kv_heads);
  }
  if (config.kv_type != DType::kFloat8E4M3) {
    return InvalidArgument("kv_format is %s, but kv_type is %s; use fp8", format->name,
                           DTypeName(config.kv_type));
  }
  if (FormatOf(config).splits_tokens() && config.table_form == PageTableForm::kRagged) {
    return InvalidArgument(
        "kv_format is %s, whose scales follow a page's tokens, but table_form is kRagged; use "
        "pages",
        format->name);
  }
  return absl::OkStatus();
}

absl::Status CheckSelectionShape(const AttentionConfig& config) {
  const SelectionShape& shape = config.selection;
  QUIRE_RETURN_IF_ERROR(
      CheckAtLeast(0, {{"selection.max_entries", shape.max_entries},
                       {"selection.max_extra_entries", shape.max_extra_entries}}));
  QUIRE_RETURN_IF_ERROR(CheckAtLeast(1, {{"selection.span", shape.span}}));
  const char* option = FirstSet({{"selection.span", shape.span > 1},
                                 {"selection.slots", shape.slots},
                                 {"selection.max_extra_entries", shape.max_extra_entries > 0}});
  if (option != nullptr && IsIndex(config)) {
    return InvalidArgument("%s is set, but kv_format is %s; TopKeys takes only max_entries", option,
                           CacheFormatName(config.kv_format));
  }
  if (option != nullptr && shape.max_entries == 0) {
    return InvalidArgument("%s is set, but selection.max_entries is 0; give the length of a list",
                           option);
  }
  constexpr int64_t kMostKeys = std::numeric_limits<int32_t>::max();
  if ((int64_t{shape.max_entries} * shape.span) + shape.max_extra_entries > kMostKeys) {
    return InvalidArgument(
        "selection.max_entries is %d, span %d and max_extra_entries %d; list at most %d keys",
        shape.max_entries, shape.span, shape.max_extra_entries, kMostKeys);
  }
  if (!shape.slots) return absl::OkStatus();
  if (config.table_form == PageTableForm::kPointers) {
    return InvalidArgument(
        "selection.slots is set, but table_form is kPointers, which has no slots; list positions");
  }
  if (config.window != Window{}) {
    return InvalidArgument(
        "window is set with selection.slots, which no mask hides; drop it, or list positions");
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ValidateConfig(const AttentionConfig& config) {
  QUIRE_RETURN_IF_ERROR(
      CheckAtLeast(1, {{"query_heads", config.query_heads}, {"kv_heads", config.kv_heads}}));
  if (config.query_heads % config.kv_heads != 0) {
    return InvalidArgument("query_heads is %d; it must be a multiple of kv_heads, which is %d",
                           config.query_heads, config.kv_heads);
  }
  for (const NamedField& dim :
       {NamedField{"key_dim", config.key_dim}, {"value_dim", config.value_dim}}) {
    if (dim.value <= 0 || dim.value % kDimMultiple != 0) {
      return InvalidArgument("%s is %d; it must be a positive multiple of %d, so pad with zeros",
                             dim.name, dim.value, kDimMultiple);
    }
  }
  if (config.latent && config.value_dim > config.key_dim) {
    return InvalidArgument(
        "value_dim is %d; a latent value is the start of its key, so use at most key_dim, %d",
        config.value_dim, config.key_dim);
  }
  QUIRE_RETURN_IF_ERROR(CheckOutputType("query_type", config.query_type));
  if (SizeOf(config.kv_type) == 0) {
    return InvalidArgument("kv_type is %d; use fp16, bf16, fp32 or fp8",
                           static_cast<int>(config.kv_type));
  }
  if (config.table_form > PageTableForm::kRagged) {
    return InvalidArgument("table_form is %d; use a value of PageTableForm",
                           static_cast<int>(config.table_form));
  }
  if (config.table_form != PageTableForm::kRagged) {
    QUIRE_RETURN_IF_ERROR(CheckAtLeast(1, {{"page_size", config.page_size}}));
  }
  QUIRE_RETURN_IF_ERROR(CheckAtLeast(
      -1, {{"window.left", config.window.left}, {"window.right", config.window.right}}));
  if (config.kv_format != CacheFormat::kPlain) QUIRE_RETURN_IF_ERROR(CheckPackedFormat(config));
  return config.selection == SelectionShape{} ? absl::OkStatus() : CheckSelectionShape(config);
}

absl::Status ValidateLimits(const BatchLimits& limits) {
  return CheckAtLeast(0, {{"max_sequences", limits.max_sequences},
                          {"max_tokens", limits.max_tokens},
                          {"max_query_len", limits.max_query_len},
                          {"max_kv_len", limits.max_kv_len}});
}

}  // namespace quire
