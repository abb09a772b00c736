// Turns a layer's arrays into the structs of quire.h. Those hold only pointers and strides, so
// every dtype and shape is checked here, as is that what the call writes overlaps no other array.
// A fault throws an Error that names the argument.

#pragma once

#include "python/native/arguments.h"
#include "quire.h"

namespace quire::python {

// The config that the arrays of each call without a plan imply.
quire_config InferAttentionConfig(const Arguments& arguments);
quire_config InferTopKeysConfig(const Arguments& arguments);
quire_config InferWriteConfig(const Arguments& arguments);
quire_config InferCopyConfig(const Arguments& arguments);

// `batch` gives the numbers of sequences and tokens, and says whether there are q_offsets.
quire_attend_args ToAttendArgs(const Arguments& arguments, const quire_config& config,
                               const quire_batch& batch);

quire_write_args ToWriteArgs(const Arguments& arguments, const quire_config& config);
quire_copy_args ToCopyArgs(const Arguments& arguments);
quire_merge_args ToMergeArgs(const Arguments& arguments);

}  // namespace quire::python
