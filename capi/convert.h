// The C structs as the types of quire/types.h. Each conversion reads a caller's struct as
// structs.h says and fills in the defaults; the backend checks the values.

#pragma once

#include "absl/status/statusor.h"
#include "quire.h"
#include "quire/types.h"

namespace quire::capi {

absl::StatusOr<AttentionConfig> ToConfig(const quire_config* given);
absl::StatusOr<BatchLimits> ToLimits(const quire_limits* given);
absl::StatusOr<Batch> ToBatch(const quire_batch* given);
absl::StatusOr<AttendArgs> ToAttendArgs(const quire_attend_args* given, const quire_kv* kv);
absl::StatusOr<TopKeysArgs> ToTopKeysArgs(const quire_top_keys_args* given, const quire_kv* kv);
absl::StatusOr<WriteKvArgs> ToWriteArgs(const quire_config* config, const quire_write_args* given,
                                        const quire_kv* kv);
absl::StatusOr<CopyPagesArgs> ToCopyArgs(const quire_config* config, const quire_copy_args* given,
                                         const quire_kv* kv);
absl::StatusOr<MergeArgs> ToMergeArgs(const quire_merge_args* given);

// Zero stands for the default throughout the C interface.
template <typename Number>
Number OrDefault(Number value, Number fallback) {
  return value != 0 ? value : fallback;
}

}  // namespace quire::capi
