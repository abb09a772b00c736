#include "python/native/sparse.h"

#include <cstdint>
#include <string>

#include "python/native/kv.h"
#include "python/native/overlap.h"

namespace quire::python {
namespace {

// The length of each list in `entries`, or 0 without that array.
int32_t ListLength(const Tensor* entries) {
  if (entries == nullptr) return 0;
  // To quire.h, lists of no entries mean dense attention.
  if (entries->last_size() == 0) Refuse(ShapeOf{entries}, ", but needs an entry; pad it with -1");
  return Narrow(*entries, entries->last_size());
}

// Lists of `length` entries or, with a length of 0, their counts. The array has the leading axes of
// q, and then an axis for the KV heads unless they share a list.
quire_rows ToLists(const Tensor* given, const Tensor& q, const Tokens& tokens, int64_t kv_heads,
                   int64_t length) {
  if (given == nullptr) return {};
  const int head_axis = q.rank - 2;
  const int shared_rank = head_axis + (length != 0 ? 1 : 0);
  const bool has_heads = given->rank == shared_rank + 1;
  const int64_t heads = has_heads ? given->shape.at(head_axis) : 1;
  if ((!has_heads && given->rank != shared_rank) || (heads != 1 && heads != kv_heads) ||
      (length != 0 && given->last_size() != length)) {
    const std::string last = length != 0 ? ", " + std::to_string(length) : "";
    const char* leading = head_axis == 1 ? "[tokens" : "[sequences, tokens";
    Refuse(ShapeOf{given}, ", but must be ", leading, last, "] or ", leading, ", ", kv_heads, last,
           "], as ", ShapeOf{&q});
  }
  Tensor lists = *given;
  if (!has_heads && length != 0) lists.InsertAxis(head_axis);
  if (!has_heads && length == 0) lists.shape.at(lists.rank++) = 1;
  quire_rows rows = ToRows(lists, tokens, Type::kInt32, heads, length);
  if (heads == 1) rows.head_stride = 0;
  return rows;
}

void SetExtraKeys(const Arguments& arguments, const quire_config& config, const Tokens& tokens,
                  quire_attend_args& args) {
  const Tensor& q = arguments.Get("q");
  quire_config second = config;
  second.page_size = PageSizeOf(arguments.Get("extra.k"), config);
  const quire_kv kv = ToKv(arguments, kExtraCacheNames, second, /*written=*/false);
  args.extra_entries = ToLists(&arguments.Get("extra.entries"), q, tokens, config.kv_heads,
                               config.max_extra_entries);
  args.extra_counts = ToLists(arguments.Find("extra.counts"), q, tokens, config.kv_heads, 0);
  args.extra_keys = kv.keys;
  args.extra_values = kv.values;
  args.extra_num_pages = kv.num_pages;
  args.extra_key_scales = kv.key_scales;
  args.extra_value_scales = kv.value_scales;
  args.extra_page_size = second.page_size;
}

}  // namespace

void InferSelection(const Arguments& arguments, quire_config& config) {
  config.max_entries = ListLength(arguments.Find("selection.entries"));
  if (config.max_entries == 0) return;
  config.span = arguments.Integer("selection.span", 1);
  if (config.span < 1) Refuse("selection.span is ", config.span, ", but must be at least 1");
  config.selects_slots = arguments.Integer("selection.slots");
  config.max_extra_entries = ListLength(arguments.Find("extra.entries"));
}

void SetSelection(const Arguments& arguments, const quire_config& config, const Tokens& tokens,
                  quire_attend_args& args) {
  if (config.max_entries == 0) {
    RefuseIfGiven(arguments, {"selection.entries"}, "the plan's config has no max_entries");
    return;
  }
  const Tensor& q = arguments.Get("q");
  args.entries =
      ToLists(&arguments.Get("selection.entries"), q, tokens, config.kv_heads, config.max_entries);
  args.counts = ToLists(arguments.Find("selection.counts"), q, tokens, config.kv_heads, 0);
  if (const int32_t span = arguments.Integer("selection.span", 1); span != config.span) {
    Refuse("selection.span is ", span, ", but the plan's config has ", config.span);
  }
  if (const int32_t slots = arguments.Integer("selection.slots"); slots != config.selects_slots) {
    Refuse("selection.slots is ", slots != 0 ? "True" : "False",
           ", but the plan's config has the opposite");
  }
  args.max_scores =
      ToOutputRows(arguments.Find("max_scores"), tokens, Type::kFloat32, config.query_heads, 0);
  RefuseOverlap(arguments, {"max_scores"});
  args.lse_omits_sinks = arguments.Integer("lse_omits_sinks");
  if (config.max_extra_entries != 0) {
    SetExtraKeys(arguments, config, tokens, args);
  } else {
    RefuseIfGiven(arguments, {"extra.k"}, "the plan's config has no max_extra_entries");
  }
}

quire_top_keys_args ToTopKeysArgs(const Arguments& arguments, const quire_config& config,
                                  const quire_batch& batch) {
  const Tokens tokens = TokensOf(batch);
  const Tensor& q = arguments.Get("q");
  const Tensor& out = arguments.Get("out");
  RequireType(q, {Type::kFloat8, Type::kUint8});
  RequireWritable(out);
  RefuseOverlap(arguments, {"out"});
  quire_top_keys_args args = {
      .struct_size = sizeof(args),
      .query = ToRows(q, tokens, q.type, config.query_heads, config.key_dim),
      .weights = ToRows(arguments.Get("weights"), tokens, Type::kFloat32, config.query_heads, 0)};
  args.entries = ToLists(&out, q, tokens, 1, config.max_entries);
  return args;
}

}  // namespace quire::python
