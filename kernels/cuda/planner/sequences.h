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

// Reads first and clamps afterwards, so that all the loads are in flight together.
QUIRE_PORTABLE Sequence ReadSequence(const BatchView& batch, const Mask& mask, int32_t index) {
  const auto read = [index](const Indices& values, int32_t step, int64_t otherwise) {
    return values ? values[index + step] : otherwise;
  };
  const int64_t even_tokens = batch.q_offsets ? 0 : batch.tokens / batch.sequences;
  const int64_t token_begin = read(batch.q_offsets, 0, index * even_tokens);
  const int64_t token_end = read(batch.q_offsets, 1, (index + 1) * even_tokens);
  const int64_t q_len = read(batch.q_lens, 0, kUnbounded);
  const int64_t kv_len = read(batch.kv_lens, 0, kUnbounded);
  const int64_t kv_start = read(batch.kv_starts, 0, 0);
  const int64_t total_len = read(batch.total_lens, 0, 0);
  const int64_t row = read(batch.rows, 0, index);
  const int64_t entry_begin = Clamp<int64_t>(read(batch.offsets, 0, 0), 0, batch.entries);
  const int64_t entry_end = Clamp<int64_t>(read(batch.offsets, 1, 0), 0, batch.entries);

  Sequence sequence = {.index = index, .first_token = ClampLength(token_begin, batch.tokens)};
  const int32_t tokens = ClampLength(token_end, batch.tokens) - sequence.first_token;
  sequence.q_len = ClampLength(q_len, Min(tokens, batch.max_query_len));

  int64_t entries = Min<int64_t>(entry_end - entry_begin, kUnbounded);
  sequence.table = entry_begin;
  if (!batch.offsets && row >= 0 && row < batch.row_count) {
    entries = batch.width;
    sequence.table = row * batch.row_stride;
  }
  const int64_t room = entries * (batch.paging.entries_per_page.value() > 1 ? 1 : batch.paging.page_size.value());
  const int64_t offset = batch.kv_lens ? batch.kv_len_offset : 0;
  sequence.kv_len = ClampLength(Clamp<int64_t>(kv_len, INT32_MIN, INT32_MAX) + offset,
                                Min<int64_t>(room, batch.max_kv_len));

  const int32_t length = batch.total_lens ? ClampLength(total_len, kUnbounded) : sequence.kv_len;
  sequence.kv_len = Min(sequence.kv_len, KeysBelow(mask, length));
  sequence.position = length - sequence.q_len;
  const int32_t first_position =
      Max(ClampLength(kv_start, kUnbounded), sequence.position - mask.left);
  sequence.first_key = Min(KeysBelow(mask, first_position), sequence.kv_len);
  return sequence;
}

}  // namespace quire::cuda
