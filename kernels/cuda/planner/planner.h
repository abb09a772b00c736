// Turns a step's batch into Work. See docs/kernels/scheduling.md.

#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/planner/narrow_spans.h"
#include "kernels/cuda/planner/prefixes.h"
#include "kernels/cuda/planner/sequences.h"
#include "kernels/cuda/planner/state.h"
#include "kernels/cuda/planner/wide_queue.h"

namespace quire::cuda {

// Decode needs memory and prefill needs tensor cores, so they share the card. Decode gets a little
// more than its share, because the wide kernel takes over each SM that it leaves and not the
// reverse.
QUIRE_PORTABLE int32_t NarrowBlocks(const PlannerParams& params, float narrow_time,
                                    float wide_time) {
  if (!params.overlaps) return params.narrow.spans;
  constexpr float kFavour = 1.15F;
  const float share = kFavour * narrow_time / (narrow_time + wide_time);
  const auto blocks = static_cast<int32_t>(share * static_cast<float>(params.narrow.spans));
  return Clamp(blocks + 1, 1, params.narrow.spans);
}

// Reads nothing of the batch, so it can run before the batch is ready.
template <typename Block>
QUIRE_PORTABLE void ClearScratch(Block& block, PlannerScratch& scratch) {
  constexpr int32_t kCounters = offsetof(PlannerScratch, probe_slots) / sizeof(int32_t);
  block.ForEach(sizeof scratch / sizeof(int32_t), [&](int32_t i) {
    reinterpret_cast<int32_t*>(&scratch)[i] = i < kCounters ? 0 : kNone;
  });
}

template <typename Block>
QUIRE_PORTABLE Entry MakeEntry(const PlannerState<Block>& state, int32_t index) {
  const PlannerParams& params = state.params;
  const BatchView& batch = params.batch;
  const TableRow table = ReadTableRow(batch, index);
  // Read beside the lengths and not after them, though they may show that it means nothing.
  const uint64_t probe = ReadEntry(batch.paging, batch.key_entries, table.first, kProbeKey,
                                   params.shares_prefixes && table.room > kProbeKey);
  Entry entry = {.sequence = ReadSequence(batch, params.mask, index, table),
                 .leader = kNone,
                 .prefix = kUnbounded,
                 .job_tiles = kNone};
  if (entry.sequence.q_len < 0) {
    Block::Raise(&state.scratch.is_malformed, 1);
    entry.sequence.q_len = 0;
  }
  entry.keys = {entry.sequence.first_key, entry.sequence.kv_len};
  entry.is_wide = state.RowsOf(entry) > params.narrow.max_rows;
  entry.probe = SharableKeys(entry) > kProbeKey ? probe : kNoPage;
  if (entry.is_wide) entry.job_tiles = WideQueue<Block>(state).LongestPiece(entry);
  return entry;
}

// REQUIRES: ClearScratch has run.
template <typename Block>
QUIRE_PORTABLE void PlanStep(const PlannerParams& params, Block& block, PlannerScratch& scratch,
                             Entry* entries) {
  const PlannerState<Block> state = {params, block, scratch, entries, params.batch.sequences};
  NarrowSpans<Block> spans(state);
  const WideQueue<Block> queue(state);
  const auto weigh = [&](const Entry& entry, StepLoad& load) {
    spans.Weigh(entry, load.narrow);
    queue.Weigh(entry, load.wide);
  };

  block.ForEach(state.count, [&](int32_t s) {
    const Entry entry = MakeEntry(state, s);
    if (params.work.sequences != nullptr) params.work.sequences[s] = entry.sequence;
    weigh(entry, scratch.load);
    entries[s] = entry;
  });
  StepLoad load = scratch.load;
  if (scratch.is_malformed != 0) {
    // Offsets that descend could claim more tokens than the workspace was sized for.
    load = {};
  } else if (params.shares_prefixes && PrefixFinder<Block>(state).Run()) {
    block.ForEach(state.count, [&](int32_t s) { weigh(entries[s], scratch.load_with_groups); });
    load = scratch.load_with_groups;
  }

  int32_t wide_pieces = 0;
  int32_t narrow_blocks = params.narrow.spans;
  if (load.wide.pieces > 0) {
    wide_pieces = queue.Fill(load.wide);
    narrow_blocks = NarrowBlocks(params, spans.TimeOf(load.narrow), queue.TimeOf(load.wide));
  }
  if (params.narrow.spans > 0) spans.Fill(load.narrow, narrow_blocks);
  block.ForEach(1, [&](int32_t) {
    *params.work.queue = {};
    const bool is_alone = !params.overlaps || load.narrow.units == 0;
    *params.work.counts = {.wide_pieces = wide_pieces,
                           .deals_first_pieces = is_alone && scratch.merge_tasks == 0,
                           .merge_tasks = scratch.merge_tasks,
                           .most_parts = scratch.most_parts,
                           .sequences = state.count,
                           .tokens = params.batch.tokens};
  });
}

}  // namespace quire::cuda
