#include "bench/harness/row_check.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstring>
#include <limits>
#include <numeric>
#include <random>
#include <thread>

#include "backend/numeric.h"
#include "backend/reference/exact_row.h"

namespace quire {
namespace {

// Of the largest sum of a score's magnitudes. Hopper's FP8 products keep fewer bits than fp32.
constexpr double kScoreRounding = 1.0 / 1024;
constexpr double kInfinity = std::numeric_limits<double>::infinity();

Verdict Worse(Verdict a, Verdict b) { return {std::max(a.error, b.error), a.ok && b.ok}; }

}  // namespace

RowCheck::RowCheck(const StagedCase& staged) : staged_(staged) {
  const std::vector<int32_t>& q_lens = staged.workload().q_lens;
  const std::vector<int32_t>& offsets = staged.layout().q_offsets;
  const int heads = staged.workload().config.query_heads;
  std::mt19937 random(offsets.back());
  rows_.push_back({});
  rows_.push_back({static_cast<int>(q_lens.size()) - 1, q_lens.back() - 1, heads - 1});
  const size_t count = IsIndex(staged.workload().config) ? kIndexRows : kRows;
  while (rows_.size() < count) {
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
  const size_t row_bytes = IsIndex(config)
                               ? config.selection.max_entries * sizeof(int32_t)
                               : size_t{1} * config.value_dim * SizeOf(config.query_type);
  const int count = std::ssize(rows_);
  std::vector<std::byte> outputs(count * row_bytes);
  absl::Status status;
  for (int i = 0; i < count; ++i) {
    const int64_t token = staged_.layout().q_offsets[rows_[i].sequence] + rows_[i].query;
    const int64_t index = IsIndex(config) ? token : token * config.query_heads + rows_[i].head;
    status.Update(device.Copy(&outputs[i * row_bytes], staged_.output() + index * row_bytes,
                              row_bytes, stream));
  }
  status.Update(device.Synchronize(stream));
  if (!status.ok()) return status;

  std::atomic<int> next = 0;
  const auto work = [&] {
    for (int i = next++; i < count; i = next++) {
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
  const bool index = IsIndex(staged_.workload().config);
  row.verdict = Worse(row.verdict, index ? JudgeTopKeys(row, output) : JudgeAttention(row, output));
}

Verdict RowCheck::JudgeAttention(const Row& row, std::span<const std::byte> output) const {
  const Workload& workload = staged_.workload();
  const AttentionConfig& config = workload.config;
  const int kv_head = row.head / (config.query_heads / config.kv_heads);
  const KeySpan visible = VisibleKeys(workload, row.sequence, row.query);
  std::vector<const float*> keys;
  std::vector<const float*> values;
  const auto add = [&](int64_t begin, int64_t end) {
    end = std::min(end, visible.end);
    for (int64_t position = std::max(begin, visible.begin); position < end; ++position) {
      keys.push_back(staged_.Key(row.sequence, position, kv_head));
      values.push_back(staged_.Value(row.sequence, position, kv_head));
    }
  };
  const int64_t token = staged_.layout().q_offsets[row.sequence] + row.query;
  if (config.selection.max_entries == 0) add(visible.begin, visible.end);
  for (const int64_t entry : staged_.Entries(token)) {
    add(entry * config.selection.span, (entry + 1) * config.selection.span);
  }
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
  return {verdict.error / (largest > 0 ? largest : 1), verdict.ok()};
}

// The error is how far a key that was left out scores above one that was chosen.
Verdict RowCheck::JudgeTopKeys(const Row& row, std::span<const std::byte> output) const {
  const AttentionConfig& config = staged_.workload().config;
  const KeySpan visible = VisibleKeys(staged_.workload(), row.sequence, row.query);
  const int64_t token = staged_.layout().q_offsets[row.sequence] + row.query;
  std::vector<int32_t> entries(config.selection.max_entries);
  std::memcpy(entries.data(), output.data(), output.size());

  const int64_t expected = std::min<int64_t>(std::ssize(entries), visible.end - visible.begin);
  int64_t chosen = 0;
  double worst_chosen = kInfinity;
  double best_left = -kInfinity;
  double largest = 0;
  for (int64_t position = visible.begin; position < visible.end; ++position) {
    const float* key = staged_.Key(row.sequence, position, 0);
    double score = 0;
    double magnitude = 0;
    for (int head = 0; head < config.query_heads; ++head) {
      const double dot =
          std::transform_reduce(key, key + config.key_dim, staged_.Query(token, head), 0.0);
      score += staged_.Weight(token, head) * std::max(dot, 0.0);
      magnitude += std::abs(staged_.Weight(token, head) * dot);
    }
    largest = std::max(largest, magnitude);
    if (chosen < expected && entries[chosen] == position) {
      worst_chosen = std::min(worst_chosen, score);
      ++chosen;
    } else {
      best_left = std::max(best_left, score);
    }
  }
  const bool padded = std::all_of(entries.begin() + chosen, entries.end(),
                                  [](int32_t entry) { return entry == -1; });
  if (chosen < expected || !padded) return {kInfinity, false};
  const double error = best_left > worst_chosen ? (best_left - worst_chosen) / largest : 0;
  return {error, error <= kScoreRounding};
}

Verdict RowCheck::verdict() const {
  Verdict worst;
  for (const Row& row : rows_) worst = Worse(worst, row.verdict);
  return worst;
}

}  // namespace quire
