// The checks of a call's tensors and options. They read only the argument structs.

#include "quire/validation.h"

#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <utility>

#include "backend/field_checks.h"
#include "backend/host_selection.h"
#include "backend/kv_format.h"
#include "quire/dtype.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace quire {
namespace {

// An int32 is checked as the type of its size.
constexpr DType kInt32 = DType::kFloat32;

absl::Status CheckAligned(const char* name, const void* data, DType type) {
  if ((reinterpret_cast<uintptr_t>(data) & (SizeOf(type) - 1)) == 0) return absl::OkStatus();
  return InvalidArgument("%s is at %p; align it to the %d bytes of an element", name, data,
                         SizeOf(type));
}

absl::Status CheckTensor(const char* name, const void* data, DType type) {
  if (data == nullptr) return InvalidArgument("%s.data is null; point it at the tensor", name);
  return CheckAligned(name, data, type);
}

absl::Status CheckStrides(const char* name, std::initializer_list<NamedField> strides) {
  for (const NamedField& stride : strides) {
    if (stride.value < 0) {
      return InvalidArgument("%s.%s is %d; copy the tensor so that no stride is negative", name,
                             stride.name, stride.value);
    }
  }
  return absl::OkStatus();
}

template <typename Element>
absl::Status CheckRows(const char* name, const Rows<Element>& rows, DType type) {
  QUIRE_RETURN_IF_ERROR(CheckTensor(name, rows.data, type));
  return CheckStrides(name, {{"token_stride", rows.token_stride},
                             {"head_stride", rows.head_stride},
                             {"sequence_stride", rows.sequence_stride}});
}

struct Extents {
  int64_t tokens;  // That token_stride separates.
  int64_t heads;
  int64_t dim;
};

template <typename Element>
Extents ExtentsIn(const Batch& batch, const Rows<Element>& rows, int64_t heads, int64_t dim) {
  const int64_t runs = rows.sequence_stride == 0 ? 1 : batch.num_sequences;
  return {.tokens = batch.num_tokens / runs, .heads = heads, .dim = dim};
}

template <typename Element>
absl::Status CheckWrittenRows(const char* name, const Rows<Element>& rows, DType type,
                              const Extents& extents) {
  QUIRE_RETURN_IF_ERROR(CheckRows(name, rows, type));
  const bool tokens_overlap = extents.tokens > 1 && rows.token_stride < extents.dim;
  if (tokens_overlap || (extents.heads > 1 && rows.head_stride < extents.dim)) {
    return InvalidArgument("%s.%s is %d, so rows would overwrite each other; make it at least %d",
                           name, tokens_overlap ? "token_stride" : "head_stride",
                           tokens_overlap ? rows.token_stride : rows.head_stride, extents.dim);
  }
  return absl::OkStatus();
}

absl::Status CheckNoSequenceStride(std::initializer_list<NamedField> strides) {
  for (const NamedField& stride : strides) {
    if (stride.value != 0) {
      return InvalidArgument("%s.sequence_stride is %d, but this call has no sequences; make it 0",
                             stride.name, stride.value);
    }
  }
  return absl::OkStatus();
}

absl::Status CheckRope(const char* name, const AttentionConfig& config, const InputRows& rope) {
  if (rope.data == nullptr) return absl::OkStatus();
  if (!config.latent || config.key_dim == config.value_dim) {
    return InvalidArgument(
        "%s needs a latent cache whose key_dim exceeds its value_dim; pass whole rows instead",
        name);
  }
  return CheckRows(name, rope, config.query_type);
}

absl::Status CheckScales(const char* name, const AttentionConfig& config, const Scales& scales) {
  if (scales.data == nullptr) return absl::OkStatus();
  if (FormatOf(config).packed()) {
    return InvalidArgument("%s is set, but kv_format is %s, which holds its own scales; drop it",
                           name, CacheFormatName(config.kv_format));
  }
  if (!FormatOf(config).takes_scales()) {
    return InvalidArgument("%s is set, but kv_type is %s; only an fp8 cache has scales", name,
                           DTypeName(config.kv_type));
  }
  QUIRE_RETURN_IF_ERROR(CheckAligned(name, scales.data, DType::kFloat32));
  return CheckStrides(name, {{"head_stride", scales.head_stride}});
}

absl::Status CheckCacheTensor(const char* name, const AttentionConfig& config,
                              const CacheTensor& tensor, int64_t num_pages) {
  if (config.table_form != PageTableForm::kPointers && num_pages > 0) {
    QUIRE_RETURN_IF_ERROR(CheckTensor(name, tensor.data, config.kv_type));
  }
  return CheckStrides(name, {{"page_stride", tensor.page_stride},
                             {"token_stride", tensor.token_stride},
                             {"head_stride", tensor.head_stride}});
}

absl::Status CheckPackedStrides(const AttentionConfig& config, const KvCache& cache) {
  const KvFormat format = FormatOf(config);
  const char* name = CacheFormatName(config.kv_format);
  const int64_t bytes = format.head_bytes();
  const CacheTensor& keys = cache.keys;
  const bool ragged = config.table_form == PageTableForm::kRagged;
  const bool is_empty = cache.num_pages == 0 && config.table_form != PageTableForm::kPointers;
  if (!is_empty && (ragged ? cache.num_pages : config.page_size) > 1 &&
      (format.splits_tokens() ? keys.token_stride != bytes : keys.token_stride < bytes)) {
    return InvalidArgument("cache.keys.token_stride is %d, but kv_format is %s; make it %s%d",
                           keys.token_stride, name, format.splits_tokens() ? "" : "at least ",
                           bytes);
  }
  if (format.splits_tokens() && cache.num_pages > 1 &&
      keys.page_stride < bytes * config.page_size) {
    return InvalidArgument("cache.keys.page_stride is %d, but kv_format is %s; make it at least %d",
                           keys.page_stride, name, bytes * config.page_size);
  }
  return absl::OkStatus();
}

// Every message starts with "cache.".
absl::Status CheckCache(const AttentionConfig& config, const KvCache& cache) {
  QUIRE_RETURN_IF_ERROR(CheckAtLeast(0, {{"cache.num_pages", cache.num_pages}}));
  if (cache.pointer_offset != 0 && config.table_form != PageTableForm::kPointers) {
    return InvalidArgument(
        "cache.pointer_offset is %d without a table of pointers; add it to the cache's addresses",
        cache.pointer_offset);
  }
  if (const int64_t unit = FormatOf(config).stride_bytes;
      (cache.pointer_offset & (unit - 1)) != 0) {
    return InvalidArgument("cache.pointer_offset is %d bytes; make it a multiple of %d",
                           cache.pointer_offset, unit);
  }
  QUIRE_RETURN_IF_ERROR(CheckCacheTensor("cache.keys", config, cache.keys, cache.num_pages));
  QUIRE_RETURN_IF_ERROR(CheckScales("cache.key_scales", config, cache.key_scales));
  if (config.kv_format != CacheFormat::kPlain) return CheckPackedStrides(config, cache);
  if (config.latent) return absl::OkStatus();
  QUIRE_RETURN_IF_ERROR(CheckCacheTensor("cache.values", config, cache.values, cache.num_pages));
  return CheckScales("cache.value_scales", config, cache.value_scales);
}

struct NewKvNames {
  const char* keys;
  const char* values;
  const char* key_rope;
};

absl::Status CheckNewKv(const NewKvNames& names, const AttentionConfig& config,
                        const NewKv& source) {
  QUIRE_RETURN_IF_ERROR(CheckRows(names.keys, source.keys, config.query_type));
  if (!config.latent) {
    QUIRE_RETURN_IF_ERROR(CheckRows(names.values, source.values, config.query_type));
  }
  return CheckRope(names.key_rope, config, source.key_rope);
}

absl::Status CheckScoreOptions(const AttentionConfig& config, const AttendArgs& args) {
  if (config.latent && !args.scale) {
    return InvalidArgument(
        "scale is required with a latent cache; pass the model's, which is not 1 / sqrt(%d)",
        config.key_dim);
  }
  if (args.scale && (!std::isfinite(*args.scale) || *args.scale <= 0)) {
    return InvalidArgument("scale is %g; it must be finite and positive", *args.scale);
  }
  if (!std::isfinite(args.soft_cap) || args.soft_cap < 0) {
    return InvalidArgument("soft_cap is %g; it must be finite and positive, or 0 for none",
                           args.soft_cap);
  }
  QUIRE_RETURN_IF_ERROR(CheckAligned("sinks", args.sinks, DType::kFloat32));
  QUIRE_RETURN_IF_ERROR(CheckAligned("alibi_slopes", args.alibi_slopes, DType::kFloat32));
  return CheckAtLeast(0, {{"alibi_sequence_stride", args.alibi_sequence_stride}});
}

absl::Status CheckIndices(const char* name, IndexArray indices) {
  if (indices) return absl::OkStatus();
  return InvalidArgument("%s is null; point it at an int32 or int64 array", name);
}

bool IsSet(const ExtraKeys& extra) {
  return extra.selection.entries.data != nullptr || extra.selection.counts.data != nullptr ||
         extra.cache.keys.data != nullptr || extra.cache.values.data != nullptr;
}

// That `args` has only the options which the config's selection, or its lack of one, allows.
absl::Status CheckSelectionOptions(const AttentionConfig& config, const AttendArgs& args) {
  const SelectionShape& shape = config.selection;
  if (shape.max_extra_entries == 0 && IsSet(args.extra)) {
    return InvalidArgument(
        "extra is set, but the config's selection.max_extra_entries is 0; give its lists' length");
  }
  const char* dense_option = FirstSet({{"alibi_slopes", args.alibi_slopes != nullptr},
                                       {"output_scale", args.output_scale != nullptr}});
  if (dense_option != nullptr && (shape.max_entries > 0 || FormatOf(config).packed())) {
    return InvalidArgument("%s is set with a %s; use one or the other", dense_option,
                           shape.max_entries > 0 ? "selection" : "kv_format");
  }
  if (shape.max_entries == 0) {
    const char* option = FirstSet({{"selection.entries", args.selection.entries.data != nullptr},
                                   {"selection.counts", args.selection.counts.data != nullptr},
                                   {"max_scores", args.max_scores.data != nullptr},
                                   {"lse_omits_sinks", args.lse_omits_sinks}});
    if (option == nullptr) return absl::OkStatus();
    return InvalidArgument(
        "%s is set, but the config's selection.max_entries is 0; it needs a plan with a selection",
        option);
  }
  return absl::OkStatus();
}

// Every message starts with "selection.".
absl::Status CheckLists(const Selection& selection) {
  QUIRE_RETURN_IF_ERROR(CheckRows("selection.entries", selection.entries, kInt32));
  if (selection.counts.data == nullptr) return absl::OkStatus();
  return CheckRows("selection.counts", selection.counts, kInt32);
}

absl::Status CheckExtraKeys(const AttentionConfig& config, const ExtraKeys& extra) {
  absl::Status status = CheckLists(extra.selection);
  if (status.ok() && config.table_form != PageTableForm::kRagged) {
    status = CheckAtLeast(1, {{"page_size", extra.page_size}});
  }
  if (status.ok()) status = CheckCache(ExtraConfig(config, extra), extra.cache);
  return status.ok() ? status : InvalidArgument("extra.%s", status.message());
}

absl::Status CheckSelectionTensors(const AttentionConfig& config, const Batch& batch,
                                   const AttendArgs& args) {
  QUIRE_RETURN_IF_ERROR(CheckLists(args.selection));
  if (args.max_scores.data != nullptr) {
    QUIRE_RETURN_IF_ERROR(
        CheckWrittenRows("max_scores", args.max_scores, DType::kFloat32,
                         ExtentsIn(batch, args.max_scores, config.query_heads, 1)));
  }
  if (config.selection.max_extra_entries == 0) return absl::OkStatus();
  return CheckExtraKeys(config, args.extra);
}

absl::Status CheckAccess(const Device& device,
                         std::initializer_list<std::pair<const char*, const void*>> tensors) {
  for (const auto& [name, data] : tensors) {
    if (data != nullptr && !device.CanAccess(data)) {
      return InvalidArgument("%s is at %p, which device %d (%s) cannot access; move it there", name,
                             data, device.info().index, device.info().name);
    }
  }
  return absl::OkStatus();
}

}  // namespace

