// The argument checks that all backends share. Each failure is InvalidArgument and names the field.
//
// A backend from CreateBackend runs these before its implementation, which may therefore rely on:
//   - every check below but ValidateBatch, and its own Supports, having passed;
//   - no argument needing a feature that it has not declared;
//   - limits of at least 1, with max_query_len <= max_tokens;
//   - an aligned workspace of at least its WorkspaceBytes;
//   - Schedule having succeeded before Attend or TopKeys, and AttendArgs::scale being set;
//   - a plan for an index cache having a k of at least 1 and getting TopKeys, and no other doing
//   so;
//   - never being called for zero sequences, tokens or pages;
//   - on a host device, ValidateBatch having passed too.
//
// Only ValidateBatch reads what the arguments point to, or allocates when it succeeds.

#pragma once

#include <cstdint>

#include "absl/status/status.h"
#include "quire/device.h"
#include "quire/types.h"

namespace quire {

absl::Status ValidateConfig(const AttentionConfig& config);
absl::Status ValidateLimits(const BatchLimits& limits);

// The batch's counts, and that it has the arrays which its table form reads.
// REQUIRES: `config` and `limits` are valid.
absl::Status ValidateBatchShape(const AttentionConfig& config, const BatchLimits& limits,
                                const Batch& batch);

// ValidateBatchShape, and then the values in the batch's arrays: offsets, lengths, key ranges, and
// every page that a query can see, against a cache of `num_pages`. Unless `device` is the host,
// this copies the arrays on `stream` and waits for it, so it cannot be captured in a graph.
absl::Status ValidateBatch(Device& device, const AttentionConfig& config, const BatchLimits& limits,
                           const Batch& batch, int64_t num_pages, Stream stream);

// REQUIRES: `config` and the shape of `batch` are valid.
absl::Status ValidateAttendArgs(const AttentionConfig& config, const Batch& batch,
                                const AttendArgs& args);
absl::Status ValidateTopKeysArgs(const AttentionConfig& config, const Batch& batch,
                                 const TopKeysArgs& args);

// That `device` can access each tensor of `args`. This asks the driver about every pointer, so a
// plan runs it only until its first Attend or TopKeys succeeds.
absl::Status ValidateAddresses(const Device& device, const AttendArgs& args);
absl::Status ValidateAddresses(const Device& device, const TopKeysArgs& args);

absl::Status ValidateWriteKvArgs(const WriteKvArgs& args);
absl::Status ValidateCopyPagesArgs(const CopyPagesArgs& args);
absl::Status ValidateMergeArgs(const MergeArgs& args);

}  // namespace quire
