#include "backend/cuda/arguments.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <initializer_list>
#include <numbers>

#include "absl/strings/str_cat.h"
#include "backend/cuda/shape.h"
#include "backend/host_selection.h"
#include "backend/kv_format.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace quire {
namespace {

constexpr int kAlignment = 16;

cuda::Indices IndicesOf(const IndexArray& array) { return {array.data, array && array.is_int64}; }

int32_t ReachOf(int32_t side) {
  return side < 0 ? cuda::kUnbounded : std::min(side, cuda::kUnbounded);
}

template <typename Element>
cuda::RowTensor TensorOf(const Rows<Element>& rows, DType type) {
  const int64_t size = SizeOf(type);
  // The kernels have one tensor type, and write only through outputs.
  return {const_cast<char*>(reinterpret_cast<const char*>(rows.data)), rows.token_stride * size,
          rows.head_stride * size, rows.sequence_stride * size};
}

struct Stride {
  const char* name;
  int64_t bytes;
  bool is_used;  // Frameworks leave any number in the stride of an axis of length 1.
};

absl::Status CheckAlignment(const char* name, const void* data, int alignment,
                            std::initializer_list<Stride> strides) {
  if (reinterpret_cast<uintptr_t>(data) % alignment != 0) {
    return InvalidArgument("%s is at %p; cuda needs it aligned to %d bytes, so copy it", name, data,
                           alignment);
  }
  for (const Stride& stride : strides) {
    if (stride.is_used && stride.bytes % alignment != 0) {
      return InvalidArgument("%s.%s comes to %d bytes; cuda needs a multiple of %d, so copy it",
                             name, stride.name, stride.bytes, alignment);
    }
  }
  return absl::OkStatus();
}

struct Extents {
  int64_t sequences;
  int64_t tokens;
  int64_t heads;
};

template <typename Element>
absl::Status TranslateRows(const char* name, const Rows<Element>& rows, DType type,
                           const Extents& extents, cuda::RowTensor& tensor,
                           int alignment = kAlignment) {
  tensor = TensorOf(rows, type);
  const int64_t tokens = extents.tokens / (rows.sequence_stride == 0 ? 1 : extents.sequences);
  return CheckAlignment(name, tensor.data, alignment,
                        {{"token_stride", tensor.token_stride, tokens > 1},
                         {"head_stride", tensor.head_stride, extents.heads > 1},
                         {"sequence_stride", tensor.sequence_stride, extents.sequences > 1}});
}

// The rotary part of latent queries or keys, which `whole` holds if `rope` is not given.
absl::Status TranslateRope(const char* name, const InputRows& rope, const AttentionConfig& config,
                           const Extents& extents, const cuda::RowTensor& whole,
                           cuda::RowTensor& tensor) {
  if (rope.data != nullptr) return TranslateRows(name, rope, config.query_type, extents, tensor);
  tensor = whole;
  tensor.data += int64_t{config.value_dim} * SizeOf(config.query_type);
  return absl::OkStatus();
}

struct NewKvNames {
  const char* keys;
  const char* values;
  const char* key_rope;
};

absl::Status TranslateNewKv(const NewKvNames& names, const NewKv& source,
                            const AttentionConfig& config, const Extents& extents,
                            cuda::NewTokens& tokens) {
  QUIRE_RETURN_IF_ERROR(
      TranslateRows(names.keys, source.keys, config.query_type, extents, tokens.keys));
  if (config.latent) {
    return TranslateRope(names.key_rope, source.key_rope, config, extents, tokens.keys,
                         tokens.values);
  }
  return TranslateRows(names.values, source.values, config.query_type, extents, tokens.values);
}

cuda::Paging PagingOf(const AttentionConfig& config, bool holds_slots) {
  const int32_t page_size = config.table_form == PageTableForm::kRagged ? 1 : config.page_size;
  return {.page_size = cuda::Divisor(page_size),
          .entries_per_page = cuda::Divisor(holds_slots ? page_size : 1),
          .first_entry = config.table_form == PageTableForm::kPointers ? 1U : 0U};
}

absl::Status TranslateCacheTensor(const AttentionConfig& config, const KvCache& source,
                                  bool is_keys, cuda::Cache& cache) {
  const CacheTensor& from = is_keys ? source.keys : source.values;
  const Scales& scales = is_keys ? source.key_scales : source.value_scales;
  const KvFormat format = FormatOf(config);
  const int64_t size = format.stride_bytes;
  const bool ragged = config.table_form == PageTableForm::kRagged;
  const bool pointers = config.table_form == PageTableForm::kPointers;
  cuda::PagedTensor& tensor = is_keys ? cache.keys : cache.values;
  tensor = {.data = static_cast<char*>(from.data),
            .page_stride = (ragged ? from.token_stride : from.page_stride) * size,
            .token_stride = from.token_stride * size,
            .head_stride = from.head_stride * size,
            .row_bytes = static_cast<int32_t>((is_keys ? format.key : format.value).bytes()),
            .scale_stride = scales.head_stride,
            .scales = scales.data};
  if (pointers) {
    // NOLINTNEXTLINE(performance-no-int-to-ptr): each page's pointer is added to it.
    tensor.data = reinterpret_cast<char*>(source.pointer_offset);
    tensor.page_stride = 1;
  }
  const int64_t page_size = cache.paging.page_size.value();
  if (format.splits_tokens()) {
    tensor.row_bytes -= format.key.scales.bytes;
    tensor.token_stride = tensor.row_bytes;
    // Pages that lie end to end are then less aligned than their rows.
    cache.half_aligned = pointers && page_size * format.key.bytes() % kAlignment != 0;
  }
  const Stride page = {"page_stride", tensor.page_stride,
                       !pointers && !ragged && source.num_pages > 1};
  const Stride token = {"token_stride", tensor.token_stride,
                        (ragged ? source.num_pages : page_size) > 1};
  const Stride head = {"head_stride", tensor.head_stride, config.kv_heads > 1};
  int64_t offsets = reinterpret_cast<intptr_t>(tensor.data) | tensor.row_bytes;
  for (const Stride& stride : {page, token, head}) offsets |= stride.is_used ? stride.bytes : 0;
  cache.half_aligned |= offsets % kAlignment != 0;
  const char* name = is_keys ? "cache.keys" : "cache.values";
  const int least = IsIndex(config) ? kAlignment / 4 : kAlignment / 2;
  return CheckAlignment(pointers ? "cache.pointer_offset" : name, tensor.data,
                        size == 1 ? least : kAlignment, {page, token, head});
}

// Leaves the entries unset.
absl::Status TranslateCache(const AttentionConfig& config, const KvCache& source,
                            const cuda::Paging& paging, cuda::Cache& cache) {
  cache = {.paging = paging};
  const bool pointers = config.table_form == PageTableForm::kPointers;
  const int64_t most_pages = INT32_MAX / paging.entries_per_page.value();
  // A table of int32 is read as unsigned, and a negative entry must stay outside the pool.
  if (!pointers && source.num_pages > most_pages) {
    return InvalidArgument("cache.num_pages is %d; cuda takes at most %d with this table",
                           source.num_pages, most_pages);
  }
  cache.paging.entry_count =
      pointers ? INT64_MAX : source.num_pages * paging.entries_per_page.value();
  cache.pool_entries = std::min<uint64_t>(cache.paging.entry_count, INT32_MAX);
  QUIRE_RETURN_IF_ERROR(TranslateCacheTensor(config, source, /*is_keys=*/true, cache));
  if (!config.latent) return TranslateCacheTensor(config, source, /*is_keys=*/false, cache);
  cache.values = cache.keys;
  return absl::OkStatus();
}

cuda::Scoring ScoringOf(const AttentionConfig& config, const Batch& batch, const AttendArgs& args) {
  const float cap = std::max(args.soft_cap, 0.0F) * std::numbers::log2e_v<float>;
  return {.scale = args.scale.value_or(1) * std::numbers::log2e_v<float>,
          .cap = cap,
          .inverse_cap = cap > 0 ? 1 / cap : 0,
          .has_options = cap > 0 || args.alibi_slopes != nullptr || batch.tree_mask != nullptr,
          .slopes = args.alibi_slopes,
          .slopes_stride = args.alibi_sequence_stride,
          .tree_mask = batch.tree_mask,
          .tree_left = ReachOf(config.window.left),
          .tree_right = ReachOf(config.window.right),
          .sinks = args.sinks};
}

cuda::Mask MaskOf(const AttentionConfig& config, const Batch& batch) {
  // A draft may be as far from its row as the tree is long.
  const int32_t margin = batch.tree_mask == nullptr ? 0 : kMaxTreeTokens;
  const auto bound = [&](int32_t side) {
    return std::min(ReachOf(side) + margin, cuda::kUnbounded);
  };
  cuda::Mask mask = {.left = bound(config.window.left),
                     .right = config.causal ? 0 : bound(config.window.right)};
  const ContextShard& shard = batch.shard;
  if (shard.world_size > 1) {
    const auto runs = [&](int64_t count) {
      return static_cast<int32_t>(std::min<int64_t>(count * shard.interleave, cuda::kUnbounded));
    };
    mask.run = cuda::Divisor(runs(1));
    mask.period = cuda::Divisor(runs(shard.world_size));
    mask.offset = runs(shard.rank);
  }
  return mask;
}

cuda::BatchView ViewOf(const AttentionConfig& config, const BatchLimits& limits,
                       const Batch& batch) {
  const PageTable& table = batch.pages;
  const PageTableForm form = config.table_form;
  cuda::BatchView view = {
      .sequences = batch.num_sequences,
      .tokens = batch.num_tokens,
      .even_tokens = batch.num_tokens / batch.num_sequences,
      .max_query_len =
          std::min(limits.max_query_len, batch.tree_mask == nullptr ? INT32_MAX : kMaxTreeTokens),
      .q_offsets = IndicesOf(batch.q_offsets),
      .kv_lens = IndicesOf(batch.kv_lens),
      .kv_len_offset = batch.kv_lens ? batch.kv_len_offset : 0,
      .window_left = ReachOf(config.window.left),
      .paging = PagingOf(config, form == PageTableForm::kTable && table.holds_slots),
      .q_lens = IndicesOf(batch.q_lens),
      .kv_starts = IndicesOf(batch.kv_starts),
      .total_lens = IndicesOf(batch.shard.world_size > 1 ? batch.shard.total_lens : IndexArray())};
  view.keys_per_entry = view.paging.entries_per_page.Divide(view.paging.page_size.value());
  if (form == PageTableForm::kPointers) {
    view.key_entries = {static_cast<const void*>(table.key_pages), true};
    view.value_entries = {
        static_cast<const void*>(config.latent ? table.key_pages : table.value_pages), true};
  } else if (form != PageTableForm::kRagged) {
    view.key_entries = view.value_entries = IndicesOf(table.entries);
  }
  if (form == PageTableForm::kCsr || form == PageTableForm::kRagged) {
    view.offsets = IndicesOf(table.offsets);
    view.entries = INT32_MAX;
    if (form == PageTableForm::kCsr && table.num_entries < INT32_MAX) {
      view.entries = static_cast<int32_t>(table.num_entries);
    }
  } else {
    view.rows = IndicesOf(table.rows);
    view.row_count = table.rows ? table.num_rows : batch.num_sequences;
    view.width = table.width;
    view.row_stride = table.row_stride;
  }
  return view;
}

cuda::KeyList ListOf(const cuda::Cache& cache, const Selection& selection, int32_t entries,
                     int32_t span, bool slots) {
  const uint64_t capacity = cache.paging.entry_count * cache.paging.page_size.value();
  return {
      .cache = cache,
      .entries = TensorOf(selection.entries, DType::kFloat32),
      .counts = TensorOf(selection.counts, DType::kFloat32),
      .span = cuda::Divisor(span),
      .length = entries * span,
      .slots = slots ? static_cast<int32_t>(std::min<uint64_t>(capacity, INT32_MAX)) : cuda::kNone};
}

}  // namespace

