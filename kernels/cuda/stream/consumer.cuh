// A reader's warpgroup attends to a piece, and the block's warpgroups store it.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/half_queries.cuh"
#include "kernels/cuda/common/results.cuh"
#include "kernels/cuda/merge/merge_rows.cuh"
#include "kernels/cuda/stream/softmax.cuh"
#include "kernels/cuda/stream/staged_rows.cuh"

namespace quire::cuda {

template <typename Config>
class StreamConsumer {
 public:
  QUIRE_DEVICE StreamConsumer(const AttendParams& params, uint32_t memory, int warp)
      : params_(params), memory_(memory, Config::kReaders == 1 ? 0 : warp / 4), warp_(warp % 4) {}

  QUIRE_DEVICE void Attend(const NarrowPiece& piece) {
    const ReaderTiles<Config> tiles(params_, piece, memory_.reader);
    LaneRow row(params_, piece, tiles.head);
    const auto find_share = [&] {
      return RowShare<Config>(params_, piece, tiles, memory_.reader, warp_);
    };
    const RowShare<Config> share = find_share();
    memory_.WaitForTile();
    const bool has_few_rows = Config::HasFewRows(piece);
    if constexpr (Config::kFp8) row.factor *= ConvertQueries(has_few_rows);
    if (has_few_rows) {
      AddTiles<Config::kFewRows>(piece, tiles, row);
    } else {
      AddTiles<kStreamRows>(piece, tiles, row);
    }
    if (warp_ == 0) {
      const float4 sums = memory_.own.by_warp[Lane()];
      memory_.own.totals[Lane()] = {row.max, (sums.x + sums.y) + (sums.z + sums.w)};
    }
    MeetCluster(0);
    (kKeepsShare ? share : find_share()).Store(params_, piece, tiles.head, memory_);
    MeetCluster(1);
    memory_.handoff().Release();
    memory_.queries_are_free().ArriveAsWarp();
    memory_.NextTile();
    memory_.NextPiece();
  }

  // For a piece that has just been stored as one of several parts.
  QUIRE_DEVICE void Merge(const NarrowPiece& piece, bool ends_span) const {
    const int heads = Config::kReaders == 1 ? 1 : 1 << Uniform(piece.head_shift);
    const int parts = Uniform(piece.parts);
    const MergeLanes lanes(Config::kValueDim, heads, Uniform(piece.rows), parts,
                           parts * params_.span_blocks * kThreads);
    const bool is_large = lanes.warps() > Config::kConsumerWarps;
    const int warp = warp_ + (4 * memory_.reader);
    const Arrivals arrivals(params_, piece);
    if (warp == 0) {
      const Waiting if_large = ends_span ? Waiting::kAll : Waiting::kOthers;
      const Mergers mergers = arrivals.Join(is_large ? if_large : Waiting::kNone);
      if (Lane() == 0) memory_.block.mergers = mergers;
    }
    Meet();
    struct OwnTask {
      MergeRows rows;
      PartList lists[1];
    };
    const auto task_of = [&](int index) {
      const int head = Min(index, heads - 1);
      OwnTask task = {{piece.sequence.index, piece.sequence.first_token, piece.kv_head + head,
                       piece.first_row, index < heads ? piece.rows : 0},
                      {SpanParts(piece.first_span, piece.parts, params_.work.slot_rows)}};
      task.lists[0].first += head * piece.rows;
      return task;
    };
    arrivals.Leave(is_large && warp == 0, [&] {
      const int rank = Uniform(memory_.block.mergers.rank);
      const int count = Uniform(memory_.block.mergers.count);
      if (rank >= count) return;
#pragma unroll 1
      for (int number = rank + (count * warp); number < lanes.warps();
           number += count * Config::kConsumerWarps) {
        MergeAsWarp(params_, lanes, number, task_of, [] {});
      }
    });
  }

 private:
  static constexpr int kThreads = Config::kConsumerWarps * kWarpSize;
  // Two readers of 256 columns have no registers to keep it in.
  static constexpr bool kKeepsShare =
      Config::kReaders * Config::kValueDim < 512 || Config::kIsLatent;

  static QUIRE_DEVICE void Meet() { SyncAt(kConsumersMeet, kThreads); }
  QUIRE_DEVICE void MeetCluster(int meeting) const {
    const int blocks = params_.span_blocks;
    Meet();
    if (blocks == 1) return;
    Barrier& barrier = memory_.block.cluster_meets[meeting];
    if (Thread() < blocks) ArriveInBlock(Thread(), barrier.address());
    barrier.Wait(memory_.pieces());
    AcquireClusterMemory();
  }
  QUIRE_DEVICE void MeetReader() const { SyncAt(kReaderMeets + memory_.reader, kWarpgroupSize); }

  // Returns what 1 then stands for in the lane's row.
  QUIRE_DEVICE float ConvertQueries(bool has_few_rows) const {
    constexpr int kPanels = Config::kKeyDim / 64;
    float unit = 1;
    if (8 * warp_ < (has_few_rows ? Config::kFewRows : kStreamRows)) {
      const HalfQueries<kStreamRows, 1> queries(memory_.queries() + (8 * warp_ * kPanelBytes),
                                                kPanels, params_.shape.query_type);
      queries.template Convert<true>(0, kPanels);
      unit = queries.unit(0);
    }
    // The totals have nothing in them until the end.
    memory_.own.totals[(8 * warp_) + (Lane() / 4)].max = unit;
    FenceAsyncProxy();
    MeetReader();
    return memory_.own.totals[Lane()].max;
  }

  // Ends with the output staged, in the last tile's stage. REQUIRES: the first tile has landed.
  template <int kRows>
  QUIRE_DEVICE void AddTiles(const Piece& piece, ReaderTiles<Config> tiles, LaneRow& row) {
    using Softmax = StreamSoftmax<Config, kRows>;
    using Products = typename Softmax::Products;
    Softmax softmax(params_, piece, row, memory_, warp_);
    typename Products::Output output = {};
#pragma unroll 1
    for (;;) {
      FenceAsyncProxy();
      typename Products::Scores scores;
      Products::Score(memory_.stage(), memory_.queries(), warp_, scores);
      softmax.Weigh(scores, tiles.first_key, output);
      Products::AddValues(memory_.stage(), warp_, output);
      if (!tiles.Advance()) break;
      memory_.handoff().Release();
      memory_.NextTile();
      memory_.WaitForTile();
    }
    softmax.ShareSums();
    MeetReader();
    StagedRows<Config>{memory_}.template Put<kRows>(warp_, output);
  }

  const AttendParams& params_;
  ReaderMemory<Config> memory_;
  int warp_;  // Within the warpgroup.
};

}  // namespace quire::cuda