absl::Status ValidateAttendArgs(const AttentionConfig& config, const Batch& batch,
                                const AttendArgs& args) {
  if (IsIndex(config)) {
    return InvalidArgument("kv_format is %s, which holds an indexer's keys; call TopKeys instead",
                           CacheFormatName(config.kv_format));
  }
  QUIRE_RETURN_IF_ERROR(CheckScoreOptions(config, args));
  QUIRE_RETURN_IF_ERROR(CheckSelectionOptions(config, args));
  // An empty tensor often has no address.
  if (batch.num_sequences == 0 || batch.num_tokens == 0) return absl::OkStatus();

  const int64_t heads = config.query_heads;
  QUIRE_RETURN_IF_ERROR(CheckRows("query", args.query, config.query_type));
  QUIRE_RETURN_IF_ERROR(CheckRope("query_rope", config, args.query_rope));
  QUIRE_RETURN_IF_ERROR(CheckAligned("output_scale", args.output_scale, DType::kFloat32));
  QUIRE_RETURN_IF_ERROR(CheckWrittenRows("output", args.output, OutputType(config, args),
                                         ExtentsIn(batch, args.output, heads, config.value_dim)));
  if (args.lse.data != nullptr) {
    QUIRE_RETURN_IF_ERROR(
        CheckWrittenRows("lse", args.lse, DType::kFloat32, ExtentsIn(batch, args.lse, heads, 1)));
  }
  QUIRE_RETURN_IF_ERROR(CheckCache(config, args.cache));
  if (config.selection.max_entries > 0) {
    QUIRE_RETURN_IF_ERROR(CheckSelectionTensors(config, batch, args));
  }

  const NewKv& append = args.append;
  if (append.keys.data == nullptr && append.values.data == nullptr &&
      append.key_rope.data == nullptr) {
    return absl::OkStatus();
  }
  if (batch.shard.world_size > 1) {
    return InvalidArgument(
        "append is set with shard.world_size %d; store this rank's tokens with WriteKv first",
        batch.shard.world_size);
  }
  if (config.selection.slots) {
    return InvalidArgument(
        "append is set with selection.slots, whose batch has no table; call WriteKv first");
  }
  return CheckNewKv({"append.keys", "append.values", "append.key_rope"}, config, append);
}

