// The step that is being planned, as each of the planner's stages sees it. All the planner's blocks
// take the same decisions, and they divide only the writing of records.

#pragma once

#include <cstdint>

#include "kernels/cuda/planner/block.h"
#include "kernels/cuda/planner/tables.h"

namespace quire::cuda {

template <typename Block>
struct Step {
  const PlannerParams& params;
  Block& block;
  Totals& totals;
  Tables tables;
  int32_t jobs;
  int32_t number;  // Of this block.

  QUIRE_PORTABLE bool is_first() const { return number == 0; }

  // The blocks share the calls of visit(i) for each i < count, or else the first makes them all.
  template <typename Visit>
  QUIRE_PORTABLE void ShareOut(int32_t count, bool are_shared, Visit visit) const {
    const int32_t each = are_shared ? params.blocks.DivideUp(count) : count;
    const int32_t first = number * each;
    block.ForEach(Clamp(count - first, 0, each), [&](int32_t i) { visit(first + i); });
  }

  // The job's rows from `first_row` on, against those of `keys` that they see.
  QUIRE_PORTABLE Piece MakePiece(const Job& job, int32_t kv_head, int32_t first_row, int32_t rows,
                                 KeyRange keys) const {
    keys = KeysOfRows(job, keys, first_row, rows);
    Piece piece = {.sequence = tables.sequences[job.sequence],
                   .kv_head = kv_head,
                   .first_row = first_row,
                   .rows = rows,
                   .key_begin = keys.begin,
                   .key_end = keys.end,
                   .partial_row = kNone,
                   .shared_queries = job.shared_queries};
    if (job.is_group()) {
      // Nothing else of the sequence that lends its table may touch the others.
      piece.sequence.kv_len = piece.sequence.end_key = job.keys.end;
      piece.sequence.position = job.keys.end - 1;
      piece.sequence.q_len = 0;
      piece.sequence.pool_entries = 0;
    }
    return piece;
  }

  QUIRE_PORTABLE KeyRange KeysOfRows(const Job& job, KeyRange within, int32_t first_row,
                                     int32_t rows) const {
    if (job.is_group()) return within;
    return VisibleKeys(params.mask, params.shape, tables.sequences[job.sequence], first_row, rows,
                       within);
  }

  // Asks for some rows of a sequence to be merged. The first list is that of `first_row`. Without
  // an `index` for the tasks, only the first block may ask.
  QUIRE_PORTABLE void AddMergeTasks(MergeTask task, int32_t index = kNone) const {
    WorkCounts& counts = totals.counts;
    int32_t parts = 0;
    for (const PartList& list : task.lists) parts += list.count;
    Block::Raise(&counts.most_parts, parts);
    if (index == kNone) {
      Block::Raise(&counts.most_rows, Min(task.rows.rows, kMergeTaskRows));
      index = Block::Add(&counts.merge_tasks, CeilDiv(task.rows.rows, kMergeTaskRows));
    }
    for (int32_t left = task.rows.rows; left > 0; left -= kMergeTaskRows) {
      task.rows.rows = Min(left, kMergeTaskRows);
      params.work.merge_tasks[index++] = task;
      task.rows.first_row += kMergeTaskRows;
      for (PartList& list : task.lists) list.first += kMergeTaskRows;
    }
  }

  // The partial results of a wide job, for one row.
  QUIRE_PORTABLE PartList WideParts(int32_t job, int32_t kv_head, int32_t row) const {
    const int32_t rows = tables.jobs[job].rows;
    return {.count = tables.cuts[job].parts,
            .first = tables.cuts[job].partial_row + (kv_head * rows) + row,
            .stride = params.shape.kv_heads * rows};
  }
};

QUIRE_PORTABLE MergeRows RowsToMerge(const Sequence& sequence, int32_t kv_head, int32_t first_row,
                                     int32_t rows) {
  return {sequence.index, sequence.first_token, kv_head, first_row, rows};
}

template <typename Block>
QUIRE_PORTABLE Step<Block> BeginStep(const PlannerParams& params, Block& block, Totals& totals,
                                     char* tables, int32_t number) {
  const int32_t sequences = params.batch.sequences;
  return {params,    block, totals, Tables(tables, sequences, params.shares_prefixes),
          sequences, number};
}

}  // namespace quire::cuda
