// A benchmark case: one batch of one attention shape. docs/cli.md describes the file format.

#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "quire/types.h"

namespace quire {

struct Workload {
  std::string name;
  std::string suite;
  std::string baseline;  // Optional: the case that this one varies, for reports.
  AttentionConfig config;
  std::vector<int32_t> q_lens;  // One for each sequence, as is kv_lens.
  std::vector<int32_t> kv_lens;
  int32_t shared_prefix = 0;  // Every sequence's first so many tokens are the same pages.
  float soft_cap = 0;
  bool sinks = false;
  bool append = false;  // The call also writes each sequence's last q_len keys and values.

  friend bool operator==(const Workload&, const Workload&) = default;
};

// InvalidArgument, naming the field, unless the harness can lay the case out. Whether a backend
// computes it is for that backend to say. The functions below require a valid workload.
absl::Status ValidateWorkload(const Workload& workload);

// The positions begin ..< end, which is empty if they are equal.
struct KeySpan {
  int64_t begin = 0;
  int64_t end = 0;
};
KeySpan VisibleKeys(const Workload& workload, int sequence, int query);

int64_t QueryTokens(const Workload& workload);

// The least work that any implementation must do: the bytes of cache that some query sees, with a
// shared prefix counted once; those plus Q and the output; two FLOPs per unmasked multiplication.
double CacheBytesRead(const Workload& workload);
double BytesMoved(const Workload& workload);
double Flops(const Workload& workload);

// Reads a JSON array of valid cases with distinct names. An error names the case and the field.
absl::StatusOr<std::vector<Workload>> ParseWorkloads(std::string_view text);

}  // namespace quire
