// Turns a layer's arrays into the structs of quire.h. Those hold only pointers and strides, so
// every dtype and shape is checked here, as is that what the call writes overlaps no other array.
// A fault throws an Error that names the argument.

#pragma once

#include "python/native/arguments.h"
#include "quire.h"

namespace quire::python {

// The config that the arrays of a one-off attention or of write_kv imply.
quire_config InferAttentionConfig(const Arguments& arguments);
quire_config InferWriteConfig(const Arguments& arguments);

// `batch` gives the numbers of sequences and tokens, and says whether there are q_offsets.
quire_attend_args ToAttendArgs(const Arguments& arguments, const quire_config& config,
                               const quire_batch& batch);

// The cache in `k_cache` and `v_cache` if those are given, else in `k` and `v`.
quire_kv ToKv(const Arguments& arguments, const quire_config& config, bool written);
// Only the FP8 scales.
quire_kv ToKvScales(const Arguments& arguments, const quire_config& config);

quire_write_args ToWriteArgs(const Arguments& arguments, const quire_config& config);
quire_merge_args ToMergeArgs(const Arguments& arguments);

}  // namespace quire::python
