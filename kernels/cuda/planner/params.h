// The planner's arguments: a step's batch, and what the plan's kernels can take.

#pragma once

#include <cstdint>

#include "kernels/cuda/params.h"
#include "kernels/cuda/work.h"

namespace quire::cuda {

// Times are estimates, in microseconds of one SM, and only their ratios matter.

struct NarrowModel {
  int32_t spans;      // Blocks; 0 if the plan has no narrow kernel.
  int32_t tile_rows;  // The most that a piece may have.
  int32_t best_rows;  // With more, a job is wide if it can be.
  int32_t warp_rows;  // Each doubling beyond this takes a team of twice the warps.
  Divisor tile_keys;
  int32_t reader_shift;  // A step of a block is one tile for each of its 1 << reader_shift readers.
  int32_t max_head_shift;
  bool merges;              // The blocks that have a piece's parts add them up, with no merge task.
  int32_t span_blocks = 1;  // They take a step each at a time.
  int32_t uncut_steps;      // So many take as long as a merge between spans.
  float saturating_spans;   // So many draw all that the memory gives.
  // Narrow work is measured in ticks: so many for a step, by team_shift, and for starting and
  // finishing a piece.
  int32_t step_ticks[kTeamSizes];  // NOLINT(modernize-avoid-c-arrays): for device code.
  int32_t piece_ticks;
  float tick_time;
  float merge_ticks;  // For one row of one part.
};

struct WideModel {
  int32_t blocks;  // 0 if the plan has no wide kernel.
  Divisor tile_rows;
  Divisor tile_keys;
  int32_t cached_keys;  // Of one head, that L2 should keep.
  int32_t max_pieces;
  float step_time;
  float piece_time;  // Besides its steps.
  float part_time;   // More, for a piece that leaves a partial result.
};

// What the survey found in one sequence's key ranges, and in its part of the page table.
struct Finding {
  int32_t least_entry = 0;
  int32_t most_entry = kNone;
  // It has its first `common` keys on the same pages as an earlier sequence, `parent`.
  int32_t parent = kNone;
  int32_t common = 0;
  int32_t descent = INT32_MAX;  // The first token whose range lies before the previous one's.
};

// A batch's key ranges, if it has any, and where the survey copies them for Mask::ranges.
struct KeyBounds {
  Indices first;
  Indices last;
  KeyRange* copy;
};

struct PlannerParams {
  Work work;
  BatchView batch;
  Shape shape;
  Mask mask;
  KeyBounds bounds;
  NarrowModel narrow;
  WideModel wide;
  Segments segments;
  Divisor blocks;  // Of the planner itself.
  bool overlaps;   // The narrow and the wide kernel run at the same time.
  bool invariant;  // No sequence's division may depend on the others.
  bool shares_prefixes;
  int32_t forced_parts;  // 0 to choose.
  // The partial rows that are left when the spans have had their slots.
  int32_t first_free_row;
  int32_t free_rows;
  int32_t prefix_rows;  // How many of them shared prefixes may take.
  Finding* findings;    // For each sequence.
  char* tables;         // The memory of planner/tables.h; null to use shared memory.
  Token* tokens;        // For planner/tokens.h.

  QUIRE_PORTABLE bool is_surveyed() const { return batch.key_entries || bounds.first; }
};

}  // namespace quire::cuda
