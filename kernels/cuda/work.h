// What the planner writes once a step, and the attention kernels read once a layer.
// docs/kernels/scheduling.md follows one batch through it.
//
// The queries that read one KV head form a matrix whose row is query * group + head in group. A
// piece is some of those rows against some of the keys. A row whose keys are in several pieces gets
// a partial result from each, its parts, and these are merged.

#pragma once

#include <cstdint>
#include <type_traits>

#include "kernels/cuda/fault.h"
#include "kernels/cuda/portable.h"

namespace quire::cuda {

inline constexpr int32_t kNone = -1;
// More than any pool has.
inline constexpr uint32_t kFaulty = UINT32_MAX;

struct alignas(8) KeyRange {
  int32_t begin;
  int32_t end;

  QUIRE_PORTABLE bool Contains(int32_t key) const { return key >= begin && key < end; }

  // How many tiles of `keys` keys, aligned to multiples of that, hold the range.
  QUIRE_PORTABLE int32_t Tiles(int32_t keys) const {
    return end > begin ? ((end - 1) / keys) - (begin / keys) + 1 : 0;
  }
  QUIRE_PORTABLE int32_t Tiles(const Divisor& keys) const {
    return end > begin ? keys.Divide(end - 1) - keys.Divide(begin) + 1 : 0;
  }
};

struct Sequence {
  int64_t table;        // Its first entry in the page table, or its first token if ragged.
  int32_t index;        // In the batch.
  int32_t first_token;  // Its first row of Q.
  int32_t q_len;
  int32_t kv_len;
  int32_t position;   // Of its first query.
  int32_t first_key;  // No query sees a key below it, so those pages may not exist.
  int32_t end_key;    // Nor one from here on. It is kv_len, unless key ranges end sooner.
  // One more than the largest table entry that it needs, since only Attend learns the pool's size.
  // kFaulty if it is wrong in any pool.
  uint32_t pool_entries;
};

// All the plan that a kernel needs if it takes query tokens one at a time.
struct alignas(16) Token {
  Sequence sequence;  // Without queries, if the token is padding or its sequence is kFaulty.
  KeyRange keys;      // That its mask allows.
};

struct Query {
  int32_t sequence;
  int32_t index;  // In its sequence.
  int32_t token;  // In the batch.
  int32_t position;
};

struct Piece {
  Sequence sequence;
  int32_t kv_head;
  int32_t first_row;
  int32_t rows;  // 0 if there is nothing to do.
  int32_t key_begin;
  int32_t key_end;
  int32_t partial_row;  // Where its result goes, or kNone for the output.
  // If not kNone, the keys are a shared prefix, and the queries are Work::shared_queries from this
  // index on.
  int32_t shared_queries;
  int32_t unused;
};

struct NarrowPiece : Piece {
  int32_t head_shift;  // It covers 1 << head_shift adjacent KV heads.
  int32_t team_shift;  // Its rows are dealt to 1 << team_shift warps.
  int32_t first_span;  // The span that has the first part of these rows.
  int32_t parts;       // If above 1, the last of so many pieces to finish merges them.
};

// A narrow block's share of the step: a piece, and then Work::narrow_pieces [next, next + more).
struct alignas(32) Span {
  NarrowPiece first;
  int32_t next;
  int32_t more;
};

// A block takes a wide piece's keys one segment at a time; see common/segments.h. key_begin and
// key_end are then those of the segment.
struct alignas(16) WidePiece : Piece {
  int32_t whole_end;
  int32_t resumes;  // Whether the block holds the result of earlier segments.
};

// Where the partial results for one row are. The next row's are one further on.
struct PartList {
  int32_t count;
  int32_t first;
  int32_t stride;

  QUIRE_PORTABLE int32_t operator[](int32_t part) const { return first + (part * stride); }
};

// A span can begin and end inside some rows' keys, so it has two slots for partial results. Rows
// that are cut among spans a to b use slots 2a to a + b.
QUIRE_PORTABLE PartList SpanParts(int32_t first_span, int32_t parts, int32_t slot_rows) {
  return {.count = parts, .first = 2 * first_span * slot_rows, .stride = slot_rows};
}

// How many shared prefixes, one within the other, a sequence can be in.
inline constexpr int kPrefixLevels = 4;
inline constexpr int kMergeTaskRows = 16;

struct MergeRows {
  int32_t sequence;
  int32_t first_token;
  int32_t kv_head;
  int32_t first_row;
  int32_t rows;
};

// Rows that the blocks merge together, once all the pieces are done.
struct alignas(16) MergeTask {
  MergeRows rows;
  // Over the sequence's own keys, and then over each prefix. An empty list ends them.
  PartList lists[1 + kPrefixLevels];  // NOLINT(modernize-avoid-c-arrays): for device code.
};

struct alignas(16) WorkCounts {
  int32_t wide_pieces;
  // How many pieces each wide block is dealt by its number, before it draws tickets. None if some
  // blocks start late, nor if some wait for others: a block may wait only for pieces that a running
  // block has taken.
  int32_t dealt_turns;
  int32_t merge_tasks;
  int32_t most_parts;     // Of any merge task, roughly.
  int32_t most_rows;      // Of any merge task.
  uint32_t pool_entries;  // The most of any sequence.
  int64_t unused;
};

// nvcc copies padding a byte at a time, which is why some of these have an `unused`.
static_assert(std::has_unique_object_representations_v<Span> &&
              std::has_unique_object_representations_v<WidePiece> &&
              std::has_unique_object_representations_v<MergeTask> &&
              std::has_unique_object_representations_v<WorkCounts>);

// Each returns to zero after its last use in a launch, so a graph needs no memset.
struct Counters {
  uint32_t meeting;  // See narrow/meeting.cuh.
  uint32_t tickets;
  uint32_t finished_pieces;
  uint32_t merging_blocks;
};

// The softmax of a partial result, whose output is not yet divided by `sum`.
struct alignas(8) RowTotal {
  float max;  // In log2 units; -inf if the row saw nothing.
  float sum;
};

// A plan's workspace.
struct Work {
  WorkCounts* counts;
  Sequence* sequences;
  Fault* faults;  // For each sequence, why it is kFaulty.
  Span* spans;
  NarrowPiece* narrow_pieces;
  WidePiece* wide_pieces;  // In the order in which they should start.
  MergeTask* merge_tasks;
  Query* shared_queries;
  uint64_t* arrivals;  // For each narrow block; see narrow/arrivals.cuh.
  Counters* counters;
  float* folds;  // For each wide block, the result of its piece's earlier segments.
  RowTotal* partial_totals;
  float* partial_outputs;  // [rows][value_dim]
  int32_t slot_rows;       // Partial rows for one narrow piece.
};

}  // namespace quire::cuda