void TranslateBatch(const AttentionConfig& config, const BatchLimits& limits, const Batch& batch,
                    cuda::PlannerParams& planner, cuda::AttendParams& params) {
  planner.batch = ViewOf(config, limits, batch);
  planner.mask = MaskOf(config, batch);
  planner.bounds.first = IndicesOf(batch.key_ranges.first);
  planner.bounds.last = IndicesOf(batch.key_ranges.last);
  if (batch.key_ranges) {
    planner.batch.window_left = cuda::kUnbounded;
    planner.mask = {.ranges = planner.bounds.copy};
  }
  params.batch = planner.batch;
  params.mask = planner.mask;
}

cuda::Packing PackingOf(const AttentionConfig& config) {
  const KvFormat format = FormatOf(config);
  if (!format.packed()) return {};
  const GroupScales& scales = format.key.scales;
  return {.fp8_elements = format.key.segments[0].elements,
          .group = scales.group,
          .tail_offset = static_cast<int32_t>(format.key.tail_offset()),
          .scale_bytes = scales.bytes,
          .least_scale = std::ldexp(1.0F, scales.least_exponent),
          .exponents = scales.exponents,
          .after_rows = format.splits_tokens()};
}

absl::Status TranslateAttend(const AttentionConfig& config, const Batch& batch,
                             const AttendArgs& args, cuda::AttendParams& params) {
  const DType type = config.query_type;
  const cuda::BatchView& view = params.batch;
  Extents extents = {batch.num_sequences, batch.num_tokens, config.query_heads};
  QUIRE_RETURN_IF_ERROR(TranslateRows("query", args.query, type, extents, params.query));
  if (config.latent) {
    QUIRE_RETURN_IF_ERROR(TranslateRope("query_rope", args.query_rope, config, extents,
                                        params.query, params.query_rope));
  }
  const DType output_type = OutputType(config, args);
  QUIRE_RETURN_IF_ERROR(TranslateRows("output", args.output, output_type, extents, params.output,
                                      args.output_scale == nullptr ? kAlignment : kAlignment / 2));
  params.output_type = ElementOf(output_type);
  params.output_scale = args.output_scale;
  QUIRE_RETURN_IF_ERROR(TranslateCache(config, args.cache, view.paging, params.cache));
  params.cache.keys.entries = view.key_entries;
  params.cache.values.entries = view.value_entries;
  params.scoring = ScoringOf(config, batch, args);
  params.lse = TensorOf(args.lse, DType::kFloat32);
  params.empty_lse = args.empty_lse;
  params.append = {};
  if (args.append.keys.data == nullptr) return absl::OkStatus();
  extents.heads = config.kv_heads;
  return TranslateNewKv({"append.keys", "append.values", "append.key_rope"}, args.append, config,
                        extents, params.append);
}

