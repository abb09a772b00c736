#include "tests/kernels/cuda/host_plan.h"

#include <algorithm>
#include <cstring>
#include <numeric>
#include <utility>

#include "backend/cuda/arguments.h"
#include "backend/cuda/workspace.h"
#include "kernels/cuda/planner/planner.h"

namespace quire {
namespace {

// Visits backwards, since nothing may rely on the order.
struct HostBlock {
  template <typename Visit>
  void ForEach(int32_t count, Visit visit) const {
    while (count-- > 0) visit(count);
  }

  template <typename Value>
  auto Sum(int32_t count, Value value) const {
    return Scan(count, value, [](int32_t, const auto&) {});
  }

  template <typename Value, typename Store>
  auto Scan(int32_t count, Value value, Store store) const {
    decltype(value(0)) total = {};
    for (int32_t i = 0; i < count; ++i) store(i, std::exchange(total, total + value(i)));
    return total;
  }

  static int32_t Add(int32_t* target, int32_t value) {
    return std::exchange(*target, *target + value);
  }
  static int32_t Lower(int32_t* target, int32_t value) {
    return std::exchange(*target, int32_t{std::min(*target, value)});
  }
  static int32_t Raise(int32_t* target, int32_t value) {
    return std::exchange(*target, int32_t{std::max(*target, value)});
  }
  static int32_t CompareAndSwap(int32_t* target, int32_t expected, int32_t value) {
    return *target == expected ? std::exchange(*target, value) : *target;
  }
};

}  // namespace

HostPlan::HostPlan(const PlannedStep& step) {
  const AttentionConfig& config = step.config;
  const auto sequences = static_cast<int32_t>(step.q_lens.size());
  std::vector<int32_t> q_offsets(sequences + 1);
  std::partial_sum(step.q_lens.begin(), step.q_lens.end(), q_offsets.begin() + 1);
  const BatchLimits limits = {.max_sequences = sequences,
                              .max_tokens = std::max(q_offsets.back(), 1),
                              .max_query_len = std::max(std::ranges::max(step.q_lens), 1),
                              .max_kv_len = std::max(std::ranges::max(step.kv_lens), 1)};
  const int32_t width = cuda::CeilDiv(limits.max_kv_len, config.page_size);
  std::vector<int32_t> table(static_cast<size_t>(sequences) * width);
  for (int32_t i = 0; i < std::ssize(table); ++i) {
    table[i] = i % width < step.shared_prefix / config.page_size ? i % width : i;
  }

  const KernelSelection selection = SelectKernels(config, limits, step.gpu).value();
  const size_t bytes = LayOutWorkspace(config, limits, selection, nullptr)->bytes;
  workspace_.resize(cuda::CeilDiv(bytes, sizeof workspace_[0]));
  std::memset(workspace_.data(), 0xFF, bytes);
  params_ = LayOutWorkspace(config, limits, selection, workspace_.data())->planner;
  const char* end = reinterpret_cast<char*>(workspace_.data()) + bytes;
  partial_rows_ =
      (reinterpret_cast<const float*>(end) - params_.work.partial_outputs) / config.value_dim;

  params_.batch = ViewOf(config, limits,
                         {.num_sequences = sequences,
                          .num_tokens = q_offsets.back(),
                          .q_offsets = q_offsets.data(),
                          .kv_lens = step.kv_lens.data(),
                          .pages = {.entries = table.data(), .row_stride = width, .width = width}});
  params_.mask = MaskOf(config, {});
  params_.overlaps = step.gpu.Has(cuda::kEarlyLaunch);
  params_.forced_parts = step.forced_parts;
  HostBlock block;
  cuda::PlannerScratch scratch = {};
  std::vector<cuda::Entry> entries(sequences);
  cuda::ClearScratch(block, scratch);
  cuda::PlanStep(params_, block, scratch, entries.data());
}

std::vector<std::vector<cuda::Piece>> HostPlan::Spans() const {
  std::vector<std::vector<cuda::Piece>> spans;
  const cuda::Piece* pieces = params_.work.narrow_pieces;
  for (int32_t block = 0; block < params_.narrow.spans; ++block) {
    const cuda::Piece& first = pieces[block];
    std::vector<cuda::Piece> span(pieces + first.next, pieces + first.next + first.more);
    if (first.rows > 0) span.insert(span.begin(), first);
    if (!span.empty()) spans.push_back(std::move(span));
  }
  return spans;
}

std::vector<cuda::Piece> HostPlan::WidePieces() const {
  return {params_.work.wide_pieces, params_.work.wide_pieces + counts().wide_pieces};
}

std::vector<cuda::MergeTask> HostPlan::MergeTasks() const {
  return {params_.work.merge_tasks, params_.work.merge_tasks + counts().merge_tasks};
}

}  // namespace quire
