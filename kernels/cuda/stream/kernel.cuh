// Decode of up to 32 rows at a time with wgmma, for Hopper. See docs/kernels/stream.md.
//
// A block has one or two readers. Each is a warpgroup with a ring of its own, which loader warps
// fill. Every warp walks the block's span by itself, so the loaders run on into the next piece.

#pragma once

#include <cstdint>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/narrow/meeting.cuh"
#include "kernels/cuda/narrow/span.cuh"
#include "kernels/cuda/stream/consumer.cuh"
#include "kernels/cuda/stream/loader.cuh"

namespace quire::cuda {

template <typename Config>
class StreamBlock {
 public:
  QUIRE_DEVICE StreamBlock(const AttendParams& params, uint32_t memory)
      : params_(params),
        memory_(memory),
        control_(ReaderMemory<Config>(memory, 0).block),
        span_(control_.spans[warp_]) {}

  QUIRE_DEVICE void Run() {
    if (Config::IsDirect(params_)) {
      WorkOutSpan();
    } else {
      ReadSpan();
    }
    if (is_loader()) {
      StreamLoader<Config> loader(params_, memory_, warp_ - Config::kConsumerWarps);
      ForEachPiece([&](const NarrowPiece& piece) { loader.Load(piece); });
      CommitCopies();
      WaitForCopies<0>();
    } else {
      Consume();
    }
  }

 private:
  static constexpr int kConsumers = Config::kConsumerWarps * kWarpSize;

  QUIRE_DEVICE bool is_loader() const { return warp_ >= Config::kConsumerWarps; }

  QUIRE_DEVICE void InitializeBarriers() const {
    ReaderMemory<Config>(memory_, 0).InitializeBarriers(warp_, params_.span_blocks);
    if (Thread() == 0) control_.inputs_are_ready = 0;
    __syncthreads();
    if (params_.span_blocks == 1) return;
    PublishBarriers();
    ArriveInClusterRelaxed();
  }

  QUIRE_DEVICE void WorkOutSpan() const {
    PrefetchBatch(params_.batch);
    InitializeBarriers();
    WaitForPreviousKernel();
    LetNextKernelStart();
    const BatchLanes lanes(params_);
    NarrowPiece piece = DirectNarrowPiece(params_, lanes, ClusterNumber());
    if (Thread() == 0) control_.has_faults = lanes.has_faults();
    // The loaders need not wait for the check, since they follow no entry out of the pool.
    const bool appends = params_.append.keys.data != nullptr;
    if (Uniform(piece.rows) > 0 && (appends || !is_loader())) {
      PreparePiece(params_, piece, appends ? Config::kThreads : kConsumers);
    }
    if (Lane() == 0) span_ = {piece, 0, 0};
    __syncwarp();
    if (warp_ == 0 && Uniform(piece.parts) > 1) Arrivals(params_, piece).Open();
  }

  // The next kernel may start only after the wait: a wide one that follows relies on that.
  QUIRE_DEVICE void ReadSpan() const {
    constexpr int kSpanWords = sizeof(Span) / sizeof(uint4);
    constexpr int kWords = kSpanWords + (sizeof(WorkCounts) / sizeof(uint4));
    const int lane = Lane();
    const bool has_word = lane < (warp_ == 0 ? kWords : kSpanWords);
    const auto word = [&](auto* span, auto* counts) {
      return lane < kSpanWords ? span + lane : counts + (lane - kSpanWords);
    };
    uint4 own = {};
    if (has_word) {
      own = __ldcg(word(reinterpret_cast<const uint4*>(params_.work.spans + ClusterNumber()),
                        reinterpret_cast<const uint4*>(params_.work.counts)));
    }
    InitializeBarriers();
    if (is_loader()) {
      WaitForPreviousKernel();
      LetNextKernelStart();
      if (lane == 0) atomicExch(&control_.inputs_are_ready, 1);
    }
    if (has_word) {
      *word(reinterpret_cast<uint4*>(&span_), reinterpret_cast<uint4*>(&control_.counts)) = own;
    }
    __syncwarp();
    if (is_loader()) return;
    if (Uniform(lane == 0 ? atomicAdd(&control_.inputs_are_ready, 0) : 0) == 0) {
      PrefetchFirstKeys();
    }
    WaitForPreviousKernel();
    PrefetchLaterPieces();
  }

