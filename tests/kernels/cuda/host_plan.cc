#include "tests/kernels/cuda/host_plan.h"

#include <algorithm>
#include <cstddef>
#include <numeric>
#include <utility>

#include "backend/cuda/arguments.h"
#include "backend/cuda/workspace.h"
#include "gtest/gtest.h"
#include "kernels/cuda/planner/direct.h"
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
  template <typename T>
  static T Raise(T* target, T value) {
    return std::exchange(*target, T{std::max(*target, value)});
  }
};

struct HostLanes {
  const cuda::DirectModel& model;
  std::vector<cuda::Sequence> sequences;

  template <typename Value>
  uint32_t Sum(Value value) const {
    uint32_t sum = 0;
    for (const cuda::Sequence& sequence : sequences) sum += value(DirectTiles(model, sequence));
    return sum;
  }

  template <typename Value>
  int32_t Most(Value value) const {
    int32_t most = 0;
    for (const cuda::Sequence& each : sequences)
      most = std::max(most, value(DirectTiles(model, each)));
    return most;
  }

  template <typename Count>
  cuda::Owner Find(Count count, int32_t slot) const {
    int32_t before = 0;
    for (const cuda::Sequence& sequence : sequences) {
      const int32_t slots = count(DirectTiles(model, sequence));
      if (slot < before + slots) return {sequence, before, slots};
      before += slots;
    }
    return {};
  }
};

std::vector<int32_t> TableOf(const PlannedStep& step, int32_t width) {
  std::vector<int32_t> table(step.q_lens.size() * width);
  std::iota(table.begin(), table.end(), 0);
  for (int32_t s = 0; s < std::ssize(step.q_lens); ++s) {
    int32_t page = 0;
    for (const PrefixLevel& level : step.prefixes) {
      if (s < level.odd) break;
      const int32_t first = level.odd + ((s - level.odd) % level.groups);
      for (const int32_t end = std::min(page + (level.keys / step.config.page_size), width);
           page < end; ++page) {
        table[(s * width) + page] = table[(first * width) + page];
      }
    }
  }
  return table;
}

// Expects that an array of the workspace has not grown into the next.
template <typename T>
std::vector<T> Listed(const T* array, int32_t count, const void* next) {
  EXPECT_LE(static_cast<const void*>(array + count), next);
  return {array, array + count};
}

}  // namespace

HostPlan::HostPlan(const PlannedStep& step) : q_offsets_(step.q_lens.size() + 1) {
  const AttentionConfig& config = step.config;
  std::partial_sum(step.q_lens.begin(), step.q_lens.end(), q_offsets_.begin() + 1);
  const BatchLimits limits = {.max_sequences = static_cast<int32_t>(step.q_lens.size()),
                              .max_tokens = std::max(q_offsets_.back(), 1),
                              .max_query_len = std::max(std::ranges::max(step.q_lens), 1),
                              .max_kv_len = std::max(std::ranges::max(step.kv_lens), 1)};
  const int32_t width = cuda::CeilDiv(limits.max_kv_len, config.page_size);
  table_ = TableOf(step, width);
  for (size_t s = 0; s < step.q_lens.size() && step.chunk > 0; ++s) {
    for (int32_t position = step.kv_lens[s] - step.q_lens[s]; position < step.kv_lens[s];
         ++position) {
      first_keys_.push_back(position - (position % step.chunk));
      last_keys_.push_back(position);
    }
  }
  const Batch batch = {.num_sequences = limits.max_sequences,
                       .num_tokens = q_offsets_.back(),
                       .q_offsets = q_offsets_.data(),
                       .kv_lens = step.kv_lens.data(),
                       .pages = {.entries = table_.data(), .row_stride = width, .width = width},
                       .key_ranges = {first_keys_.data(), last_keys_.data()}};

  const KernelSelection selection = SelectKernels(config, limits, step.gpu).value();
  const WorkspaceLayout sizes = LayOutWorkspace(config, limits, selection, nullptr).value();
  planner_ = sizes.planner;
  // The partial outputs come last, and nothing here touches them.
  workspace_.assign(sizes.bytes - (partial_rows() * config.value_dim * sizeof(float)), -1);
  planner_ = LayOutWorkspace(config, limits, selection, workspace_.data())->planner;
  planner_.overlaps = step.gpu.Has(cuda::kEarlyLaunch);
  planner_.forced_parts = config.batch_invariant ? 0 : step.forced_parts;
  const DirectRun run =
      step.may_be_direct ? ChooseDirectRun(config, limits, selection, step.gpu) : DirectRun();
  params_ = {.work = planner_.work,
             .span_blocks = run ? run.span_blocks : selection.narrow_model.span_blocks,
             .shape = planner_.shape,
             .segments = selection.segments,
             .direct = run.model};
  TranslateBatch(config, limits, batch, planner_, params_);
  planner_.shares_prefixes &= !batch.key_ranges;
  if (run) {
    Deal(run);
  } else {
    Plan(selection);
  }
}

int32_t HostPlan::PageOf(int32_t sequence, int32_t key) const {
  return table_[(sequence * params_.batch.width) + params_.batch.paging.page_size.Divide(key)];
}

void HostPlan::Plan(const KernelSelection& selection) {
  HostBlock block;
  const int32_t sequences = planner_.batch.sequences;
  for (int32_t s = 0; s < sequences; ++s) {
    cuda::Survey<HostBlock>(planner_, block, s).Run();
    const cuda::Sequence sequence = cuda::ReadSequence(planner_, s);
    EXPECT_EQ(planner_.findings[s].most_entry,
              cuda::ScanEntries<1>(planner_.batch, sequence, KeysOf(sequence), 0, 1).most);
  }
  block.ForEach(planner_.blocks.value(), [&](int32_t number) {
    cuda::Totals totals = {};
    std::vector<char> tables(cuda::Tables::Bytes(sequences, selection.shares_prefixes), -1);
    cuda::PlanStep(planner_, block, number, totals, tables.data());
  });

  const cuda::Work& work = planner_.work;
  for (const cuda::Span& span : Listed(work.spans, planner_.narrow.spans, work.narrow_pieces)) {
    spans.push_back(Listed(work.narrow_pieces + span.next, span.more, work.wide_pieces));
    if (span.first.rows > 0) spans.back().insert(spans.back().begin(), span.first);
  }
  wide_pieces = Listed(work.wide_pieces, work.counts->wide_pieces, work.merge_tasks);
  merge_tasks = Listed(work.merge_tasks, work.counts->merge_tasks, work.shared_queries);
}

void HostPlan::Deal(const DirectRun& run) {
  HostLanes lanes = {params_.direct};
  for (int32_t s = 0; s < params_.batch.sequences; ++s) {
    lanes.sequences.push_back(cuda::ReadSequence<true>(params_.batch, params_.mask, s));
  }
  for (int32_t block = 0; block < run.blocks / run.span_blocks; ++block) {
    if (run.role == cuda::Role::kNarrow) {
      const cuda::NarrowPiece piece = cuda::DirectNarrowPiece(params_, lanes, block);
      spans.emplace_back(piece.rows > 0 ? 1 : 0, piece);
      continue;
    }
    for (int32_t turn = 0; turn < cuda::kMaxDirectPieces; ++turn) {
      const cuda::DirectWidePlace place(params_, block, run.blocks, turn);
      const cuda::WidePiece piece = place.PieceOf(params_, lanes.sequences[place.sequence]);
      if (piece.rows > 0) wide_pieces.push_back(piece);
    }
  }
}

}  // namespace quire
