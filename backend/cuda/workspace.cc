#include "backend/cuda/workspace.h"

#include <algorithm>
#include <cstdint>
#include <utility>

#include "backend/cuda/shape.h"
#include "kernels/cuda/planner/tables.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace quire {
namespace {

// The most rows, of all its heads, that a narrow piece can have.
int SlotRows(const cuda::NarrowModel& narrow, int64_t job_rows) {
  int most = 0;
  for (int team = 0; team < cuda::kTeamSizes; ++team) {
    const int rows = std::min<int64_t>({narrow.warp_rows << team, narrow.tile_rows, job_rows});
    most = std::max(most, rows << std::clamp(narrow.reader_shift - team, 0, narrow.max_head_shift));
  }
  return most;
}

// The partial rows that shared prefixes may take. A query needs one result for its own keys and one
// for each prefix. There is room for all of them in a small plan, and in a large one for a single
// prefix at up to 12 rows on each of a sequence's KV heads, or fewer if those heads are large.
int64_t PrefixRows(const AttentionConfig& config, const BatchLimits& limits, int narrow_rows) {
  constexpr int64_t kAmpleBytes = 32 << 20;
  const int64_t sequences = std::min(limits.max_sequences, cuda::kMaxSharingSequences);
  const int64_t sharing_rows = std::min(int64_t{limits.max_tokens} * config.query_heads,
                                        sequences * config.kv_heads * narrow_rows);
  const int head_rows = config.latent ? 12 : 12 * 128 / std::max(config.value_dim, 128);
  const int64_t ample_rows = kAmpleBytes / (config.value_dim * sizeof(float));
  return std::min(
      (1 + cuda::kPrefixLevels) * sharing_rows,
      std::max(2 * std::min(sharing_rows, head_rows * sequences * config.kv_heads), ample_rows));
}

}  // namespace

absl::Status CheckRowCounts(const AttentionConfig& config, const BatchLimits& limits) {
  // Keeps every count of rows and pieces, and sums of a few of them, within 32 bits.
  constexpr int64_t kMaxRows = int64_t{1} << 27;
  const int64_t rows = int64_t{limits.max_tokens} * config.query_heads;
  const int64_t sequence_heads = int64_t{limits.max_sequences} * config.kv_heads;
  if (rows > kMaxRows || sequence_heads > kMaxRows) {
    return InvalidArgument(
        "max_tokens * query_heads is %d and max_sequences * kv_heads is %d; cuda takes at most %d "
        "of each, so split the batch",
        rows, sequence_heads, kMaxRows);
  }
  return absl::OkStatus();
}

void TakeForChecks(Carver& carver, const BatchLimits& limits, cuda::PlannerParams& planner) {
  carver.Take(planner.work.counts, 1);
  carver.Take(planner.work.sequences, limits.max_sequences);
  carver.Take(planner.work.faults, limits.max_sequences);
  carver.Take(planner.findings, limits.max_sequences);
  carver.Take(planner.bounds.copy, limits.max_tokens);
}

