#include "python/native/rows.h"

#include <string>

namespace quire::python {

Tokens TokensOf(const quire_batch& batch) {
  return {.count = batch.num_tokens,
          .sequences = batch.q_offsets.data == nullptr ? batch.num_sequences : 0,
          .allow_padding = batch.q_offsets.data != nullptr};
}

quire_rows ToRows(const Tensor& tensor, const Tokens& tokens, Type type, int64_t heads,
                  int64_t dim) {
  RequireType(tensor, {type});
  const int head_axis = tensor.rank - (dim != 0 ? 2 : 1);
  const bool flat = head_axis == 1 && (tokens.allow_padding ? tensor.shape[0] >= tokens.count
                                                            : tensor.shape[0] == tokens.count);
  const bool batched = head_axis == 2 && tokens.sequences != 0 &&
                       tensor.shape[0] == tokens.sequences &&
                       tensor.shape[0] * tensor.shape[1] == tokens.count;
  if (!(flat || batched) || tensor.shape.at(head_axis) != heads ||
      (dim != 0 && tensor.last_size() != dim)) {
    Refuse(ShapeOf{&tensor}, ", but must hold ", tokens.count, " tokens of ", heads, " heads",
           dim != 0 ? " of " + std::to_string(dim) + " values" : "",
           tokens.sequences != 0 ? ", with or without a first axis for the sequences" : "");
  }
  if (dim != 0) RequireContiguousLastAxis(tensor);
  quire_rows rows = {.data = tensor.data,
                     .token_stride = tensor.strides.at(head_axis - 1),
                     .head_stride = tensor.strides.at(head_axis)};
  if (flat) return rows;
  // Kernels have fast paths for evenly spaced tokens, so a sequence stride is the last resort.
  if (tensor.shape[1] == 1) {
    rows.token_stride = tensor.strides[0];
  } else if (tensor.strides[0] != tensor.shape[1] * tensor.strides[1]) {
    if (tensor.strides[0] == 0) Refuse(tensor.name, " has stride 0 on its first axis; copy it");
    rows.sequence_stride = tensor.strides[0];
  }
  return rows;
}

quire_rows ToOutputRows(const Tensor* tensor, const Tokens& tokens, Type type, int64_t heads,
                        int64_t dim) {
  if (tensor == nullptr) return {};
  RequireWritable(*tensor);
  return ToRows(*tensor, tokens, type, heads, dim);
}

}  // namespace quire::python
