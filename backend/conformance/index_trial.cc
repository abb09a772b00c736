#include "backend/conformance/index_trial.h"

#include <cstring>
#include <span>
#include <string>
#include <utility>

#include "backend/conformance/trial.h"
#include "util/status_macros.h"

namespace quire::conformance {
namespace {

// The usual poison is -1, which a result holds too. As an entry this is -286331154.
constexpr std::byte kUnwritten{0xEE};

}  // namespace

IndexTrial::IndexTrial(Scenario scenario, DeviceMemory& memory)
    : BatchTrial(std::move(scenario), memory),
      contents_(scenario_),
      entries_(tokens_, scenario_.row_layout, kIndexType, 1,
               scenario_.config.selection.max_entries) {
  UploadCache();
  UploadQueries();
  entries_.UsePoison(kUnwritten);
  args_.entries = entries_.Upload<int32_t>(memory);
}

void IndexTrial::UploadCache() {
  for (int s = 0; s < scenario_.size(); ++s) {
    const Sequence& sequence = scenario_.sequences[s];
    for (int position = sequence.kv_start; position < sequence.kv_len; ++position) {
      const int64_t slot = paging_.Slot(s, position);
      if (slot == Paging::kAbsent) continue;
      const std::span<const uint8_t> key = contents_.Key(s, position);
      const float scale = contents_.Scale(s, position);
      std::memcpy(pool_.Key(slot, 0), key.data(), key.size());
      std::memcpy(pool_.Scales(slot), &scale, sizeof(scale));
    }
  }
  args_.cache = pool_.Upload(*memory_);
  batch_.pages = paging_.Upload(pool_, args_.cache, *memory_);
}

void IndexTrial::UploadQueries() {
  const AttentionConfig& config = scenario_.config;
  const RowLayout layout = scenario_.row_layout;
  RowTensor query(tokens_, layout, DType::kFloat8E4M3, config.query_heads, config.key_dim);
  RowTensor weights(tokens_, layout, DType::kFloat32, config.query_heads, 1);
  ForEachRow(scenario_, config.query_heads, [&](int s, int token, int head) {
    const float weight = contents_.Weight(s, token, head);
    query.Store(s, token, head, contents_.Query(s, token, head));
    weights.Store(s, token, head, {&weight, 1});
  });
  args_.query = query.Upload<const void>(*memory_);
  args_.weights = weights.Upload<const float>(*memory_);
}

absl::StatusOr<IndexResults> IndexTrial::TakeResults() {
  entries_.Download(*memory_);
  entries_.PoisonOnDevice(*memory_);
  QUIRE_RETURN_IF_ERROR(memory_->Finish());
  const size_t k = scenario_.config.selection.max_entries;
  IndexResults results(scenario_.size());
  ForEachRow(scenario_, 1, [&](int s, int token, int head) {
    results[s].resize(results[s].size() + k);
    entries_.TakeIndices(s, token, head, std::span(results[s]).last(k));
  });
  if (!entries_.HoldsOnlyPoison())
    return Failure("entries was written outside the sequences' rows");
  return results;
}

absl::StatusOr<IndexResults> IndexTrial::Verify() {
  QUIRE_ASSIGN_OR_RETURN(IndexResults results, TakeResults());
  const size_t k = scenario_.config.selection.max_entries;
  int tokens = 0;
  int wrong = 0;
  std::string first;
  ForEachRow(scenario_, 1, [&](int s, int token, int /*head*/) {
    const std::string fault =
        contents_.Check(s, token, std::span(results[s]).subspan(token * k, k));
    ++tokens;
    if (fault.empty() || wrong++ > 0) return;
    first = absl::StrFormat("sequence %d (%d:%d) token %d, %s", s, scenario_.sequences[s].q_len,
                            scenario_.sequences[s].kv_len, token, fault);
  });
  if (wrong > 0) return Failure("%d of %d tokens are wrong. First: %s", wrong, tokens, first);
  return results;
}

absl::StatusOr<IndexResults> RunTopKeys(Harness& harness, const Scenario& scenario) {
  DeviceMemory memory(harness);
  IndexTrial trial(scenario, memory);
  QUIRE_ASSIGN_OR_RETURN(const GuardedPlan plan, GuardedPlan::Prepare(harness, trial, memory));
  const auto run_twice = [&]() -> absl::StatusOr<IndexResults> {
    QUIRE_RETURN_IF_ERROR(plan.ScheduleAndAttend(trial.batch(), trial.args(), harness.stream()));
    QUIRE_ASSIGN_OR_RETURN(IndexResults results, trial.Verify());
    QUIRE_RETURN_IF_ERROR(plan.NextLayer(trial.batch(), trial.args(), harness.stream()));
    QUIRE_ASSIGN_OR_RETURN(const IndexResults again, trial.TakeResults());
    if (again != results) return Failure("the first TopKeys is right, but a second differs");
    QUIRE_RETURN_IF_ERROR(plan.CheckGuard(memory));
    return results;
  };
  absl::StatusOr<IndexResults> results = run_twice();
  QUIRE_RETURN_IF_ERROR(trial.Explain(results.status(), plan.plan.get()));
  return results;
}

}  // namespace quire::conformance
