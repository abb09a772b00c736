// From a row of a piece to its query, its head and its place in Q, the output and the LSE.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/mask.h"
#include "kernels/cuda/params.h"

namespace quire::cuda {

struct QueryRow {
  Query query;
  int32_t head;
};

QUIRE_PORTABLE Query QueryOf(const Sequence& sequence, int32_t index) {
  return {.sequence = sequence.index,
          .index = index,
          .token = sequence.first_token + index,
          .position = sequence.position + index};
}

// `row` counts from the sequence's first.
QUIRE_PORTABLE QueryRow RowOf(const Shape& shape, const Sequence& sequence, int32_t kv_head,
                              int32_t row) {
  const int32_t index = shape.group.Divide(row);
  return {QueryOf(sequence, index), row + ((kv_head - index) * shape.group.value())};
}

// `row` counts from the piece's first. Rows past its last repeat that one.
QUIRE_PORTABLE QueryRow RowOf(const AttendParams& params, const Piece& piece, int32_t kv_head,
                              int32_t row) {
  QueryRow result =
      RowOf(params.shape, piece.sequence, kv_head, piece.first_row + Min(row, piece.rows - 1));
  if (piece.shared_queries != kNone) {
    result.query = params.work.shared_queries[piece.shared_queries + result.query.index];
  }
  return result;
}

QUIRE_PORTABLE QueryRow WideRowOf(const AttendParams& params, const Piece& piece, int32_t row) {
  return RowOf(params, piece, piece.kv_head, row);
}

// For `row`, counted as in RowOf. Every query of a group sees what the piece's `position` does.
QUIRE_PORTABLE KeyRange VisibleKeys(const AttendParams& params, const Piece& piece, int32_t row) {
  const int32_t index = params.shape.group.Divide(piece.first_row + Min(row, piece.rows - 1));
  const int32_t query = Clamp(index, 0, piece.sequence.q_len - 1);
  return VisibleKeys(params.mask, piece.sequence, query, query, KeysOf(piece));
}

QUIRE_PORTABLE char* AddressOf(const RowTensor& tensor, const QueryRow& row) {
  const int32_t token = tensor.sequence_stride == 0 ? row.query.token : row.query.index;
  return tensor.data +
         Opaque(Times(row.query.sequence, tensor.sequence_stride) +
                Times(token, tensor.token_stride) + Times(row.head, tensor.head_stride));
}

}  // namespace quire::cuda