absl::Status TranslateLists(const AttentionConfig& config, const AttendArgs& args,
                            const cuda::AttendParams& params, cuda::SparseParams& sparse) {
  const SelectionShape& shape = config.selection;
  sparse.max_scores = TensorOf(args.max_scores, DType::kFloat32);
  sparse.lse_omits_sinks = args.lse_omits_sinks;
  sparse.lists[0] =
      ListOf(params.cache, args.selection, shape.max_entries, shape.span, shape.slots);
  if (shape.max_extra_entries == 0) return absl::OkStatus();
  const AttentionConfig extra = ExtraConfig(config, args.extra);
  cuda::Cache cache;
  const absl::Status status =
      TranslateCache(extra, args.extra.cache, PagingOf(extra, false), cache);
  if (!status.ok()) return {status.code(), absl::StrCat("extra.", status.message())};
  sparse.lists[1] = ListOf(cache, args.extra.selection, shape.max_extra_entries, 1, true);
  return absl::OkStatus();
}

absl::Status TranslateTopKeys(const AttentionConfig& config, const TopKeysArgs& args,
                              cuda::AttendParams& params, cuda::IndexerParams& indexer) {
  const cuda::BatchView& view = params.batch;
  QUIRE_RETURN_IF_ERROR(TranslateRows("query", args.query, DType::kFloat8E4M3,
                                      {view.sequences, view.tokens, config.query_heads},
                                      params.query));
  QUIRE_RETURN_IF_ERROR(TranslateCache(config, args.cache, view.paging, params.cache));
  params.cache.keys.entries = view.key_entries;
  params.output = TensorOf(args.entries, DType::kFloat32);
  indexer.weights = TensorOf(args.weights, DType::kFloat32);
  return absl::OkStatus();
}