absl::Status ValidateTopKeysArgs(const AttentionConfig& config, const Batch& batch,
                                 const TopKeysArgs& args) {
  if (!IsIndex(config)) {
    return InvalidArgument("kv_format is %s; TopKeys needs a plan for an index cache",
                           CacheFormatName(config.kv_format));
  }
  if (batch.num_sequences == 0 || batch.num_tokens == 0) return absl::OkStatus();
  QUIRE_RETURN_IF_ERROR(CheckRows("query", args.query, DType::kFloat8E4M3));
  QUIRE_RETURN_IF_ERROR(CheckRows("weights", args.weights, DType::kFloat32));
  QUIRE_RETURN_IF_ERROR(
      CheckWrittenRows("entries", args.entries, kInt32,
                       ExtentsIn(batch, args.entries, 1, config.selection.max_entries)));
  return CheckCache(config, args.cache);
}

absl::Status ValidateAddresses(const Device& device, const TopKeysArgs& args) {
  return CheckAccess(device, {{"query", args.query.data},
                              {"weights", args.weights.data},
                              {"cache.keys", args.cache.keys.data},
                              {"entries", args.entries.data}});
}

absl::Status ValidateAddresses(const Device& device, const AttendArgs& args) {
  const ExtraKeys& extra = args.extra;
  const std::initializer_list<std::pair<const char*, const void*>> tensors = {
      {"query", args.query.data},
      {"query_rope", args.query_rope.data},
      {"cache.keys", args.cache.keys.data},
      {"cache.values", args.cache.values.data},
      {"cache.key_scales", args.cache.key_scales.data},
      {"cache.value_scales", args.cache.value_scales.data},
      {"output", args.output.data},
      {"output_scale", args.output_scale},
      {"lse", args.lse.data},
      {"sinks", args.sinks},
      {"alibi_slopes", args.alibi_slopes},
      {"append.keys", args.append.keys.data},
      {"append.values", args.append.values.data},
      {"append.key_rope", args.append.key_rope.data},
      {"selection.entries", args.selection.entries.data},
      {"selection.counts", args.selection.counts.data},
      {"max_scores", args.max_scores.data},
      {"extra.cache.keys", extra.cache.keys.data},
      {"extra.cache.values", extra.cache.values.data},
      {"extra.cache.key_scales", extra.cache.key_scales.data},
      {"extra.cache.value_scales", extra.cache.value_scales.data},
      {"extra.selection.entries", extra.selection.entries.data},
      {"extra.selection.counts", extra.selection.counts.data},
  };
  return CheckAccess(device, tensors);
}

