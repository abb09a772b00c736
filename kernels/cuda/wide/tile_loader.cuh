// A loader warp on Hopper fills its part of a 16-bit tile of K or V.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/page_walk.h"
#include "kernels/cuda/wide/gather.cuh"
#include "kernels/cuda/wide/pipeline.cuh"

namespace quire::cuda {

struct TileBuffer {
  const PagedTensor& tensor;
  const TensorMaps::Map& map;
  uint32_t tile;
  Handoff& handoff;  // With one writer.
  Barrier& landed;   // The warp's own, for copies that it must finish by hand.
  bool has_values;
  uint32_t staging = 0;  // Room for the tile's FP8 bytes, if the kernel has that to spare.
  int first_panel = 0;
  int extra_panel = kNone;  // One more, anywhere in the tile.
};

// How often a warp has filled its buffer, and how often it has waited for its own copies.
struct LoadCounts {
  int uses = 0;
  int landings = 0;
};

// Fills kPanels panels of kKeys keys. FP8 becomes fp16.
template <bool kFp8, bool kIsStaged, int kKeys, int kPanels>
class TileLoader {
 public:
  QUIRE_DEVICE TileLoader(const AttendParams& params, int box_tokens, const TileBuffer& buffer,
                          LoadCounts& counts)
      : params_(params),
        box_tokens_(box_tokens),
        buffer_(buffer),
        use_(counts.uses),
        landings_(counts.landings) {}

  // Each call is the buffer's next use.
  QUIRE_DEVICE void Load(const Piece& piece, int first_key) {
    if (box_tokens_ > 0) {
      CopyBoxes(piece, first_key);
    } else {
      Gather(piece, first_key);
    }
    ++use_;
  }

 private:
  static constexpr int kPanelStride = kKeys * kPanelBytes;
  // In the cache's own type.
  static constexpr int kBoxRowBytes = kFp8 ? kPanelDims : kPanelBytes;

  QUIRE_DEVICE bool has_extra() const { return buffer_.extra_panel != kNone; }

  template <typename Visit>
  QUIRE_DEVICE void ForEachPanel(Visit visit) const {
#pragma unroll
    for (int panel = 0; panel < kPanels; ++panel) visit(buffer_.first_panel + panel);
    if (has_extra()) visit(buffer_.extra_panel);
  }

  QUIRE_DEVICE uint32_t Panel(int panel) const { return buffer_.tile + (panel * kPanelStride); }

  // Without staging, a panel's FP8 bytes land in its second half.
  QUIRE_DEVICE uint32_t Landing(int panel) const {
    if (kIsStaged) return buffer_.staging + (panel * kKeys * kBoxRowBytes);
    return Panel(panel) + kPanelStride - (kKeys * kBoxRowBytes);
  }

  // A box with none of the sequence's keys comes from page -1, which is outside the map and so all
  // zeros. A box with some has other rows too, and those may be NaN: the mask hides them among
  // keys, but among values they must be cleared.
  QUIRE_DEVICE void CopyBoxes(const Piece& piece, int first_key) {
    const Paging& paging = params_.cache.paging;
    const KeyRange own = {piece.sequence.first_key - first_key, piece.sequence.end_key - first_key};
    const int row = LaneHere() * box_tokens_;
    const Indices entries = buffer_.tensor.entries;
    const bool is_wanted = row < Min(own.end, kKeys) && row + box_tokens_ > own.begin;
    const uint64_t entry =
        ReadEntry(paging, entries, piece.sequence.table, first_key + row, is_wanted);
    int page = IsInPool(paging, entry) ? static_cast<int>(PageOf(paging, entry)) : -1;
    int token = paging.page_size.Remainder(first_key + row);
    if (!entries) {
      // A ragged tensor is mapped as one long page.
      token = Max(page, 0);
      page = Min(page, 0);
    }
    const int head = piece.kv_head;
    const bool clears = buffer_.has_values && (own.begin > 0 || own.end < kKeys);
    const bool finishes_by_hand = kFp8 || Uniform(clears);
    Barrier& barrier = finishes_by_hand ? buffer_.landed : buffer_.handoff.full;

    if (kFp8 && !kIsStaged && row < kKeys) {
      // The copy cannot start before the buffer is free, and is then on the critical path.
      ForEachPanel(
          [&](int panel) { PrefetchBox(buffer_.map, panel * kPanelDims, token, head, page); });
    }
    __syncwarp();
    if (!kIsStaged) buffer_.handoff.WaitUntilEmpty(use_);
    if (row == 0) barrier.ArriveExpecting((kPanels + int{has_extra()}) * kKeys * kBoxRowBytes);
    __syncwarp();
    if (row < kKeys) {
      ForEachPanel([&](int panel) {
        CopyBox(Landing(panel) + (row * kBoxRowBytes), buffer_.map, panel * kPanelDims, token, head,
                page, barrier);
      });
    }
    __syncwarp();
    if (!finishes_by_hand) return;

    barrier.Wait(kFp8 ? use_ : landings_++);
    if (kIsStaged) buffer_.handoff.WaitUntilEmpty(use_);
    if constexpr (kFp8) Widen();
    if (clears) {
      ClearRows(Max(own.begin - box_tokens_, 0), own.begin);
      ClearRows(own.end, Min(own.end + box_tokens_, kKeys));
    }
    FenceAsyncProxy();
    buffer_.handoff.full.ArriveAsWarp();
  }

