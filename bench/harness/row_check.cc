#include "bench/harness/row_check.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <random>
#include <thread>

#include "backend/numeric.h"
#include "backend/reference/exact_row.h"

namespace quire {
namespace {

Verdict Worse(Verdict a, Verdict b) { return {std::max(a.error, b.error), a.ok && b.ok}; }

}  // namespace

RowCheck::RowCheck(const StagedCase& staged) : staged_(staged) {
  const std::vector<int32_t>& q_lens = staged.workload().q_lens;
  const std::vector<int32_t>& offsets = staged.layout().q_offsets;
  const int heads = staged.workload().config.query_heads;
  std::mt19937 random(offsets.back());
  rows_.push_back({});
  rows_.push_back({static_cast<int>(q_lens.size()) - 1, q_lens.back() - 1, heads - 1});
  while (rows_.size() < kRows) {
    // By sequence and by token in turn: a mixed step's decodes are most of its sequences, and its
    // prompts most of its tokens.
    const int32_t token = random() % offsets.back();
    const int sequence = rows_.size() % 2 == 0
                             ? static_cast<int>(random() % q_lens.size())
                             : std::ranges::upper_bound(offsets, token) - offsets.begin() - 1;
    rows_.push_back({sequence, static_cast<int>(random() % q_lens[sequence]),
                     static_cast<int>(random() % heads)});
  }
}

absl::Status RowCheck::Compare(Device& device, Stream stream) {
  const AttentionConfig& config = staged_.workload().config;
  const size_t row_bytes = size_t{1} * config.value_dim * SizeOf(config.query_type);
  std::vector<std::byte> outputs(kRows * row_bytes);
  absl::Status status;
  for (int i = 0; i < kRows; ++i) {
    const int64_t token = staged_.layout().q_offsets[rows_[i].sequence] + rows_[i].query;
    const int64_t index = token * config.query_heads + rows_[i].head;
    status.Update(device.Copy(&outputs[i * row_bytes], staged_.output() + index * row_bytes,
                              row_bytes, stream));
  }
  status.Update(device.Synchronize(stream));
  if (!status.ok()) return status;

  std::atomic<int> next = 0;
  const auto work = [&] {
    for (int i = next++; i < kRows; i = next++) {
      Judge(rows_[i], {&outputs[i * row_bytes], row_bytes});
    }
  };
  const unsigned threads = std::clamp<unsigned>(std::thread::hardware_concurrency(), 1, kRows / 2);
  std::vector<std::jthread> workers(threads);
  for (std::jthread& worker : workers) worker = std::jthread(work);
  return absl::OkStatus();
}

void RowCheck::Judge(Row& row, std::span<const std::byte> output) const {
  if (std::ranges::equal(row.judged, output)) return;
  row.judged.assign(output.begin(), output.end());

  const Workload& workload = staged_.workload();
  const AttentionConfig& config = workload.config;
  const int kv_head = row.head / (config.query_heads / config.kv_heads);
  const KeySpan visible = VisibleKeys(workload, row.sequence, row.query);
  std::vector<const float*> keys;
  std::vector<const float*> values;
  for (int64_t position = visible.begin; position < visible.end; ++position) {
    keys.push_back(staged_.Key(row.sequence, position, kv_head));
    values.push_back(staged_.Value(row.sequence, position, kv_head));
  }
  const int64_t token = staged_.layout().q_offsets[row.sequence] + row.query;
  RowProblem problem = {
      .query = {staged_.Query(token, row.head), static_cast<size_t>(config.key_dim)},
      .keys = keys,
      .values = values,
      .value_dim = config.value_dim,
      .scale = staged_.scale(),
      .soft_cap = workload.soft_cap};
  if (workload.sinks) problem.sink = staged_.Sink(row.head);

  std::vector<float> widened(config.value_dim);
  LoadElements(config.query_type, output.data(), widened);
  const RowVerdict verdict = JudgeRow(problem, config.query_type, widened);
  double largest = 0;
  for (const double value : verdict.exact.output) largest = std::max(largest, std::abs(value));
  row.verdict = Worse(row.verdict, {verdict.error / (largest > 0 ? largest : 1), verdict.ok()});
}

Verdict RowCheck::verdict() const {
  Verdict worst;
  for (const Row& row : rows_) worst = Worse(worst, row.verdict);
  return worst;
}

}  // namespace quire
