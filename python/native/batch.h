// Turns a step's lengths and page table into a quire_batch, checking their dtypes and shapes.

#pragma once

#include "python/native/arguments.h"
#include "quire.h"

namespace quire::python {

// The tightest limits that the host can know for a one-off attention.
quire_limits InferLimits(const Arguments& arguments, const quire_config& config,
                         const quire_batch& batch);

// The number of tokens is q's if q is among the arguments, and otherwise `num_tokens`.
quire_batch ToBatch(const Arguments& arguments, const quire_config& config);

}  // namespace quire::python
