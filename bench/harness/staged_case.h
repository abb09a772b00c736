// A case's inputs on the device, as the arguments of Schedule, and of Attend or TopKeys.

#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "absl/status/status.h"
#include "backend/kv_format.h"
#include "bench/harness/case_layout.h"
#include "bench/harness/normal_data.h"
#include "bench/harness/sparse_inputs.h"
#include "bench/harness/workload.h"
#include "quire/device.h"

namespace quire {

// An indexer's query_type is only that of new keys.
constexpr DType QueryTypeOf(const AttentionConfig& config) {
  return IsIndex(config) ? DType::kFloat8E4M3 : config.query_type;
}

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
  TopKeysArgs IndexArgs(int copy) const;
  std::byte* output() const { return At<std::byte>(output_); }
  size_t output_bytes() const { return output_.bytes; }

  // What the inputs mean, on the host. Keys and values are those of the last copy of the cache,
  // after any append.
  const float* Query(int64_t token, int head) const;
  const float* Key(int sequence, int64_t position, int kv_head) const;
  const float* Value(int sequence, int64_t position, int kv_head) const;
  std::span<const int32_t> Entries(int64_t token) const;  // Empty without a selection.
  float Weight(int64_t token, int head) const;            // Of an indexer.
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
  void MakeSparseInputs();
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
  // Each is made by Upload, if the case has it.
  std::optional<PackedPages> packed_;
  std::vector<int32_t> entries_, first_keys_, last_keys_;
  std::vector<float> weights_;

  size_t bytes_ = 0;
  std::byte* memory_ = nullptr;
  Region cache_, query_, output_, new_keys_, new_values_, workspace_;
  Region q_offsets_, kv_offsets_, kv_lens_, table_, device_sinks_, fp8_scale_;
  Region device_entries_, device_first_keys_, device_last_keys_, device_weights_;
};

}  // namespace quire
