// Reads a batch's sequences. The host cannot check values that exist only on the device, so each is
// clamped until no index made from it can leave the table or the tensors.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/mask.h"
#include "kernels/cuda/planner/params.h"

namespace quire::cuda {

QUIRE_PORTABLE int32_t ClampLength(int64_t length, int64_t limit) {
  return static_cast<int32_t>(Clamp<int64_t>(length, 0, limit));
}

// Waits for nothing until the value is used.
class LazyIndex {
 public:
  QUIRE_PORTABLE LazyIndex(const Indices& values, int32_t index, int32_t otherwise)
      : is_int64_(values && values.is_int64) {
    const char* address = static_cast<const char*>(values.data) + Times(index, is_int64_ ? 8 : 4);
    low_ = static_cast<int32_t>(LoadIf(bool{values}, address, otherwise));
    high_ = static_cast<int32_t>(LoadIf(is_int64_, address + 4, 0));
  }

  // Saturated.
  QUIRE_PORTABLE int32_t value() const {
    if (!is_int64_ || high_ == low_ >> 31) return low_;
    return high_ < 0 ? INT32_MIN : INT32_MAX;
  }

 private:
  bool is_int64_;
  int32_t low_;
  int32_t high_;
};

// A sequence's part of the page table.
struct TableRow {
  int64_t first;
  int32_t room;  // In keys.
};

QUIRE_PORTABLE TableRow ReadTableRow(const BatchView& batch, int32_t index) {
  const LazyIndex row(batch.rows, index, index);
  const LazyIndex entry_begin(batch.offsets, index, 0);
  const LazyIndex entry_end(batch.offsets, index + 1, 0);
  const int32_t first_entry = Clamp(entry_begin.value(), 0, batch.entries);
  const bool has_row = row.value() >= 0 && row.value() < batch.row_count;
  const int32_t entries =
      has_row ? batch.width : Clamp(entry_end.value(), 0, batch.entries) - first_entry;
  return {has_row ? Times(row.value(), batch.row_stride) : first_entry,
          ClampLength(int64_t{entries} * batch.keys_per_entry, batch.max_kv_len)};
}

// Its q_len is negative if its query offsets descend.
QUIRE_PORTABLE Sequence ReadSequence(const BatchView& batch, const Mask& mask, int32_t index,
                                     const TableRow& table) {
  const LazyIndex token_begin(batch.q_offsets, index, index * batch.even_tokens);
  const LazyIndex token_end(batch.q_offsets, index + 1, (index + 1) * batch.even_tokens);
  const LazyIndex q_len(batch.q_lens, index, kUnbounded);
  const LazyIndex kv_len(batch.kv_lens, index, kUnbounded);
  const LazyIndex kv_start(batch.kv_starts, index, 0);
  const LazyIndex total_len(batch.total_lens, index, 0);

  Sequence sequence = {.table = table.first,
                       .index = index,
                       .first_token = Clamp(token_begin.value(), 0, batch.tokens)};
  const int32_t tokens = Clamp(token_end.value(), 0, batch.tokens) - sequence.first_token;
  sequence.q_len = Min(Clamp(q_len.value(), 0, batch.max_query_len), tokens);

  sequence.kv_len = ClampLength(int64_t{kv_len.value()} + batch.kv_len_offset, table.room);

  const int32_t length =
      batch.total_lens ? Clamp(total_len.value(), 0, kUnbounded) : sequence.kv_len;
  sequence.kv_len = Min(sequence.kv_len, KeysBelow(mask, length));
  sequence.position = length - sequence.q_len;
  const int32_t first_position = Max(kv_start.value(), sequence.position - mask.left);
  sequence.first_key = Min(KeysBelow(mask, first_position), sequence.kv_len);
  return sequence;
}

}  // namespace quire::cuda