absl::StatusOr<cuda::WriteParams> Translate(const WriteKvArgs& args) {
  const AttentionConfig& config = args.config;
  cuda::WriteParams params = {.shape = ShapeOf(config),
                              .slots = IndicesOf(args.slots),
                              .tokens = args.num_tokens,
                              .packing = PackingOf(config)};
  QUIRE_RETURN_IF_ERROR(TranslateCache(config, args.cache, PagingOf(config, false), params.cache));
  QUIRE_RETURN_IF_ERROR(TranslateNewKv({"source.keys", "source.values", "source.key_rope"},
                                       args.source, config, {1, args.num_tokens, config.kv_heads},
                                       params.source));
  return params;
}

absl::StatusOr<cuda::CopyParams> Translate(const CopyPagesArgs& args) {
  cuda::CopyParams params = {.shape = ShapeOf(args.config),
                             .sources = IndicesOf(args.sources),
                             .destinations = IndicesOf(args.destinations),
                             .count = args.count,
                             .packing = PackingOf(args.config)};
  QUIRE_RETURN_IF_ERROR(
      TranslateCache(args.config, args.cache, PagingOf(args.config, false), params.cache));
  return params;
}

cuda::MergePairParams Translate(const MergeArgs& args) {
  const auto result = [&](const auto& output, const auto& lse) {
    return cuda::MergePairParams::Result{TensorOf(output, args.type),
                                         TensorOf(lse, DType::kFloat32)};
  };
  return {.first = result(args.first.output, args.first.lse),
          .second = result(args.second.output, args.second.lse),
          .merged = result(args.output, args.lse),
          .tokens = args.num_tokens,
          .heads = args.heads,
          .dim = args.dim,
          .type = ElementOf(args.type),
          .empty_lse = args.empty_lse};
}

}  // namespace quire
