// Turns a step's batch into Work. See docs/kernels/scheduling.md.

#pragma once

#include <cstdint>

#include "kernels/cuda/planner/narrow_spans.h"
#include "kernels/cuda/planner/prefixes.h"
#include "kernels/cuda/planner/sequences.h"
#include "kernels/cuda/planner/state.h"
#include "kernels/cuda/planner/wide_queue.h"

namespace quire::cuda {

struct StepLoad {
  NarrowLoad narrow;
  int64_t tokens;
  float wide_time;
  int32_t longest_job;

  QUIRE_PORTABLE StepLoad operator+(const StepLoad& other) const {
    return {narrow + other.narrow, tokens + other.tokens, wide_time + other.wide_time,
            Max(longest_job, other.longest_job)};
  }
};

// Decode needs memory and prefill needs tensor cores, so they share the card. Decode gets a little
// more than its share, because the wide kernel takes over each SM that it leaves and not the
// reverse.
QUIRE_PORTABLE int32_t NarrowBlocks(const PlannerParams& params, float narrow_time,
                                    float wide_time) {
  if (!params.overlaps || wide_time == 0) return params.narrow.spans;
  const float share = params.narrow_bias * narrow_time / (narrow_time + wide_time);
  const auto blocks = static_cast<int32_t>(share * static_cast<float>(params.narrow.spans));
  return Clamp(blocks + 1, 1, params.narrow.spans);
}

template <typename Block>
QUIRE_PORTABLE void ReadEntries(const PlannerState<Block>& state) {
  const PlannerParams& params = state.params;
  PlannerScratch& scratch = state.scratch;
  constexpr int32_t kSlotsEach = 4;
  state.block.ForEach(Max(state.count, kProbeSlots / kSlotsEach), [&](int32_t s) {
    if (s == 0) scratch.merge_tasks = scratch.most_parts = scratch.has_groups = 0;
    if (s < kCandidates) scratch.candidate_pieces[s] = scratch.candidate_rows[s] = 0;
    for (int32_t i = s * kSlotsEach; i < Min((s + 1) * kSlotsEach, kProbeSlots); ++i) {
      scratch.probe_slots[i] = kNone;
    }
    if (s >= state.count) return;
    Entry entry = {.sequence = ReadSequence(params.batch, params.mask, s),
                   .leader = kNone,
                   .prefix = kUnbounded,
                   .job_tiles = kNone};
    entry.keys = {entry.sequence.first_key, entry.sequence.kv_len};
    entry.is_wide = state.RowsOf(entry) > params.narrow.max_rows;
    if (params.shares_prefixes) entry.probe = ReadProbe(params.batch, entry);
    if (entry.is_wide) entry.job_tiles = WideQueue<Block>(state).LongestPiece(entry);
    state.entries[s] = entry;
    params.work.sequences[s] = entry.sequence;
  });
}

template <typename Block>
QUIRE_PORTABLE void PlanStep(const PlannerParams& params, Block& block, PlannerScratch& scratch,
                             Entry* entries) {
  const PlannerState<Block> state = {params, block, scratch, entries, params.batch.sequences};
  NarrowSpans<Block> spans(state);
  const WideQueue<Block> queue(state);
  const auto weigh = [&] {
    return block.Sum(state.count, [&](int32_t s) {
      const Entry& entry = entries[s];
      return StepLoad{spans.LoadOf(entry), entry.sequence.q_len, queue.TimeOf(entry),
                      entry.job_tiles};
    });
  };

  ReadEntries(state);
  StepLoad load = weigh();
  // Offsets that do not ascend can claim more tokens than the workspace was sized for.
  const bool fits = load.tokens <= params.batch.tokens;
  if (!fits) load = {};
  if (fits && params.shares_prefixes) {
    PrefixFinder<Block>(state).Run();
    if (scratch.has_groups != 0) load = weigh();
  }

  const int32_t wide_pieces = load.wide_time > 0 ? queue.Fill(load.wide_time, load.longest_job) : 0;
  if (params.narrow.spans > 0) {
    spans.Fill(load.narrow, NarrowBlocks(params, spans.TimeOf(load.narrow), load.wide_time));
  }
  block.ForEach(1, [&](int32_t) {
    *params.work.tickets = 0;
    *params.work.counts = {.wide_pieces = wide_pieces,
                           .wide_alone = !params.overlaps || load.narrow.units == 0,
                           .merge_tasks = scratch.merge_tasks,
                           .most_parts = scratch.most_parts,
                           .sequences = state.count,
                           .tokens = params.batch.tokens};
  });
}

}  // namespace quire::cuda