  // A lane takes eight bytes at a time. In place, what is written never passes what has been read.
  QUIRE_DEVICE void Widen() const {
    constexpr int kRowsAtOnce = kWarpSize / kPanelChunks;
    constexpr int kBatch = kKeys % 32 == 0 && kPanels > 1 ? 8 : 4;
    const int lane = LaneHere();
#pragma unroll 1
    for (int i = 0; i < kPanels + int{has_extra()}; ++i) {
      const int panel = i < kPanels ? buffer_.first_panel + i : buffer_.extra_panel;
      uint32_t from = Landing(panel) + (lane * sizeof(uint2));
      uint32_t to = Panel(panel) + ChunkOffset<kKeys>(lane / kPanelChunks, lane % kPanelChunks);
#pragma unroll 1
      for (int row = 0; row < kKeys; row += kBatch * kRowsAtOnce) {
        uint2 bytes[kBatch];
#pragma unroll
        for (int j = 0; j < kBatch; ++j)
          bytes[j] = LoadShared(from + (j * kRowsAtOnce * kBoxRowBytes));
        if (!kIsStaged) __syncwarp();
#pragma unroll
        for (int j = 0; j < kBatch; ++j) {
          const uint2 low = ByConversion()(bytes[j].x);
          const uint2 high = ByConversion()(bytes[j].y);
          // Four rows further on, the swizzle flips the chunk's top bit.
          StoreShared((to ^ (j % 2 * 4 * kChunkBytes)) + (j * kRowsAtOnce * kPanelBytes),
                      {low.x, low.y, high.x, high.y});
        }
        from += kBatch * kRowsAtOnce * kBoxRowBytes;
        to += kBatch * kRowsAtOnce * kPanelBytes;
      }
    }
    __syncwarp();
  }

  QUIRE_DEVICE void ClearRows(int begin, int end) const {
#pragma unroll 1
    for (int chunk = (begin * kPanelChunks) + LaneHere(); chunk < Max(end, 0) * kPanelChunks;
         chunk += kWarpSize) {
      ForEachPanel([&](int panel) { StoreShared(Panel(panel) + (chunk * kChunkBytes), {}); });
    }
    __syncwarp();
  }

  QUIRE_DEVICE void Gather(const Piece& piece, int first_key) const {
    constexpr int kRows = kKeys % kWarpSize == 0 ? kWarpSize : 16;
    const PagedTensor& tensor = buffer_.tensor;
    int key = first_key + (LaneHere() % kRows);
    uint64_t entry = ReadKeyEntry(params_, tensor, piece, key);
    buffer_.handoff.WaitUntilEmpty(use_);
#pragma unroll 1
    for (uint32_t rows = buffer_.tile; rows != buffer_.tile + kPanelStride;
         rows += kRows * kPanelBytes) {
      const char* row = FollowEntry(params_.cache.paging, tensor, entry, key, piece.kv_head);
      key += kRows;
      entry = ReadKeyEntry(params_, tensor, piece, key);
      KeyGather<kKeys, kRows, kPanels>::Start(kFp8, tensor, row, buffer_.first_panel, rows);
      if (has_extra())
        KeyGather<kKeys, kRows, 1>::Start(kFp8, tensor, row, buffer_.extra_panel, rows);
    }
    CommitCopies();
    WaitForCopies<0>();
    if constexpr (kFp8) {
      WidenInPlace<Element::kHalf, kPanels * kKeys>(Panel(buffer_.first_panel), ByConversion());
      if (has_extra())
        WidenInPlace<Element::kHalf, kKeys>(Panel(buffer_.extra_panel), ByConversion());
    }
    FenceAsyncProxy();
    buffer_.handoff.full.ArriveAsWarp();
  }

  const AttendParams& params_;
  int box_tokens_;
  const TileBuffer& buffer_;
  int& use_;
  int& landings_;
};

}  // namespace quire::cuda
