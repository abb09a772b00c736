// A narrow block's share of the step: its pieces, and a cursor over their tiles.

#pragma once

#include "kernels/cuda/common/mask.h"
#include "kernels/cuda/common/store_token.cuh"
#include "kernels/cuda/params.h"
#include "kernels/cuda/ptx/grid.cuh"

namespace quire::cuda {

class Span {
 public:
  // Waits for the kernel before, whose results the call may need, and only then lets the next one
  // start: a wide kernel that follows relies on that order.
  QUIRE_DEVICE explicit Span(const AttendParams& params) : pieces_(params.work.narrow_pieces) {
    PrefetchParams(params);
    WaitForPreviousKernel();
    LetNextKernelStart();
    first_ = pieces_[blockIdx.x];
  }

  QUIRE_DEVICE bool empty() const { return first_.rows == 0 && first_.more == 0; }
  QUIRE_DEVICE int size() const { return 1 + first_.more; }
  QUIRE_DEVICE const Piece& front() const { return first_; }

  // REQUIRES: index > 0.
  QUIRE_DEVICE const Piece& operator[](int index) const { return pieces_[first_.next + index - 1]; }

  // Writes the new tokens that this block is about to read. No other block reads them.
  QUIRE_DEVICE void Append(const AttendParams& params) const {
    if (params.append.keys.data == nullptr) [[likely]] {
      return;
    }
    Piece piece = first_;
#pragma unroll 1
    for (int index = 1;; ++index) {
      // Left padding is in no piece, but is written all the same.
      const int begin = piece.key_begin <= piece.sequence.first_key ? 0 : piece.key_begin;
      if (piece.rows > 0) {
        AppendKeys(params, piece.sequence, {begin, piece.key_end}, piece.kv_head,
                   1 << piece.head_shift);
      }
      if (index == size()) break;
      piece = (*this)[index];
    }
    __syncthreads();
  }

 private:
  const Piece* pieces_;
  Piece first_;
};

// The tiles of one piece that fall to one of the block's readers. The readers are dealt to the
// piece's heads, and those of one head take its tiles in turn.
template <int kKeys>
struct TileCursor {
  QUIRE_DEVICE TileCursor(const Piece& piece, int reader, int readers)
      : table(piece.sequence.table),
        keys(KeysOf(piece)),
        head(piece.kv_head + (reader & ((1 << piece.head_shift) - 1))),
        first_key((piece.key_begin & -kKeys) + ((reader >> piece.head_shift) * kKeys)),
        step((readers >> piece.head_shift) * kKeys) {}

  QUIRE_DEVICE bool done() const { return first_key >= keys.end || keys.begin >= keys.end; }
  QUIRE_DEVICE void Advance() { first_key += step; }

  int64_t table;
  KeyRange keys;
  int head;
  int first_key;  // Of the current tile.
  int step;
};

// A reader's tiles in every piece of a span. Loads follow it, so they run on into the next piece
// while this one is being finished.
template <int kKeys>
class SpanCursor {
 public:
  QUIRE_DEVICE SpanCursor(const Span& span, int reader, int readers)
      : span_(span), tile_(span.front(), reader, readers), reader_(reader), readers_(readers) {
    SkipFinishedPieces();
  }

  QUIRE_DEVICE const TileCursor<kKeys>& tile() const { return tile_; }

  // REQUIRES: !tile().done().
  QUIRE_DEVICE void Advance() {
    tile_.Advance();
    SkipFinishedPieces();
  }

  // The table entry for key `offset` of the current tile.
  QUIRE_DEVICE uint64_t Entry(const Cache& cache, const PagedTensor& tensor, int offset) const {
    const int key = tile_.first_key + offset;
    return ReadEntry(cache.paging, tensor.entries, tile_.table, key, tile_.keys.Contains(key));
  }

  QUIRE_DEVICE const char* Row(const Cache& cache, const PagedTensor& tensor, uint64_t entry,
                               int offset) const {
    return FollowEntry(cache.paging, tensor, entry, tile_.first_key + offset, tile_.head);
  }

 private:
  QUIRE_DEVICE void SkipFinishedPieces() {
    while (tile_.done() && next_piece_ < span_.size()) [[unlikely]] {
      tile_ = TileCursor<kKeys>(span_[next_piece_++], reader_, readers_);
    }
  }

  const Span& span_;
  TileCursor<kKeys> tile_;
  int reader_;
  int readers_;
  int next_piece_ = 1;
};

}  // namespace quire::cuda
