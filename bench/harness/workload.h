// A benchmark case: one batch of one attention shape. docs/cli.md describes the file format.

#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "quire/types.h"

namespace quire {

// A run of keys that lies in the same pages for all sequences s of equal s % groups.
struct PrefixLevel {
  int32_t tokens = 0;
  int32_t groups = 1;
  int32_t but = 0;  // The last so many sequences share nothing from this level on.

  friend bool operator==(const PrefixLevel&, const PrefixLevel&) = default;
};

struct Workload {
  std::string name;
  std::string suite;
  std::string baseline;  // Optional: the case that this one varies, for reports.
  AttentionConfig config;
  std::vector<int32_t> q_lens;  // One for each sequence, as is kv_lens.
  std::vector<int32_t> kv_lens;
  std::vector<PrefixLevel> prefix_levels;  // One behind the other, from position 0 on.
  float soft_cap = 0;
  bool sinks = false;
  bool append = false;      // The call also writes each sequence's last q_len keys and values.
  bool key_ranges = false;  // The batch states its mask again, as key ranges.
  bool one_call = false;    // Each call schedules for itself, through Plan::AttendOnce.
  // Timed as a layer of a model's step: with a cold L2, and with its share of the scheduling.
  bool as_step = false;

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

// A sequence's keys in order: a run for each level of prefix that it shares, and then its own.
struct KeyRun {
  KeySpan keys;
  std::pair<int, int> owner;  // Equal for runs that are the same pages: the level and the group.
};
std::vector<KeyRun> KeyRuns(const Workload& workload, int sequence);

// For each owner, the part of its run that some query sees, which may be empty.
std::map<std::pair<int, int>, KeySpan> KeysInUse(const Workload& workload);

int64_t QueryTokens(const Workload& workload);

// The least work that any implementation must do: the bytes of cache that some query sees, with a
// shared prefix counted once; those plus Q and the output; two FLOPs per unmasked multiplication.
// For a selection, the bytes are those that random lists name on average.
double CacheBytesRead(const Workload& workload);
double BytesMoved(const Workload& workload);
double Flops(const Workload& workload);

// Reads a JSON array of valid cases with distinct names. An error names the case and the field.
absl::StatusOr<std::vector<Workload>> ParseWorkloads(std::string_view text);

}  // namespace quire
