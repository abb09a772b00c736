// A case's inputs on the device, as the arguments of Schedule and Attend.

#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "absl/status/status.h"
#include "backend/kv_format.h"
#include "bench/harness/case_layout.h"
#include "bench/harness/normal_data.h"
#include "bench/harness/workload.h"
#include "quire/device.h"

namespace quire {

// Borrows everything that it is given.
class StagedCase {
 public:
  // Plans the memory and touches none of it.
  StagedCase(const Workload& workload, const CaseLayout& layout, int copies, size_t workspace_bytes,
             const NormalData& query_data, const NormalData& cache_data);

  size_t bytes() const { return bytes_; }

  // Writes the inputs into `memory`, which has bytes(), and waits for that.
  // REQUIRES: the layout's pages have been shuffled.
  absl::Status Upload(std::byte* memory, Device& device, Stream stream);

  // The rest is for use after Upload.
  Workspace workspace() const { return {At<void>(workspace_), workspace_.bytes}; }
  Batch batch() const;
  AttendArgs Args(int copy) const;
  std::byte* output() const { return At<std::byte>(output_); }
  size_t output_bytes() const { return output_.bytes; }

  // What the inputs mean, on the host. Keys and values are those of the last copy of the cache,
  // after any append.
  const float* Query(int64_t token, int head) const;
  const float* Key(int sequence, int64_t position, int kv_head) const;
  const float* Value(int sequence, int64_t position, int kv_head) const;
  float Sink(int head) const { return sinks_[head]; }
  float scale() const;
  int last_copy() const { return copies_ - 1; }
  const Workload& workload() const { return workload_; }
  const CaseLayout& layout() const { return layout_; }

 private:
  struct Region {
    size_t offset = 0;
    size_t bytes = 0;
  };

  Region Reserve(size_t bytes);
  template <typename Element>
  Element* At(Region region) const {
    return reinterpret_cast<Element*>(memory_ + region.offset);
  }
  std::vector<const void*> PagePointers() const;
  // The token of the new keys and values that `position` holds, or a negative number.
  int64_t AppendedToken(int sequence, int64_t position) const;

  const Workload& workload_;
  const AttentionConfig& config_;
  const KvFormat format_;
  const CaseLayout& layout_;
  const int copies_;
  const NormalData& query_data_;
  const NormalData& cache_data_;
  std::vector<float> sinks_;
  std::vector<float> appended_;  // With `append`: query_data_ as the cache would store it.

  size_t bytes_ = 0;
  std::byte* memory_ = nullptr;
  Region cache_, query_, output_, new_keys_, new_values_, workspace_;
  Region q_offsets_, kv_offsets_, kv_lens_, table_, device_sinks_, fp8_scale_;
};

}  // namespace quire
