// What the planner keeps while it runs: a table for each of its stages, and a few totals.

#pragma once

#include <cstddef>
#include <cstdint>

#include "kernels/cuda/common/mask.h"
#include "kernels/cuda/planner/params.h"

namespace quire::cuda {

// Some queries against some keys, on every KV head. Job s is sequence s against the keys that it
// shares with no other. The jobs after those are groups of sequences against a prefix.
struct Job {
  int32_t sequence;        // Whose page table has the keys.
  int32_t shared_queries;  // As in Piece.
  int32_t rows;            // On each KV head; 0 if there is nothing to do.
  KeyRange keys;
  bool is_wide;
  bool is_partial;  // Other jobs have more keys for the same rows.

  QUIRE_PORTABLE bool is_group() const { return shared_queries != kNone; }
};

// Where a narrow job lies on the line that is cut into spans.
struct LinePlace {
  int32_t first_tick;
  int32_t first_piece;
  int32_t partial_row;  // If the job is partial, for its pieces that are not cut.
  int32_t first_task;   // If it is that of a group's member, which has a merge task for each query.
};

// How a wide job is cut.
struct Cut {
  int32_t tiles;  // Of its longest piece, before that.
  int32_t parts;
  int32_t partial_row;
};

// Row i is about the i-th wide job.
struct QueueRow {
  int32_t job;          // In the order of the jobs.
  int32_t ranked_job;   // In the order of the queue.
  int32_t first_piece;  // Of ranked_job.
};

// A sequence's place in one group.
struct Seat {
  int32_t job;
  int32_t first_query;
};

// The groups that a sequence is in, outermost first.
struct Membership {
  int32_t levels;
  Seat seats[kPrefixLevels];  // NOLINT(modernize-avoid-c-arrays): for device code.
};

// What every sequence reads of every other while groups are formed, in one load.
struct alignas(16) Peer {
  int32_t root;   // The first sequence with the same next pages, or kNone.
  int32_t start;  // Its first key that is in no group yet.
  int32_t reach;  // How many keys it has in common with the root.
  int32_t q_len;
};

// A sequence while the groups of one level are being formed; see prefixes.h.
struct Candidate : Peer {
  int32_t parent;  // These two are the survey's.
  int32_t common;
  int32_t leader;
  int32_t first_query;
  // In a leader, for its group.
  int32_t best_offer;
  int32_t queries;
  int32_t job;
};

inline constexpr int kMaxSharingSequences = 1024;

class Tables {
 public:
  static constexpr size_t Bytes(int32_t count, bool shares_prefixes) {
    const size_t sharing = shares_prefixes ? Min(count, kMaxSharingSequences) : 0;
    return (count * (sizeof(Sequence) + kJobBytes)) +
           (sharing * (kJobBytes + sizeof(Membership) + sizeof(Candidate)));
  }

  // There are no more groups than sequences.
  QUIRE_PORTABLE Tables(char* memory, int32_t count, bool shares_prefixes) : memory_(memory) {
    const int32_t sharing = shares_prefixes ? Min(count, kMaxSharingSequences) : 0;
    Take(candidates, sharing);  // First, since it is the most aligned.
    Take(sequences, count);
    Take(jobs, count + sharing);
    Take(places, count + sharing);
    Take(cuts, count + sharing);
    Take(queue, count + sharing);
    Take(memberships, sharing);
  }

  Sequence* sequences;
  Job* jobs;
  LinePlace* places;
  Cut* cuts;
  QueueRow* queue;
  Membership* memberships;
  Candidate* candidates;

 private:
  static constexpr size_t kJobBytes =
      sizeof(Job) + sizeof(LinePlace) + sizeof(Cut) + sizeof(QueueRow);

  template <typename Row>
  QUIRE_PORTABLE void Take(Row*& table, int32_t rows) {
    table = reinterpret_cast<Row*>(memory_);
    memory_ += rows * sizeof(Row);
  }

  char* memory_;
};

// A sum beyond 32 bits, from the 32-bit atomics that shared memory has.
struct Tally {
  int32_t high;
  int32_t low;

  template <typename Block>
  QUIRE_PORTABLE void Add(int64_t amount) {
    Block::Add(&high, static_cast<int32_t>(amount >> 12));
    Block::Add(&low, static_cast<int32_t>(amount & 0xFFF));
  }
  QUIRE_PORTABLE float value() const {
    return (4096 * static_cast<float>(high)) + static_cast<float>(static_cast<uint32_t>(low));
  }
};

// Over the narrow jobs, for one KV head and before any cut. A tile counts as a step's ticks.
struct NarrowLoad {
  Tally tile_ticks;
  int32_t pieces;
  int32_t longest;  // In tiles.
  int32_t most_rows;
  int32_t partial_rows;  // Of the partial jobs, on all heads.
};

// Over the wide jobs, before any cut.
struct WideLoad {
  Tally tiles;
  int32_t pieces;
  int32_t longest;
};

struct StepLoad {
  NarrowLoad narrow;
  WideLoad wide;
};

// How many ways to cut the wide jobs are compared.
inline constexpr int kCutsTried = 32;

// All zero at the start.
// NOLINTBEGIN(modernize-avoid-c-arrays): device code has no std::array.
struct Totals {
  StepLoad load;
  WorkCounts counts;
  int32_t has_bad_offsets;
  int32_t has_parents;
  int32_t cut_pieces[kCutsTried];
  int32_t cut_rows[kCutsTried];
};
// NOLINTEND(modernize-avoid-c-arrays)

}  // namespace quire::cuda