absl::Status ValidateWriteKvArgs(const WriteKvArgs& args) {
  QUIRE_RETURN_IF_ERROR(ValidateConfig(args.config));
  if (args.config.table_form == PageTableForm::kPointers) {
    return InvalidArgument("table_form is kPointers, which has no slots; use AttendArgs::append");
  }
  QUIRE_RETURN_IF_ERROR(CheckAtLeast(0, {{"num_tokens", args.num_tokens}}));
  if (args.num_tokens == 0) return absl::OkStatus();
  QUIRE_RETURN_IF_ERROR(CheckIndices("slots", args.slots));
  const NewKvNames names = {"source.keys", "source.values", "source.key_rope"};
  QUIRE_RETURN_IF_ERROR(CheckNewKv(names, args.config, args.source));
  QUIRE_RETURN_IF_ERROR(
      CheckNoSequenceStride({{names.keys, args.source.keys.sequence_stride},
                             {names.values, args.source.values.sequence_stride},
                             {names.key_rope, args.source.key_rope.sequence_stride}}));
  return CheckCache(args.config, args.cache);
}

absl::Status ValidateCopyPagesArgs(const CopyPagesArgs& args) {
  QUIRE_RETURN_IF_ERROR(ValidateConfig(args.config));
  const PageTableForm form = args.config.table_form;
  if (form != PageTableForm::kTable && form != PageTableForm::kCsr) {
    return InvalidArgument("table_form has no page ids to copy by; use kTable or kCsr");
  }
  QUIRE_RETURN_IF_ERROR(CheckAtLeast(0, {{"count", args.count}}));
  if (args.count == 0) return absl::OkStatus();
  QUIRE_RETURN_IF_ERROR(CheckIndices("sources", args.sources));
  QUIRE_RETURN_IF_ERROR(CheckIndices("destinations", args.destinations));
  return CheckCache(args.config, args.cache);
}

