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
QUIRE_PORTABLE int32_t SpansBeside(const PlannerParams& params, float narrow_time,
                                   float wide_time) {
  if (!params.overlaps) return params.narrow.spans;
  constexpr float kFavour = 1.15F;
  const float share = kFavour * narrow_time / (narrow_time + wide_time);
  const auto blocks = static_cast<int32_t>(share * static_cast<float>(params.narrow.spans));
  return Clamp(blocks + 1, 1, params.narrow.spans);
}

QUIRE_PORTABLE NarrowShare ShareOf(const PlannerParams& params, float time, int32_t spans) {
  if (!params.overlaps || time == 0) return {};
  const NarrowModel& model = params.narrow;
  const auto time_on = [&](int32_t some) {
    return time / (Min(static_cast<float>(some), model.saturating_spans) *
                   static_cast<float>(model.span_blocks));
  };
  return {spans * model.span_blocks, time_on(spans), time_on(model.spans)};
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
  step.tables.sequences[s] = sequence;
  if (step.is_first()) {
    params.work.sequences[s] = sequence;
    params.work.faults[s] = sequence.fault;
  }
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

// By block `number` of the planner's. REQUIRES: ClearTotals and, for a batch that is_surveyed(),
// the survey have run.
template <typename Block>
QUIRE_PORTABLE void PlanStep(const PlannerParams& params, Block& block, int32_t number,
                             Totals& totals, char* tables) {
  const int32_t sequences = params.batch.sequences;
  Step<Block> step = BeginStep(params, block, totals, tables, number);
  block.ForEach(sequences, [&](int32_t s) { AddSequence(step, s); });
  if (totals.has_bad_offsets != 0) {
    step.ShareOut(sequences, false, [&](int32_t s) { ShareFault(params.batch, params.work, s); });
    step.jobs = 0;
  } else if (totals.has_parents != 0) {
    step.jobs = FormGroups(params, block, totals, tables, number);
  }

  NarrowSpans<Block> spans(step);
  WideQueue<Block> queue(step);
  block.ForEach(step.jobs, [&](int32_t j) {
    spans.Weigh(step.tables.jobs[j], totals.load.narrow);
    queue.Weigh(j, totals.load.wide);
  });
  const StepLoad load = totals.load;
  int32_t narrow_spans = params.narrow.spans;
  if (load.wide.pieces > 0) {
    const float time = spans.TimeOf(load.narrow);
    const int32_t beside = SpansBeside(params, time, queue.TimeOf(load.wide));
    if (queue.ChooseCuts(load.wide, load.narrow.partial_rows, ShareOf(params, time, beside))) {
      narrow_spans = beside;
    }
  }
  spans.Place(load.narrow, narrow_spans);
  spans.Write();
  const int32_t wide_pieces = load.wide.pieces > 0 ? queue.Fill(load.wide) : 0;
  spans.AskForMerges();
  step.ShareOut(1, false, [&](int32_t) {
    WorkCounts counts = totals.counts;
    const bool is_alone = !params.overlaps || load.narrow.pieces == 0;
    counts.wide_pieces = wide_pieces;
    counts.dealt_turns = is_alone && counts.merge_tasks == 0 ? queue.DealtTurns(load.wide) : 0;
    *params.work.counts = counts;
    *params.work.counters = {};
  });
}

}  // namespace quire::cuda