  // The kernel before is often the one that writes the new keys, and leaves the memory idle. What
  // the table holds this early only says what to ask L2 for.
  QUIRE_DEVICE void PrefetchFirstKeys() const {
    const NarrowPiece& piece = span_.first;
    const Cache& cache = params_.cache;
    const ReaderTiles<Config> tiles(params_, piece, warp_ / 4);
    const int key =
        tiles.first_key + (warp_ / 2 % 2 * tiles.stride()) + (warp_ % 2 * kWarpSize) + Lane();
    const bool is_wanted = piece.rows > 0 && KeysOf(piece).Contains(key);
#pragma unroll 1
    for (int i = 0; i < (Config::kIsLatent ? 1 : 2); ++i) {
      const PagedTensor& tensor = (&cache.keys)[i];
      const char* row =
          FindRow(cache.paging, tensor, piece.sequence.table, key, tiles.head, is_wanted);
#pragma unroll 1
      for (int byte = 0; byte < tensor.row_bytes; byte += kPanelBytes) {
        if (row != nullptr) PrefetchToL2(row + byte);
      }
    }
  }

  // For the loaders, which would otherwise wait twice at the start of each.
  QUIRE_DEVICE void PrefetchLaterPieces() const {
    if (Thread() >= span_.more) return;
    const NarrowPiece& piece = params_.work.narrow_pieces[span_.next + Thread()];
    PrefetchToL1(&piece.parts);
    if (piece.key_begin < piece.key_end) {
      PrefetchEntry(params_.cache.paging, params_.cache.keys.entries, piece.sequence.table,
                    piece.key_begin);
    }
  }

  template <typename Visit>
  QUIRE_DEVICE void ForEachPiece(Visit visit) const {
    constexpr int kWords = sizeof(NarrowPiece) / sizeof(uint32_t);
#pragma unroll 1
    for (;;) {
      if (Uniform(span_.first.rows) > 0) visit(span_.first);
      if (Config::IsDirect(params_) || Uniform(span_.more) == 0) return;
      const auto* next = reinterpret_cast<const uint32_t*>(params_.work.narrow_pieces + span_.next);
      const uint32_t word = next[Min(LaneHere(), kWords - 1)];
      __syncwarp();
      if (LaneHere() < kWords) reinterpret_cast<uint32_t*>(&span_.first)[LaneHere()] = word;
      if (LaneHere() == 0) ++span_.next, --span_.more;
      __syncwarp();
    }
  }

  QUIRE_DEVICE void Consume() const {
    const WorkCounts& counts = control_.counts;
    const Meeting meeting(params_, control_.news, Config::kConsumerWarps);
    const auto ends_in_merge = [&] {
      return params_.narrow_merges && Uniform(counts.merge_tasks) > 0;
    };
    if (!Config::IsDirect(params_) && warp_ == 0 && ends_in_merge()) meeting.Enter();
    StreamConsumer<Config> consumer(params_, memory_, warp_);
    if (params_.span_blocks > 1) WaitForCluster();  // Its barriers are then ready.
    ForEachPiece([&](const NarrowPiece& piece) {
      consumer.Attend(piece);
      if (Uniform(piece.parts) > 1) consumer.Merge(piece, Uniform(span_.more) == 0);
    });
    if (Config::IsDirect(params_)) {
      if (blockIdx.x == 0 && warp_ == 0 && control_.has_faults) HandleBatchFaults(params_);
    } else {
      SyncAt(kConsumersMeet, kConsumers);  // A block without pieces has not yet seen the counts.
      // The code for these two may be in no cache, and so would cost time even to jump over.
      if (!ends_in_merge() && counts.pool_entries <= params_.cache.pool_entries) ExitThread();
      if (ends_in_merge()) meeting.Merge();
      HandleFaults(params_, counts.pool_entries, ThreadHere(), kConsumers);
    }
  }

  const AttendParams& params_;
  uint32_t memory_;
  int warp_ = Warp();
  StreamControl<Config>& control_;
  Span& span_;
};

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    Stream(const __grid_constant__ AttendParams params) {
  extern __shared__ __align__(kTileAlignment) char memory[];
  StreamBlock<Config>(params, Uniform(static_cast<int>(SharedAddress(memory)))).Run();
}

template <int kValueDim, bool kLatent>
Kernel StreamEntry(const Shape& shape, const Tile& tile) {
  return InstanceFor<Element::kHalf, Element::kBFloat16, Element::kFp8>(
      shape.kv_type, [&]<Element kKvType>() {
        return InstanceFor<Calls::kAny, Calls::kPlain, Calls::kDirect>(
            tile.calls, [&]<Calls kCalls>() {
              return AsKernel(Stream<StreamConfig<kKvType, kValueDim, kLatent, kCalls>>);
            });
      });
}

}  // namespace quire::cuda
