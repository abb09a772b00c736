// From the number of a sparse piece to its rows and its share of the lists. No two tokens have the
// same keys, so a piece has the heads of one.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/mask.h"
#include "kernels/cuda/sparse/params.h"

namespace quire::cuda {

QUIRE_PORTABLE Token TokenAt(const SparseParams& sparse, int32_t token) {
  if (sparse.tokens != nullptr) return sparse.tokens[token];
  const int32_t s = sparse.even_tokens.Divide(token);
  const int32_t q_len = sparse.even_tokens.value();
  return {.sequence = {.index = s, .first_token = s * q_len, .q_len = q_len}};
}

// Its keys are those that the token's mask allows. It has no rows if the token is padding.
struct SparsePiece : Piece {
  int32_t part;
};

// Each part has a partial row for every token and head.
QUIRE_PORTABLE PartList SparseParts(const AttendParams& params, const SparseParams& sparse,
                                    int32_t token, int32_t head) {
  const int32_t heads = params.shape.kv_heads * params.shape.group.value();
  return {sparse.split.parts.value(), (token * heads) + head, params.batch.tokens * heads};
}

QUIRE_PORTABLE SparsePiece SparsePieceAt(const AttendParams& params, const SparseParams& sparse,
                                         int32_t number) {
  const SparseSplit& split = sparse.split;
  const int32_t whole = split.parts.Divide(number);
  const int32_t part = number - (whole * split.parts.value());
  const int32_t token_head = split.row_tiles.Divide(whole);
  const int32_t first_head = (whole - (token_head * split.row_tiles.value())) * split.tile_rows;
  const int32_t token = sparse.kv_heads.Divide(token_head);
  const int32_t kv_head = token_head - (token * params.shape.kv_heads);
  const int32_t group = params.shape.group.value();
  const auto [sequence, keys] = TokenAt(sparse, token);
  const PartList parts = SparseParts(params, sparse, token, (kv_head * group) + first_head);
  return {{.sequence = sequence,
           .kv_head = kv_head,
           .first_row = ((token - sequence.first_token) * group) + first_head,
           .rows = sequence.q_len > 0 ? Min(split.tile_rows, group - first_head) : 0,
           .key_begin = keys.begin,
           .key_end = keys.end,
           .partial_row = parts.count > 1 ? parts[part] : kNone,
           .shared_queries = kNone},
          part};
}

// The places in one list that a piece takes. The lists' tiles are laid end to end and dealt evenly.
template <int kKeys>
QUIRE_PORTABLE KeyRange ShareOf(const SparseParams& sparse, const SparsePiece& piece, int list) {
  const KeyList& main = sparse.lists[0];
  const int32_t length =
      main.entries.data != nullptr ? main.length : piece.key_end - piece.key_begin;
  const int32_t main_tiles = CeilDiv(length, kKeys);
  const int32_t each =
      sparse.split.parts.DivideUp(main_tiles + CeilDiv(sparse.lists[1].length, kKeys));
  const int32_t first = (piece.part * each) - (list == 0 ? 0 : main_tiles);
  return Intersect({first * kKeys, (first + each) * kKeys},
                   {0, list == 0 ? length : sparse.lists[1].length});
}

}  // namespace quire::cuda
