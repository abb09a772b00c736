// The inputs that only sparse cases have: a cache in a packed format, and lists of keys.

#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "bench/harness/normal_data.h"
#include "bench/harness/workload.h"
#include "quire/device.h"

namespace quire {

// An endless run of packed pages that repeats one block, as NormalData does for elements.
class PackedPages {
 public:
  // For copies of a cache of `num_pages`. REQUIRES: the config has a packed format.
  PackedPages(const AttentionConfig& config, int64_t num_pages, const NormalData& data);

  // The meaning of the key in `slot` of the run.
  const float* Key(int64_t slot) const { return &keys_[slot * key_dim_ % std::ssize(keys_)]; }

  // Writes the first `bytes` of the run to `destination`. This object must outlive the copy.
  absl::Status Fill(std::byte* destination, size_t bytes, Device& device, Stream stream) const;

 private:
  int64_t key_dim_;
  std::vector<std::byte> stored_;
  std::vector<float> keys_;
};

// [tokens, max_entries]: for each token, distinct entries up to its last visible key in a random
// order, and -1 once there are no more.
std::vector<int32_t> RandomEntries(const Workload& workload);

}  // namespace quire
