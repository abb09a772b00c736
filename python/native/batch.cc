#include "python/native/batch.h"

#include <algorithm>

namespace quire::python {
namespace {

// An optional array with one element for each sequence, and `extra` more.
quire_indices PerSequence(const Tensor* tensor, const quire_batch& batch, int extra = 0) {
  if (tensor == nullptr) return {};
  if (Length(*tensor) - extra != batch.num_sequences) {
    Refuse(ShapeOf{tensor}, ", but a batch of ", batch.num_sequences, " sequences needs ",
           int64_t{batch.num_sequences} + extra, " elements");
  }
  return ToIndices(*tensor);
}

// One bound of the key ranges: [tokens], or [sequences, tokens] without q_offsets.
quire_indices PerToken(const Tensor& tensor, const quire_batch& batch) {
  const bool flat = tensor.rank == 1 && tensor.shape[0] >= batch.num_tokens;
  const bool batched = tensor.rank == 2 && batch.q_offsets.data == nullptr &&
                       tensor.shape[0] == batch.num_sequences &&
                       tensor.shape[0] * tensor.shape[1] == batch.num_tokens;
  if (!flat && !batched) {
    Refuse(ShapeOf{&tensor}, ", but needs a key for each of ", batch.num_tokens, " tokens");
  }
  if (batched && tensor.strides[0] != tensor.shape[1]) {
    Refuse(tensor.name, " has stride ", tensor.strides[0],
           " on its first axis; pass a contiguous copy");
  }
  return ToIndices(tensor);
}

int32_t CountSequences(const Arguments& arguments, const quire_config& config) {
  if (const Tensor* q = arguments.Find("q"); q != nullptr && q->rank == 4) {
    return Narrow(*q, q->shape[0]);
  }
  if (const Tensor* offsets = arguments.Find("q_offsets")) return std::max(Length(*offsets) - 1, 0);
  if (config.selects_slots != 0) {
    const Tensor* lens = arguments.Find("q_lens");
    return lens != nullptr ? Length(*lens) : arguments.Integer("num_sequences", 1);
  }
  if (const Tensor* lens = arguments.Find("kv_lens")) return Length(*lens);
  if (const Tensor* offsets = arguments.Find("kv_offsets")) {
    return std::max(Length(*offsets) - 1, 0);
  }
  Refuse("kv_lens is None, but a batch needs kv_lens or kv_offsets");
}

int32_t CountTokens(const Arguments& arguments, int32_t num_sequences) {
  const bool has_offsets = arguments.Find("q_offsets") != nullptr;
  const Tensor* q = arguments.Find("q");
  if (q == nullptr && has_offsets && !arguments.Number("num_tokens")) {
    Refuse("num_tokens is None, but q_offsets needs it: pass the number of rows of q");
  }
  const int32_t tokens = q != nullptr ? Narrow(*q, q->shape[0] * (q->rank == 4 ? q->shape[1] : 1))
                                      : arguments.Integer("num_tokens", num_sequences);
  if (!has_offsets && num_sequences > 0 && tokens % num_sequences != 0) {
    Refuse("q has ", tokens, " tokens, which ", num_sequences,
           " sequences cannot share equally; pass q_offsets");
  }
  return tokens;
}

// Reads the layout of a [rows, width] table of page ids.
void SetTableLayout(const Arguments& arguments, const Tensor& table, quire_batch& batch) {
  RequireRank(table, 2, 2, "[sequences, pages]");
  RequireContiguousLastAxis(table);
  RefuseIfGiven(arguments, {"kv_offsets"}, "it goes with a one-dimensional page_table or none");
  batch.kv_lens = PerSequence(&arguments.Get("kv_lens"), batch);
  batch.rows = PerSequence(arguments.Find("table_rows"), batch);
  batch.num_rows = Narrow(table, table.shape[0]);
  batch.width = Narrow(table, table.shape[1]);
  batch.row_stride = table.strides[0];
  if (batch.rows.data == nullptr && batch.num_rows < batch.num_sequences) {
    Refuse(ShapeOf{&table}, ", but the batch has ", batch.num_sequences, " sequences");
  }
}

void SetPages(const Arguments& arguments, const quire_config& config, quire_batch& batch) {
  if (config.selects_slots != 0) {
    RefuseIfGiven(arguments, {"page_table", "kv_lens", "kv_offsets", "table_rows"},
                  "a selection of slots finds its keys without it");
    return;
  }
  if (config.table_form == QUIRE_TABLE) {
    SetTableLayout(arguments, arguments.Get("page_table"), batch);
  } else {
    RefuseIfGiven(arguments, {"table_rows"}, "it needs a two-dimensional page_table");
    batch.offsets = PerSequence(&arguments.Get("kv_offsets"), batch, 1);
    batch.kv_lens = PerSequence(arguments.Find("kv_lens"), batch);
  }
  if (config.table_form == QUIRE_RAGGED) {
    RefuseIfGiven(arguments, {"page_table"}, "the table form is 'ragged'");
    return;
  }
  batch.entries = ToIndices(arguments.Get("page_table"));
  if (config.table_form == QUIRE_CSR) batch.num_entries = Length(arguments.Get("page_table"));
}

}  // namespace

quire_limits InferLimits(const Arguments& arguments, const quire_config& config,
                         const quire_batch& batch) {
  int64_t keys = int64_t{batch.width} * (batch.holds_slots != 0 ? 1 : config.page_size);
  if (config.table_form == QUIRE_CSR) keys = batch.num_entries * config.page_size;
  if (config.table_form == QUIRE_RAGGED) keys = arguments.Get("k").shape[0];
  const int32_t queries = batch.q_offsets.data != nullptr
                              ? batch.num_tokens
                              : batch.num_tokens / std::max(batch.num_sequences, 1);
  // Each limit is at least 1, and a hint can only lower it.
  const auto limit = [&arguments](std::string_view hint, int64_t known) {
    const int32_t given = arguments.Integer(hint, kMaxInt32);
    if (given < 0) Refuse(hint, " is ", given, ", but cannot be negative");
    return static_cast<int32_t>(std::max<int64_t>(std::min<int64_t>(known, given), 1));
  };
  return {.struct_size = sizeof(quire_limits),
          .max_sequences = std::max(batch.num_sequences, 1),
          .max_tokens = std::max(batch.num_tokens, 1),
          .max_query_len = limit("max_query_len", queries),
          .max_kv_len = limit("max_kv_len", keys)};
}

quire_batch ToBatch(const Arguments& arguments, const quire_config& config) {
  quire_batch batch = {.struct_size = sizeof(batch),
                       .num_sequences = CountSequences(arguments, config)};
  if (const int32_t stated = arguments.Integer("num_sequences", batch.num_sequences);
      stated != batch.num_sequences) {
    Refuse("num_sequences is ", stated, ", but the batch's arrays have ", batch.num_sequences);
  }
  batch.num_tokens = CountTokens(arguments, batch.num_sequences);
  batch.kv_len_offset = arguments.Integer("kv_len_offset");
  batch.q_offsets = PerSequence(arguments.Find("q_offsets"), batch, 1);
  batch.q_lens = PerSequence(arguments.Find("q_lens"), batch);
  batch.kv_starts = PerSequence(arguments.Find("kv_starts"), batch);
  SetPages(arguments, config, batch);
  batch.holds_slots = arguments.Integer("table_holds_slots");
  batch.shard_rank = arguments.Integer("shard_rank");
  batch.shard_world_size = arguments.Integer("shard_world_size");
  batch.shard_interleave = arguments.Integer("shard_interleave");
  batch.total_lens = PerSequence(arguments.Find("total_lens"), batch);
  if (const Tensor* mask = arguments.Find("tree_mask")) {
    RequireType(*mask, {Type::kInt64, Type::kUint64});
    RequireContiguousLastAxis(*mask);
    if (Length(*mask) < batch.num_tokens) {
      Refuse(ShapeOf{mask}, ", but needs a word for each of ", batch.num_tokens, " tokens");
    }
    batch.tree_mask = static_cast<const uint64_t*>(mask->data);
  }
  if (const Tensor* first = arguments.Find("key_ranges[0]")) {
    batch.first_keys = PerToken(*first, batch);
    batch.last_keys = PerToken(arguments.Get("key_ranges[1]"), batch);
  }
  return batch;
}

}  // namespace quire::python
