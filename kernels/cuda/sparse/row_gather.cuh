// A warp gathers its rows of a tile from a cache of any format, and leaves them as 16-bit panels.
// FP8 bytes land in the last of the panels that they will fill, and are widened in place.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/row_copy.cuh"
#include "kernels/cuda/sparse/fp8_rows.cuh"

namespace quire::cuda {

// For kRows rows of kPanels panels. Lane l gives row l % kRows, and a null one becomes zeros.
template <Element kType, int kKeys, int kRows, int kPanels>
class RowGather {
 public:
  QUIRE_DEVICE explicit RowGather(const Packing& packing) : packing_(packing) {}

  // `rows` is the address of the warp's first.
  static QUIRE_DEVICE void StartWide(uint32_t rows, const PagedTensor& tensor, const char* row) {
    Copy<kPanels>::Start(rows, row, tensor.row_bytes);
  }

  // The same for FP8, which then needs Widen. A plain cache's rows are multiplied by `scale`.
  QUIRE_DEVICE void StartFp8(uint32_t rows, const Cache& cache, const PagedTensor& tensor,
                             const char* row, int in_page, float scale) {
    rows_ = rows;
    const int words = row != nullptr && is_packed() ? packing_.scale_bytes / 4 : 0;
    const char* scales = row + ScalesOffset(cache, packing_, in_page);
#pragma unroll
    for (int i = 0; i < kPackedRounds; ++i) {
      scales_.words[i] = LoadIf(i < words, scales + (4 * i), __float_as_uint(scale));
    }
    if (!is_packed()) {
      Start<CeilDiv(kPanels, 2)>(cache, kPanels / 2, row, tensor.row_bytes);
      return;
    }
    Start<kPackedRounds>(cache, fp8_panels() / 2, row, kPackedRounds * kPanelBytes);
#pragma unroll 1
    for (int panel = fp8_panels(); panel < kPanels; ++panel) {
      const bool is_tail = row != nullptr && panel == fp8_panels();
      Start<1>(cache, panel, is_tail ? row + packing_.tail_offset : nullptr, kPanelBytes);
    }
  }

  // REQUIRES: the lane has waited for its copies.
  template <typename Way>
  QUIRE_DEVICE void Widen(Way way) {
    RoundShare<kKeys, kRows> share(LaneHere());
    if (is_packed()) scales_.Decode(packing_, share.half());
    __syncwarp();
#pragma unroll 1
    for (int round = 0; 2 * round < fp8_panels(); ++round) {
      share.Read(Panel((fp8_panels() / 2) + round));
      const float scale = scales_.Next();
      if ((2 * round) + share.half() < fp8_panels()) {
        share.template Widen<kType>(Panel(2 * round), scale, way);
      }
    }
  }

 private:
  template <int kCount>
  using Copy = RowCopy<kKeys, kRows, kCount * kPanelChunks, 2>;

  QUIRE_DEVICE bool is_packed() const { return kPanels > 2 * kPackedRounds && packing_.group > 0; }
  QUIRE_DEVICE int fp8_panels() const {
    return is_packed() ? packing_.fp8_elements / (kPanelBytes / 2) : kPanels;
  }
  QUIRE_DEVICE uint32_t Panel(int panel) const { return rows_ + (panel * kKeys * kPanelBytes); }

  template <int kCount>
  QUIRE_DEVICE void Start(const Cache& cache, int panel, const char* row, int bytes) const {
    if (cache.half_aligned) [[unlikely]] {
      Copy<kCount>::template Start<kChunkBytes / 2>(Panel(panel), row, bytes);
    } else {
      Copy<kCount>::Start(Panel(panel), row, bytes);
    }
  }

  const Packing& packing_;
  uint32_t rows_;
  RoundScales scales_;
};

}  // namespace quire::cuda