absl::StatusOr<WorkspaceLayout> LayOutWorkspace(const AttentionConfig& config,
                                                const BatchLimits& limits,
                                                const KernelSelection& selection, void* base) {
  QUIRE_RETURN_IF_ERROR(CheckRowCounts(config, limits));
  const int64_t rows = int64_t{limits.max_tokens} * config.query_heads;
  const int64_t sequence_heads = int64_t{limits.max_sequences} * config.kv_heads;
  cuda::PlannerParams planner = {.shape = ShapeOf(config),
                                 .narrow = selection.narrow_model,
                                 .wide = selection.wide_model,
                                 .segments = selection.segments,
                                 .invariant = config.batch_invariant,
                                 .shares_prefixes = selection.shares_prefixes};
  const cuda::NarrowModel& narrow = planner.narrow;
  cuda::WideModel& wide = planner.wide;
  cuda::Work& work = planner.work;
  const int group = planner.shape.group.value();

  const int64_t prefix_rows =
      selection.shares_prefixes ? PrefixRows(config, limits, narrow.tile_rows) : 0;
  const int64_t group_heads = selection.shares_prefixes ? sequence_heads : 0;
  // A group's tile of rows holds whole queries, and so at least half of what it could.
  const auto uncut_pieces = [&](int tile_rows) {
    return ((rows + (2 * prefix_rows)) / tile_rows) + sequence_heads + group_heads;
  };
  if (selection.narrow && !config.batch_invariant) {
    const int64_t job_tokens = selection.shares_prefixes ? limits.max_tokens : limits.max_query_len;
    work.slot_rows = SlotRows(narrow, job_tokens * group);
  }
  int64_t cut_rows = 0;
  int64_t fold_floats = 0;
  if (selection.wide) {
    // Cuts are only made to fill the card, so there is room for two waves of them. Segments are
    // more, but there they are for pieces of few rows.
    const cuda::Tile& tile = selection.wide.tile;
    const int64_t most_parts = (limits.max_kv_len / tile.keys) + 2;
    cut_rows = std::min<int64_t>(2 * wide.blocks * tile.rows, (rows + prefix_rows) * most_parts);
    wide.max_pieces = static_cast<int32_t>(uncut_pieces(tile.rows) +
                                           ((config.batch_invariant ? 16 : 4) * wide.blocks));
    if (selection.segments) {
      fold_floats = int64_t{wide.blocks} * ((tile.rows * tile.value_dim) + (4 * tile.threads));
    }
  }
  planner.first_free_row = 2 * selection.narrow_blocks * work.slot_rows;
  planner.prefix_rows = static_cast<int32_t>(prefix_rows);
  planner.free_rows = static_cast<int32_t>(prefix_rows + cut_rows);
  const int64_t partial_rows = planner.first_free_row + planner.free_rows;
  // For the cut pieces of each kernel, and for each query and head of the groups' members.
  const int64_t merge_tasks =
      (narrow.spans * cuda::CeilDiv(narrow.tile_rows, cuda::kMergeTaskRows)) +
      (selection.wide ? planner.free_rows / cuda::kMergeTaskRows : 0) +
      std::min(wide.max_pieces, planner.free_rows) +
      (prefix_rows / 2 / group * cuda::CeilDiv(group, cuda::kMergeTaskRows));
  const size_t table_bytes = cuda::Tables::Bytes(limits.max_sequences, selection.shares_prefixes);
  const bool tables_are_shared = std::cmp_less_equal(table_bytes, selection.planner_shared_bytes);
  // One SM would take longer over the records of a large plan than over all its decisions.
  constexpr int64_t kRecordsPerBlock = 128;
  constexpr int64_t kMostBlocks = 16;
  const int64_t records = sequence_heads + (selection.wide ? rows / wide.tile_rows.value() : 0);
  planner.blocks = cuda::Divisor(static_cast<int32_t>(
      tables_are_shared ? std::clamp<int64_t>(records / kRecordsPerBlock, 1, kMostBlocks) : 1));

  Carver carver(base);
  TakeForChecks(carver, limits, planner);
  carver.Take(work.counters, 1);
  carver.Take(work.arrivals, selection.narrow_blocks);
  carver.Take(work.spans, narrow.spans);
  carver.Take(work.narrow_pieces, selection.narrow ? uncut_pieces(narrow.tile_rows) : 0);
  carver.Take(work.wide_pieces, wide.max_pieces);
  carver.Take(work.merge_tasks, merge_tasks);
  carver.Take(work.shared_queries, prefix_rows / config.query_heads);
  if (!tables_are_shared) carver.Take(planner.tables, static_cast<int64_t>(table_bytes));
  carver.Take(work.folds, fold_floats);
  carver.Take(work.partial_totals, partial_rows);
  constexpr int kMergeReadsPast = 64;  // The last row's end.
  carver.Take(work.partial_outputs, (partial_rows * config.value_dim) + kMergeReadsPast);
  return WorkspaceLayout{
      .bytes = carver.bytes(),
      .planner_shared_bytes = tables_are_shared ? static_cast<int>(table_bytes) : 0,
      .planner = planner};
}

}  // namespace quire
