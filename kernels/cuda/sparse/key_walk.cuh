// A lane's way through a piece's share of one list: the key for its row of each tile.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/faults.cuh"
#include "kernels/cuda/ptx/copy.cuh"
#include "kernels/cuda/sparse/pieces.h"

namespace quire::cuda {

template <int kKeys>
class KeyWalk {
 public:
  // By a whole warp.
  QUIRE_DEVICE KeyWalk(const AttendParams& params, const SparseParams& sparse,
                       const SparsePiece& piece, int list_number, int row)
      : list_(sparse.lists[list_number]),
        keys_(list_.slots == kNone ? KeysOf(piece) : KeyRange{0, list_.slots}) {
    const KeyRange share = ShareOf<kKeys>(sparse, piece, list_number);
    place_ = share.begin + row;
    end_ = piece.rows > 0 && IsSound(params, piece.sequence) ? share.end : 0;
    const QueryRow token = {RowOf(params.shape, piece.sequence, 0, piece.first_row).query,
                            piece.kv_head};
    entries_ = reinterpret_cast<const int32_t*>(AddressOf(list_.entries, token));
    LoadEntry();
    if (has_entries() && share.begin < end_) {
      const int first = list_.span.Divide(share.begin);
      const int end = list_.span.DivideUp(end_);
      if (first + (LaneHere() * kWarpSize) < end) {
        PrefetchToL2(reinterpret_cast<const char*>(entries_ + first + (LaneHere() * kWarpSize)));
      }
      const int count = list_.counts.data != nullptr
                            ? *reinterpret_cast<const int32_t*>(AddressOf(list_.counts, token))
                            : EndOfEntries(first, end);
      end_ = Min(end_, Clamp(count, 0, end) * list_.span.value());
    }
    tiles_ = CeilDiv(Max(end_ - share.begin, 0), kKeys);
  }

  QUIRE_DEVICE int tiles() const { return tiles_; }

  // For each tile in turn, and then as often as is convenient. kNone if the row has no key.
  QUIRE_DEVICE int Next() {
    const int64_t key = (int64_t{entry_} * list_.span.value()) + list_.span.Remainder(place_);
    const bool exists = place_ < end_ && key >= keys_.begin && key < keys_.end;
    place_ += kKeys;
    LoadEntry();
    return exists ? static_cast<int>(key) : kNone;
  }

 private:
  QUIRE_DEVICE bool has_entries() const { return list_.entries.data != nullptr; }

  QUIRE_DEVICE void LoadEntry() {
    entry_ =
        static_cast<int32_t>(LoadIf(has_entries() && place_ < end_,
                                    entries_ + list_.span.Divide(place_), keys_.begin + place_));
  }

  // One past the last that is not negative: a short context leaves most of a list as padding.
  QUIRE_DEVICE int EndOfEntries(int first, int end) const {
    constexpr int kLoads = 4;
#pragma unroll 1
    for (; end > first; end -= kLoads * kWarpSize) {
      int found = 0;
#pragma unroll
      for (int i = kLoads; i > 0; --i) {
        const int at = end - (i * kWarpSize) + LaneHere();
        if (static_cast<int32_t>(LoadIf(at >= first, entries_ + at, ~0U)) >= 0) found = at + 1;
      }
      found = __reduce_max_sync(kAllLanes, found);
      if (found > 0) return found;
    }
    return 0;
  }

  const KeyList& list_;
  KeyRange keys_;
  const int32_t* entries_;
  int place_;
  int end_;
  int entry_;
  int tiles_;
};

// A key on its way to being an address. A list of slots has no table, and so is its own.
struct PendingRow {
  PendingRow() = default;
  QUIRE_DEVICE PendingRow(const Cache& cache, const PagedTensor& tensor, int64_t table, int key)
      : entry(ReadEntry(cache.paging, tensor.entries, table, key, key != kNone)),
        in_page(cache.paging.page_size.Remainder(Max(key, 0))) {}

  QUIRE_DEVICE const char* Follow(const Cache& cache, const PagedTensor& tensor, int head) const {
    return RowInPage(cache.paging, tensor, entry, in_page, head);
  }

  uint64_t entry;
  int in_page;
};

QUIRE_DEVICE int64_t TableOf(const KeyList& list, const Piece& piece) {
  return list.slots == kNone ? piece.sequence.table : 0;
}

}  // namespace quire::cuda
