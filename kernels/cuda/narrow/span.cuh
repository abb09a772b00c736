// A narrow block's share of the step: its pieces, and a cursor over their tiles.

#pragma once

#include "kernels/cuda/common/faults.cuh"
#include "kernels/cuda/common/mask.h"
#include "kernels/cuda/common/records.cuh"
#include "kernels/cuda/common/store_token.cuh"
#include "kernels/cuda/params.h"
#include "kernels/cuda/planner/lanes.cuh"
#include "kernels/cuda/ptx/grid.cuh"

namespace quire::cuda {

// Checks the pages of a piece that has no planner, and does its share of any append. By the first
// `threads` of the block, which must be all if the call appends.
QUIRE_DEVICE void PreparePiece(const AttendParams& params, NarrowPiece& piece, int threads) {
  // A lone sequence's new tokens are written by the block that is about to read them. One that
  // writes must know that all the sequence's pages are sound, and any other only its own.
  Sequence& sequence = piece.sequence;
  const bool appends =
      params.append.keys.data != nullptr && piece.key_end > sequence.kv_len - sequence.q_len;
  const bool is_sound = ArePagesSound<1>(
      params, sequence, appends ? KeysOf(sequence) : KeysOf(piece), Thread(), threads);
  if (SyncAndVote(0, threads, !is_sound)) sequence.pool_entries = kFaulty;
  if (appends && IsSound(params, sequence)) [[unlikely]] {
    // Left padding is in no piece, but is written all the same.
    const int begin = piece.key_begin <= sequence.first_key ? 0 : piece.key_begin;
    AppendKeys(params, sequence, {begin, piece.key_end}, piece.kv_head, 1 << piece.head_shift);
    __syncthreads();
  }
}

class OwnSpan {
 public:
  // By the whole block, as is WaitForInputs, which must follow.
  QUIRE_DEVICE OwnSpan(const AttendParams& params, bool is_direct)
      : pieces_(params.work.narrow_pieces) {
    if (is_direct) {
      PrefetchBatch(params.batch);
      WaitForPreviousKernel();
      LetNextKernelStart();
      const BatchLanes lanes(params);
      span_ = {DirectNarrowPiece(params, lanes, static_cast<int>(blockIdx.x)), 0, 0};
      if (blockIdx.x == 0 && Thread() < kWarpSize && lanes.has_faults()) lanes.HandleFaults();
      if (!empty()) PreparePiece(params, span_.first, static_cast<int>(blockDim.x));
    } else {
      Read(params);
    }
  }

  // Waits for the kernel before, whose results the call may need, and only then lets the next one
  // start: a wide kernel that follows relies on that order.
  QUIRE_DEVICE void WaitForInputs(const AttendParams& params) const {
    WaitForPreviousKernel();
    LetNextKernelStart();
    HandleFaults(params, pool_entries_, Thread(), static_cast<int>(blockDim.x));
  }

  QUIRE_DEVICE bool empty() const { return span_.first.rows == 0; }
  QUIRE_DEVICE int size() const { return 1 + span_.more; }
  QUIRE_DEVICE const NarrowPiece& front() const { return span_.first; }
  QUIRE_DEVICE const Span& record() const { return span_; }

  // REQUIRES: index > 0.
  QUIRE_DEVICE const NarrowPiece& operator[](int index) const {
    return pieces_[span_.next + index - 1];
  }

  // Whether the step has merge tasks, and no later kernel to do them.
  QUIRE_DEVICE bool ends_in_merge() const { return ends_in_merge_; }

 private:
  QUIRE_DEVICE void Read(const AttendParams& params) {
    span_ = LoadRecord(params.work.spans + blockIdx.x);
    const WorkCounts counts = LoadRecord(params.work.counts);
    PrefetchParams<offsetof(AttendParams, mask)>(params);
    if (span_.first.rows == 0 && span_.more > 0) [[unlikely]] {
      span_ = {LoadRecord(pieces_ + span_.next), span_.next + 1, span_.more - 1};
    }
    ends_in_merge_ = params.narrow_merges && counts.merge_tasks > 0;
    pool_entries_ = counts.pool_entries;
    PrefetchEntry(params.cache.paging, params.cache.keys.entries, span_.first.sequence.table,
                  span_.first.key_begin);
  }

  const NarrowPiece* pieces_;
  Span span_;
  bool ends_in_merge_ = false;
  uint32_t pool_entries_ = 0;
};

// Steps through one piece for one of the block's readers. The readers are dealt to the piece's
// heads. Those of one head are its lanes, and in each step take one tile each.
template <int kKeys>
struct TileCursor {
  QUIRE_DEVICE TileCursor(const NarrowPiece& piece, int reader, int readers)
      : table(piece.sequence.table),
        keys(KeysOf(piece)),
        head(piece.kv_head + (reader & ((1 << piece.head_shift) - 1))),
        lane(reader >> piece.head_shift),
        step_key(piece.key_begin & -kKeys),
        step_keys((readers >> piece.head_shift) * kKeys) {}

  QUIRE_DEVICE bool done() const { return step_key >= keys.end || keys.begin >= keys.end; }
  QUIRE_DEVICE void Advance() { step_key += step_keys; }

  // The first key of a lane's tile, which may lie past the end. A tile falls to the same lane
  // wherever the piece begins, as batch invariance needs.
  QUIRE_DEVICE int FirstKeyOf(int some_lane) const {
    return step_key + (((some_lane * kKeys) - step_key) & (step_keys - 1));
  }
  QUIRE_DEVICE int first_key() const { return FirstKeyOf(lane); }

  int64_t table;
  KeyRange keys;
  int head;
  int lane;
  int step_key;  // The first of the current step.
  int step_keys;
};

// A reader's tiles in every piece of a span. Loads follow it, so they run on into the next piece
// while this one is being finished.
template <int kKeys>
class SpanCursor {
 public:
  QUIRE_DEVICE SpanCursor(const OwnSpan& span, int reader, int readers)
      : span_(span), tile_(span.front(), reader, readers), reader_(reader), readers_(readers) {}

  // REQUIRES: the span's inputs are ready.
  QUIRE_DEVICE void Start() { SkipFinishedPieces(); }

  QUIRE_DEVICE bool done() const { return tile_.done(); }
  QUIRE_DEVICE bool has_tile() const { return tile_.first_key() < tile_.keys.end; }

  // REQUIRES: !done().
  QUIRE_DEVICE void Advance() {
    tile_.Advance();
    SkipFinishedPieces();
  }

  // The table entry for key `offset` of the current tile.
  QUIRE_DEVICE uint64_t Entry(const Cache& cache, const PagedTensor& tensor, int offset) const {
    const int key = tile_.first_key() + offset;
    return ReadEntry(cache.paging, tensor.entries, tile_.table, key, tile_.keys.Contains(key));
  }

  QUIRE_DEVICE const char* Row(const Cache& cache, const PagedTensor& tensor, uint64_t entry,
                               int offset) const {
    return FollowEntry(cache.paging, tensor, entry, tile_.first_key() + offset, tile_.head);
  }

 private:
  QUIRE_DEVICE void SkipFinishedPieces() {
    while (tile_.done() && next_piece_ < span_.size()) [[unlikely]] {
      tile_ = TileCursor<kKeys>(span_[next_piece_++], reader_, readers_);
    }
  }

  const OwnSpan& span_;
  TileCursor<kKeys> tile_;
  int reader_;
  int readers_;
  int next_piece_ = 1;
};

}  // namespace quire::cuda
