// The planner's arguments: a step's batch, and what the plan's kernels can take.

#pragma once

#include <cstdint>

#include "kernels/cuda/params.h"
#include "kernels/cuda/work.h"

namespace quire::cuda {

struct BatchView {
  int32_t sequences;
  int32_t tokens;
  int32_t even_tokens;  // Of each sequence, without q_offsets.
  int32_t max_query_len;
  int32_t max_kv_len;
  Indices q_offsets;
  Indices q_lens;
  Indices kv_lens;
  int32_t kv_len_offset;
  Indices kv_starts;
  Indices total_lens;  // Of a context shard.

  Paging paging;
  int32_t keys_per_entry;
  Indices key_entries;
  Indices value_entries;
  // A sequence's entries are a range of `offsets` if that is set, and otherwise a row.
  Indices offsets;
  int32_t entries;
  Indices rows;
  int32_t row_count;
  int32_t width;
  int64_t row_stride;
};

// Times are estimates, in microseconds of one SM, and only their ratios matter.

struct NarrowModel {
  int32_t spans;     // Blocks; 0 if the plan has no narrow kernel.
  int32_t max_rows;  // A sequence with more rows is wide.
  Divisor tile_rows;
  Divisor tile_keys;
  int32_t reader_shift;  // A step of a block is one tile for each of its 1 << reader_shift readers.
  int32_t max_head_shift;
  bool merges;  // In the kernel, so that one block reads all the parts of a row.
  float step_time;
  // How many steps a block could read in the time that it takes to merge one row of one part.
  float merge_steps;
};

struct WideModel {
  int32_t blocks;  // 0 if the plan has no wide kernel.
  Divisor tile_rows;
  Divisor tile_keys;
  int32_t cached_keys;  // Of one head, that L2 should keep.
  int32_t max_pieces;
  int32_t first_partial_row;
  int32_t partial_rows;
  float step_time;
  float piece_time;  // Besides its steps.
  float part_time;   // More, for a piece that leaves a partial result.
};

struct Entry;

struct PlannerParams {
  Work work;
  BatchView batch;
  Shape shape;
  Mask mask;
  NarrowModel narrow;
  WideModel wide;
  bool overlaps;   // The narrow and the wide kernel run at the same time.
  bool invariant;  // No sequence's division may depend on the others.
  bool shares_prefixes;
  int32_t forced_parts;      // 0 to choose.
  int32_t first_member_row;  // Partial rows for the keys that follow a shared prefix.
  Entry* entries;            // One for each sequence; null to use shared memory.
};

}  // namespace quire::cuda
