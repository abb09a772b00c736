// Turns a step's batch into Work. See docs/kernels/scheduling.md.

#pragma once

#include <cstdint>

#include "kernels/cuda/planner/narrow_spans.h"
#include "kernels/cuda/planner/prefixes.h"
#include "kernels/cuda/planner/sequences.h"
#include "kernels/cuda/planner/step.h"
#include "kernels/cuda/planner/survey.h"
#include "kernels/cuda/planner/wide_queue.h"

namespace quire::cuda {

// Decode needs memory and prefill needs tensor cores, so they share the card. Decode gets a little
// more than its share, because the wide kernel takes over each SM that it leaves and not the
// reverse.
QUIRE_PORTABLE int32_t NarrowBlocks(const PlannerParams& params, float narrow_time,
                                    float wide_time) {
  if (!params.overlaps || wide_time == 0) return params.narrow.spans;
  constexpr float kFavour = 1.15F;
  const float share = kFavour * narrow_time / (narrow_time + wide_time);
  const auto blocks = static_cast<int32_t>(share * static_cast<float>(params.narrow.spans));
  return Clamp(blocks + 1, 1, params.narrow.spans);
}

// Reads nothing of the batch, so it can run before the batch is ready.
template <typename Block>
QUIRE_PORTABLE void ClearTotals(Block& block, Totals& totals) {
  block.ForEach(sizeof totals / sizeof(int32_t),
                [&](int32_t i) { reinterpret_cast<int32_t*>(&totals)[i] = 0; });
}

// Gives sequence `s` its job. A faulty one has no rows in it.
template <typename Block>
QUIRE_PORTABLE void AddSequence(const Step<Block>& step, int32_t s) {
  const PlannerParams& params = step.params;
  const Finding finding = FindingOf(params, s);
  const CheckedSequence sequence = ReadSequence(params, s, finding);
  params.work.sequences[s] = step.tables.sequences[s] = sequence;
  params.work.faults[s] = sequence.fault;
  Block::Raise(&step.totals.counts.pool_entries, sequence.pool_entries);
  if (IsInOffsets(sequence.fault)) Block::Raise(&step.totals.has_bad_offsets, 1);

  const int32_t rows =
      sequence.pool_entries == kFaulty ? 0 : sequence.q_len * params.shape.group.value();
  step.tables.jobs[s] = {.sequence = s,
                         .shared_queries = kNone,
                         .rows = rows,
                         .keys = KeysOf(sequence),
                         .is_wide = params.wide.blocks > 0 && rows > params.narrow.best_rows};
  if (!params.shares_prefixes) return;
  step.tables.memberships[s].levels = 0;
  step.tables.candidates[s].parent = finding.parent;
  step.tables.candidates[s].common = finding.common;
  if (finding.parent != kNone) Block::Raise(&step.totals.has_parents, 1);
}

// REQUIRES: ClearTotals and, for a batch that is_surveyed(), the survey have run.
template <typename Block>
QUIRE_PORTABLE void PlanStep(const PlannerParams& params, Block& block, Totals& totals,
                             char* tables) {
  const int32_t sequences = params.batch.sequences;
  Step<Block> step = {params, block, totals, Tables(tables, sequences, params.shares_prefixes),
                      sequences};
  block.ForEach(sequences, [&](int32_t s) { AddSequence(step, s); });
  if (totals.has_bad_offsets != 0) {
    block.ForEach(sequences, [&](int32_t s) { ShareFault(params.batch, params.work, s); });
    step.jobs = 0;
  } else if (totals.has_parents != 0) {
    PrefixGroups<Block>(step).Form();
  }

  NarrowSpans<Block> spans(step);
  WideQueue<Block> queue(step);
  block.ForEach(step.jobs, [&](int32_t j) {
    spans.Weigh(step.tables.jobs[j], totals.load.narrow);
    queue.Weigh(j, totals.load.wide);
  });
  const StepLoad load = totals.load;
  const int32_t taken_rows = spans.Place(
      load.narrow, NarrowBlocks(params, spans.TimeOf(load.narrow), queue.TimeOf(load.wide)));
  const int32_t wide_pieces = load.wide.pieces > 0 ? queue.Fill(load.wide, taken_rows) : 0;
  spans.Write();
  block.ForEach(1, [&](int32_t) {
    WorkCounts counts = totals.counts;
    const bool is_alone = !params.overlaps || load.narrow.pieces == 0;
    counts.wide_pieces = wide_pieces;
    counts.deals_first_pieces = is_alone && counts.merge_tasks == 0;
    *params.work.counts = counts;
    *params.work.counters = {};
  });
}

}  // namespace quire::cuda
