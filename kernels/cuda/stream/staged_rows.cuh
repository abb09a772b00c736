// The readers' output on its way out, in fp32 and row by row. The first 16 rows pass through a
// reader's last stage, and the rest through its queries' buffer. All the warps that read one head,
// in any block of the cluster, then take its rows in turn, and add each up over their readers.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/results.cuh"
#include "kernels/cuda/stream/products.cuh"

namespace quire::cuda {

template <typename Config>
struct StagedRows {
  static constexpr int kDim = Config::kValueDim;
  static constexpr int kRowBytes = kDim * sizeof(float);
  static_assert(16 * kRowBytes <= Min(Config::kStageBytes, Config::kQueryBytes));

  // The XOR keeps the lanes of a store in different banks.
  static QUIRE_DEVICE uint32_t Offset(int row, int column) {
    return (row % 16 * kRowBytes) + ((column ^ ((row & 6) * 4)) * sizeof(float));
  }

  QUIRE_DEVICE uint32_t BufferOf(int row) const {
    return row < 16 ? memory.stage() : memory.queries();
  }

  // By `warp` of the reader, whose warps have all finished with both buffers.
  template <int kRows>
  QUIRE_DEVICE void Put(int warp,
                        const typename StreamProducts<Config, kRows>::Output& output) const {
    using Products = StreamProducts<Config, kRows>;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
      const uint32_t offset = Offset(2 * (Lane() % 4), (16 * warp) + Products::OutputDim(half));
#pragma unroll
      for (int c = 0; c < kRows / 4; ++c) {
        const int rows_on = (8 * (c / 2)) + (c % 2);
        float* to = &SharedAt<float>(BufferOf(rows_on) + offset) + (rows_on % 16 * kDim);
#pragma unroll
        for (int block = 0; block < Products::kBlocks; ++block) {
          to[64 * block] = output[block][(4 * (c / 2)) + (2 * half) + (c % 2)];
        }
      }
    }
  }

  const ReaderMemory<Config>& memory;
};

// One warp's rows of a piece. Each lane stands for one of them in one of the head's readers, its
// source: there are never more such pairs than lanes. All that does not depend on the keys is
// worked out beforehand, while those load.
template <typename Config>
class RowShare {
 public:
  QUIRE_DEVICE RowShare(const AttendParams& params, const NarrowPiece& piece,
                        const ReaderTiles<Config>& tiles, int reader, int warp)
      : sources_(tiles.readers),
        source_shift_(BitWidth(sources_ - 1)),
        first_row_((warp * sources_) + tiles.place),
        own_row_(RowAt(Lane() >> source_shift_)),
        end_(params, RowOf(params, piece, tiles.head, own_row_), tiles.head) {
    const int source = Min(own_source(), sources_ - 1);
    rank_ = source >> int{tiles.shares_head};
    reader_ = tiles.shares_head ? source % 2 : reader;
    if (Uniform(piece.partial_row) == kNone) {
      to_ = AddressOf(params.output, RowOf(params, piece, tiles.head, own_row_));
    } else {
      to_ = reinterpret_cast<char*>(PartialOutput(params, PartialRow(piece, tiles.head)));
    }
  }

  // As output, or as a part. REQUIRES: the cluster has met since its readers staged their rows.
  QUIRE_DEVICE void Store(const AttendParams& params, const NarrowPiece& piece, int head,
                          const ReaderMemory<Config>& memory) const {
    const int rows = Uniform(piece.rows);
    if (first_row_ >= rows) return;
    const RowTotal& staged = memory.block.readers[reader_].totals[own_row_ % kStreamRows];
    const float2 own = LoadFromBlock(rank_, reinterpret_cast<const float2&>(staged));
    RowTotal total = {OverSources(own.x, [](float a, float b) { return fmaxf(a, b); })};
    const bool exists = own_source() < sources_;
    float weight = exists ? Exp2(own.x - Baseline(total.max)) : 0;
    total.sum = OverSources(weight * own.y, [](float a, float b) { return a + b; });

    const bool leads = own_source() == 0 && own_row_ < rows;
    const bool is_final = Uniform(piece.partial_row) == kNone;
    if (is_final) {
      weight *= end_.Finish(params, total, leads);
    } else if (leads) {
      params.work.partial_totals[PartialRow(piece, head)] = total;
    }

    const uint32_t base = InBlock(rank_, memory.start_of(reader_));
    const int column = 4 * (Lane() % kRowLanes);
#pragma unroll 1
    for (int first = 0; RowAt(first) < rows; first += kRowsAtOnce) {
      const int index = first + (Lane() / kRowLanes);
      const int row = RowAt(index) % kStreamRows;
      const Source source = {base, weight, index << source_shift_,
                             Staged{memory}.BufferOf(row) - memory.start_of(memory.reader) +
                                 Staged::Offset(row, column)};
      float4 sums[kFours] = {};
      if (sources_ <= 2) {
        Add<2>(source, 0, sums);
      } else {
#pragma unroll 1
        for (int from = 0; from < sources_; from += kBatch) Add<kBatch>(source, from, sums);
      }
      StoreFours<4 * kRowLanes>(is_final ? params.output_type : Element::kFloat,
                                FromLane(to_, source.first_lane), column,
                                RowAt(index) < rows ? params.shape.value_dim : 0, sums);
    }
  }

 private:
  using Staged = StagedRows<Config>;
  static constexpr int kRowLanes = Min(Config::kValueDim / 4, kWarpSize);
  static constexpr int kFours = Config::kValueDim / 4 / kRowLanes;  // For each of those lanes.
  static constexpr int kRowsAtOnce = kWarpSize / kRowLanes;
  static constexpr int kBatch = kFours == 1 ? 8 : 4;  // Sources in flight.

  struct Source {
    uint32_t base;  // These two are the lane's own.
    float weight;
    int first_lane;   // Of the row that is being added.
    uint32_t offset;  // Of the lane's columns of it.
  };

  QUIRE_DEVICE int RowAt(int index) const { return first_row_ + (4 * sources_ * index); }
  QUIRE_DEVICE int own_source() const { return Lane() & ((1 << source_shift_) - 1); }

  QUIRE_DEVICE int PartialRow(const Piece& piece, int head) const {
    return piece.partial_row + ((head - piece.kv_head) * piece.rows) + own_row_;
  }

  template <typename Combine>
  QUIRE_DEVICE float OverSources(float value, Combine combine) const {
#pragma unroll 1
    for (int mask = 1; mask < sources_; mask *= 2) value = combine(value, FromLaneXor(value, mask));
    return value;
  }

  // Past the last source, the lanes have some other address that can be read.
  template <int kCount>
  QUIRE_DEVICE void Add(const Source& source, int first, float4 (&sums)[kFours]) const {
    float4 fours[kCount][kFours];
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const uint32_t from = FromLane(source.base, first + i) + source.offset;
#pragma unroll
      for (int j = 0; j < kFours; ++j) {
        fours[i][j] = LoadInCluster<float4>(from + (j * kRowLanes * sizeof(float4)));
      }
    }
#pragma unroll
    for (int i = 0; i < kCount; ++i) {
      const float weight = FromLane(source.weight, source.first_lane + first + i);
      if (first + i >= sources_) continue;
#pragma unroll
      for (int j = 0; j < kFours; ++j) sums[j] = AddScaled(sums[j], fours[i][j], weight);
    }
  }

  int sources_;
  int source_shift_;
  int first_row_;
  int own_row_;
  RowEnd end_;
  int rank_;  // These two are of the lane's source.
  int reader_;
  char* to_;
};

}  // namespace quire::cuda
