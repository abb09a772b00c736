#include "backend/conformance/batch_trial.h"

#include <algorithm>
#include <utility>
#include <vector>

#include "backend/conformance/key_ranges.h"

namespace quire::conformance {

BatchTrial::BatchTrial(Scenario scenario, DeviceMemory& memory)
    : scenario_(std::move(scenario)),
      memory_(&memory),
      tokens_(scenario_),
      paging_(scenario_),
      pool_(scenario_, paging_.pool_pages()) {
  UploadBatch();
}

void BatchTrial::UploadBatch() {
  std::vector<int64_t> q_lens;
  std::vector<int64_t> kv_lens;
  std::vector<int64_t> kv_starts;
  std::vector<int64_t> total_lens;
  for (int s = 0; s < scenario_.size(); ++s) {
    q_lens.push_back(scenario_.sequences[s].q_len);
    kv_lens.push_back(std::ssize(scenario_.HeldPositions(s)) - scenario_.kv_len_offset);
    kv_starts.push_back(scenario_.sequences[s].kv_start);
    total_lens.push_back(scenario_.sequences[s].kv_len);
  }
  const auto upload_if = [&](bool wanted, const std::vector<int64_t>& values) {
    return wanted ? memory_->UploadIndices(values, scenario_.int64_indices) : IndexArray();
  };
  const QueryIndex index = scenario_.query_index;
  batch_.num_sequences = scenario_.size();
  batch_.num_tokens = static_cast<int32_t>(tokens_.count);
  batch_.q_offsets =
      upload_if(index == QueryIndex::kOffsets || index == QueryIndex::kBoth, tokens_.offsets);
  batch_.q_lens = upload_if(index == QueryIndex::kLengths || index == QueryIndex::kBoth, q_lens);
  batch_.kv_lens = upload_if(!scenario_.omit_kv_lens && !scenario_.config.selection.slots, kv_lens);
  batch_.kv_len_offset = scenario_.kv_len_offset;
  batch_.kv_starts = upload_if(std::ranges::max(kv_starts) > 0, kv_starts);
  batch_.shard = scenario_.shard;
  batch_.shard.total_lens = upload_if(scenario_.shard.world_size > 1, total_lens);
  if (scenario_.has_ranges()) UploadKeyRanges();
  limits_ = scenario_.limits.value_or(BatchLimits{
      .max_sequences = batch_.num_sequences,
      .max_tokens = batch_.num_tokens,
      .max_query_len = scenario_.LongestQuery(),
      .max_kv_len = static_cast<int32_t>(std::ranges::max(kv_lens) + scenario_.kv_len_offset)});
}

void BatchTrial::UploadKeyRanges() {
  // Padding rows have bounds that decrease.
  std::vector<int64_t> firsts(tokens_.count);
  for (int64_t row = 0; row < tokens_.count; ++row) firsts[row] = 1000 - (row * 777);
  std::vector<int64_t> lasts = firsts;
  ForEachRow(scenario_, 1, [&](int s, int token, int /*head*/) {
    const Bounds range = GivenRange(scenario_, s, token);
    firsts[tokens_.offsets[s] + token] = range.first;
    lasts[tokens_.offsets[s] + token] = range.last;
  });
  batch_.key_ranges.first = memory_->UploadIndices(firsts, scenario_.int64_indices);
  batch_.key_ranges.last = memory_->UploadIndices(lasts, scenario_.int64_indices);
}

absl::Status BatchTrial::Explain(const absl::Status& status, const Plan* plan) const {
  if (status.ok() || IsSkip(status) || absl::IsUnimplemented(status)) return status;
  return {status.code(),
          absl::StrFormat("%s\nkernels: %s\n%s", scenario_.ToString(),
                          plan == nullptr ? "none yet" : plan->Describe(), status.message())};
}

}  // namespace quire::conformance
