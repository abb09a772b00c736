#include "backend/cpu/schedule.h"

#include <algorithm>
#include <cmath>
#include <memory>

#include "backend/cpu/tensors.h"

namespace quire::cpu {
namespace {

// More tasks than threads let the others make up for a thread that starts late or runs slowly.
constexpr int kTasksPerThread = 4;
// In multiply-adds. A task this small takes about five microseconds, well above its set-up.
constexpr double kMinTaskCost = 2e5;
// Reading a key from memory takes about as long as multiplying it with this many rows.
constexpr int kRowsPerRead = 4;
// A split must be long enough to repay its partial results and their merge.
constexpr int kMinSplitTiles = 2;
// A sequence with more rows than this on a KV head has blocks of rows to share out instead.
constexpr int kMaxSplitRows = 128;

// As many rows as leave room for a tile in a second-level cache of 1 MB. Each block reads and
// widens the keys again, which costs little by 384 rows.
int64_t MaxBlockRows(const AttentionConfig& config) {
  constexpr int64_t kBlockFloats = 160'000;
  const int64_t panels = kBlockFloats / (config.key_dim + config.value_dim) / kMaxPanelRows;
  return std::clamp<int64_t>(panels, 1, 8) * kMaxPanelRows;
}

// The rows of a block share a list, so they are heads of one query. No batch changes their number.
int32_t ListBlockRows(const PlanSpec& spec) {
  int64_t rows = std::min<int64_t>(spec.group(), MaxBlockRows(spec.config));
  while (spec.group() % rows != 0) --rows;
  return static_cast<int32_t>(rows);
}

int64_t CountTiles(KeyRange keys) { return CeilDiv(keys.end, kTileKeys) - keys.begin / kTileKeys; }

// The partial results that any batch within the limits may need.
int64_t MaxPartials(const PlanSpec& spec) {
  const BatchLimits& limits = spec.limits;
  const int64_t max_splits = CeilDiv(limits.max_kv_len, kTileKeys);
  if (spec.config.batch_invariant || spec.has_lists()) return 0;
  if (spec.kv_splits == 1 || max_splits <= 1) return 0;
  const int64_t queries = std::min(limits.max_query_len, kMaxSplitRows / spec.group());
  const int64_t tokens = std::min<int64_t>(queries * limits.max_sequences, limits.max_tokens);
  if (spec.kv_splits > 0) {
    return std::min<int64_t>(spec.kv_splits, max_splits) * tokens * spec.config.query_heads;
  }
  if (spec.threads == 1) return 0;
  // Rounding gives a sequence less than twice its share of the tasks.
  const int64_t splits = int64_t{2} * kTasksPerThread * spec.threads;
  return std::min(splits * queries, max_splits * tokens) * spec.config.query_heads;
}

}  // namespace

Schedule::Layout::Layout(const PlanSpec& spec)
    : tile_bytes(Align(TileScratchFloats(ShapeOf(spec.config)) * sizeof(float))),
      partial_bytes(sizeof(Mass) + spec.config.value_dim * sizeof(float)),
      max_partials(MaxPartials(spec)) {
  const HeadShape shape = ShapeOf(spec.config);
  const int64_t rows =
      std::min(int64_t{spec.limits.max_query_len} * spec.group(), MaxBlockRows(spec.config));
  const size_t decode_bytes = RowBlock::Bytes(
      shape, Body::kDecode, std::min(spec.config.kv_heads, kDecodeHeads), kDecodeRows);
  const size_t prefill_bytes =
      RowBlock::Bytes(shape, PrefillBody(*spec.simd, shape), 1, static_cast<int>(rows));
  block_bytes = Align(std::max(decode_bytes, prefill_bytes));
  unpacked = tile_bytes + block_bytes * (spec.config.selection.max_extra_entries > 0 ? 2 : 1);
  const size_t unpacked_keys = FormatOf(spec.config).packed() ? 2 * kTileKeys : 0;
  thread_bytes = unpacked + unpacked_keys * shape.key_dim * sizeof(float);
  sequences = thread_bytes * spec.threads;
  partials = sequences + spec.limits.max_sequences * sizeof(SequenceWork);
  end = partials + max_partials * partial_bytes;
}

size_t Schedule::WorkspaceBytes(const PlanSpec& spec) {
  return Layout(spec).end + kScratchAlignment;
}

Schedule::Schedule(const PlanSpec& spec, void* workspace)
    : spec_(spec), layout_(spec), memory_(Align(workspace)) {}

double Schedule::Cost(const HostSequence& sequence) const {
  if (sequence.q_len() == 0) return 0;
  const AttentionConfig& config = spec_.config;
  const KeyRange typical = sequence.VisibleKeys(sequence.q_len() / 2);
  const auto keys = static_cast<double>(typical.end - typical.begin + 1);
  const double rows = static_cast<double>(sequence.q_len()) * spec_.group() + kRowsPerRead;
  return keys * rows * config.kv_heads * (config.key_dim + config.value_dim);
}

int32_t Schedule::ChooseSplits(const HostSequence& sequence, int64_t pieces) const {
  if (sequence.q_len() * spec_.group() > kMaxSplitRows) return 1;
  const int64_t tiles = CountTiles(sequence.VisibleKeys());
  const int64_t wanted = spec_.kv_splits > 0 ? std::min<int64_t>(spec_.kv_splits, tiles)
                                             : std::min(pieces, tiles / kMinSplitTiles);
  // Where splits are ruled out, the workspace has no room for them.
  const int64_t room =
      (layout_.max_partials - partials_used_) / (sequence.q_len() * spec_.config.query_heads);
  return static_cast<int32_t>(std::max<int64_t>(std::min(wanted, room), 1));
}

// Cuts a sequence into about `pieces` tasks. Only splitting the keys changes any result's bits.
void Schedule::Cut(SequenceWork& work, int64_t pieces) {
  const AttentionConfig& config = spec_.config;
  const int64_t rows = work.sequence.q_len() * spec_.group();
  work.first_task = num_tasks_;
  if (rows == 0) return;
  if (spec_.has_lists()) {
    work.block_rows = ListBlockRows(spec_);
    work.body = ChooseBody(*spec_.simd, ShapeOf(config), work.block_rows);
    work.task_heads = 1;
    num_tasks_ += rows / work.block_rows * config.kv_heads;
    return;
  }
  // The bodies sum in different orders, and a token must not depend on the size of its chunk.
  work.body = config.batch_invariant ? PrefillBody(*spec_.simd, ShapeOf(config))
                                     : ChooseBody(*spec_.simd, ShapeOf(config), rows);

  const int64_t most_heads = work.body == Body::kDecode ? kDecodeHeads : 1;
  work.splits = ChooseSplits(work.sequence, CeilDiv(pieces, CeilDiv(config.kv_heads, most_heads)));
  if (work.splits > 1) {
    work.first_partial = partials_used_;
    partials_used_ += rows * config.kv_heads * work.splits;
  }
  pieces = CeilDiv(pieces, work.splits);
  work.task_heads = static_cast<int32_t>(std::min(CeilDiv(config.kv_heads, pieces), most_heads));
  const int64_t head_runs = CeilDiv(config.kv_heads, work.task_heads);
  const int64_t blocks = std::max(CeilDiv(pieces, head_runs), CeilDiv(rows, MaxBlockRows(config)));
  work.block_rows =
      static_cast<int32_t>(CeilDiv(CeilDiv(rows, blocks), kMaxPanelRows) * kMaxPanelRows);
  num_tasks_ += CeilDiv(rows, work.block_rows) * head_runs * work.splits;
}

void Schedule::Divide(const Batch& batch) {
  batch_ = batch;
  sequences_ = {reinterpret_cast<SequenceWork*>(memory_ + layout_.sequences),
                static_cast<size_t>(batch.num_sequences)};
  num_queries_ = 0;
  double total_cost = 0;
  for (int32_t index = 0; index < batch.num_sequences; ++index) {
    const HostSequence sequence(spec_.config, batch_, index);
    std::construct_at(
        &sequences_[index],
        SequenceWork{.sequence = sequence, .index = index, .queries_before = num_queries_});
    num_queries_ += sequence.q_len();
    total_cost += Cost(sequence);
  }
  const int tasks = spec_.threads == 1 ? 1 : kTasksPerThread * spec_.threads;
  const double task_cost = std::max(total_cost / tasks, kMinTaskCost);
  num_tasks_ = 0;
  partials_used_ = 0;
  for (SequenceWork& work : sequences_) {
    Cut(work, std::max<int64_t>(std::llround(Cost(work.sequence) / task_cost), 1));
  }
}

Task Schedule::TaskAt(int64_t index) const {
  const SequenceWork& work =
      *(std::ranges::upper_bound(sequences_, index, {}, &SequenceWork::first_task) - 1);
  const int32_t kv_heads = spec_.config.kv_heads;
  const int64_t rows = work.sequence.q_len() * spec_.group();
  const int64_t head_runs = CeilDiv(kv_heads, work.task_heads);
  index -= work.first_task;
  // Under a causal mask the last rows see the most keys. They go first, so that threads end level.
  const int64_t block = CeilDiv(rows, work.block_rows) - 1 - index / (head_runs * work.splits);

  Task task = {.work = &work,
               .first_head = static_cast<int32_t>(index % head_runs) * work.task_heads,
               .first_row = block * work.block_rows,
               .split = static_cast<int32_t>(index / head_runs % work.splits)};
  task.heads = std::min(work.task_heads, kv_heads - task.first_head);
  task.rows = static_cast<int32_t>(std::min<int64_t>(work.block_rows, rows - task.first_row));
  const KeyRange keys = work.sequence.VisibleKeys(task.first_row / spec_.group(),
                                                  (task.first_row + task.rows - 1) / spec_.group());
  const auto boundary = [&](int64_t split) {
    const int64_t tile = keys.begin / kTileKeys + CountTiles(keys) * split / work.splits;
    return std::clamp(tile * kTileKeys, keys.begin, keys.end);
  };
  task.keys = {.begin = boundary(task.split), .end = boundary(task.split + 1)};
  return task;
}

Partial Schedule::PartialOf(const SequenceWork& work, int64_t query, int64_t query_head,
                            int32_t split) const {
  const int64_t row =
      (int64_t{split} * work.sequence.q_len() + query) * spec_.config.query_heads + query_head;
  std::byte* start =
      memory_ + layout_.partials + (work.first_partial + row) * layout_.partial_bytes;
  return {.mass = reinterpret_cast<Mass*>(start),
          .total = reinterpret_cast<float*>(start + sizeof(Mass))};
}

float* Schedule::tile_scratch(int thread) const {
  return reinterpret_cast<float*>(memory_ + thread * layout_.thread_bytes);
}

std::byte* Schedule::block_memory(int thread, bool for_extra) const {
  return memory_ + thread * layout_.thread_bytes + layout_.tile_bytes +
         (for_extra ? layout_.block_bytes : 0);
}

float* Schedule::unpacked_tiles(int thread) const {
  return reinterpret_cast<float*>(memory_ + thread * layout_.thread_bytes + layout_.unpacked);
}

}  // namespace quire::cpu