absl::Status ValidateMergeArgs(const MergeArgs& args) {
  QUIRE_RETURN_IF_ERROR(CheckOutputType("type", args.type));
  QUIRE_RETURN_IF_ERROR(CheckAtLeast(1, {{"heads", args.heads}, {"dim", args.dim}}));
  QUIRE_RETURN_IF_ERROR(CheckAtLeast(0, {{"num_tokens", args.num_tokens}}));
  if (args.num_tokens == 0) return absl::OkStatus();
  QUIRE_RETURN_IF_ERROR(CheckRows("first.output", args.first.output, args.type));
  QUIRE_RETURN_IF_ERROR(CheckRows("first.lse", args.first.lse, DType::kFloat32));
  QUIRE_RETURN_IF_ERROR(CheckRows("second.output", args.second.output, args.type));
  QUIRE_RETURN_IF_ERROR(CheckRows("second.lse", args.second.lse, DType::kFloat32));
  QUIRE_RETURN_IF_ERROR(
      CheckWrittenRows("output", args.output, args.type, {args.num_tokens, args.heads, args.dim}));
  if (args.lse.data != nullptr) {
    QUIRE_RETURN_IF_ERROR(
        CheckWrittenRows("lse", args.lse, DType::kFloat32, {args.num_tokens, args.heads, 1}));
  }
  return CheckNoSequenceStride({{"first.output", args.first.output.sequence_stride},
                                {"first.lse", args.first.lse.sequence_stride},
                                {"second.output", args.second.output.sequence_stride},
                                {"second.lse", args.second.lse.sequence_stride},
                                {"output", args.output.sequence_stride},
                                {"lse", args.lse.sequence_stride}});
}

}  // namespace quire
