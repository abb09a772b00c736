// Turns an array with a row for each token and head into a quire_rows, checking its shape.

#pragma once

#include <cstdint>

#include "python/native/arguments.h"
#include "quire.h"

namespace quire::python {

// What the leading axes of a tensor of tokens must be.
struct Tokens {
  int64_t count = 0;
  // If not 0, [sequences, count / sequences] is allowed as well as [count].
  int64_t sequences = 0;
  bool allow_padding = false;
};

Tokens TokensOf(const quire_batch& batch);

// `dim` is 0 for an LSE, which has no such axis.
quire_rows ToRows(const Tensor& tensor, const Tokens& tokens, Type type, int64_t heads,
                  int64_t dim);
// The same for an array that the call writes, which may be absent.
quire_rows ToOutputRows(const Tensor* tensor, const Tokens& tokens, Type type, int64_t heads,
                        int64_t dim);

}  // namespace quire::python
