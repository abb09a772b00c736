// Attention over a latent cache, 64 rows at a time, with wgmma. See docs/kernels/latent.md.
//
// The output fills half the register file, so each of two consumer warpgroups keeps half its
// columns. They score alternate tiles and pass each other the weights. Consumer c scores the tiles
// in stage c, which is refilled in two parts: the columns that c itself weighs, and the rest.

#include <cstdint>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/latent/spec.h"
#include "kernels/cuda/ptx/mma.cuh"
#include "kernels/cuda/ptx/wgmma.cuh"
#include "kernels/cuda/wide/half_queries.cuh"
#include "kernels/cuda/wide/pipeline.cuh"
#include "kernels/cuda/wide/tile_loader.cuh"
#include "kernels/cuda/wide/tile_output.cuh"
#include "kernels/cuda/wide/tile_rows.cuh"

namespace quire::cuda {
namespace {

constexpr int kRows = kSm90LatentTile.rows;
constexpr int kKeys = kSm90LatentTile.keys;
constexpr int kPanelStride = kKeys * kPanelBytes;
constexpr int kHalfColumns = kLatentValueDim / 2;
constexpr int kHalfPanels = kHalfColumns / 64;
// No value lies in it, so once a tile is scored this panel carries the tile's weights.
constexpr int kRotaryPanel = 2 * kHalfPanels;
constexpr int kThreads = kSm90LatentTile.threads;
constexpr int kConsumerWarps = 8;
constexpr int kLoaderRegisters = 40;
constexpr int kConsumerRegisters = 232;

enum Part : uint8_t { kOwn, kRest };

// Named barriers. The first is followed by the second consumer's.
enum NamedBarrier : uint8_t { kScored = 1, kFirstHasStarted = 3, kQueriesReady };

struct Shared {
  char queries[kRows * kLatentKeyDim * 2];
  char tiles[2][kKeys * kLatentKeyDim * 2];
  float maxima[2][kRows];
  float sums[2][2][kRows];  // [parity of the piece][consumer]
  PieceChannel<false> pieces;
  Barrier weights_ready[2];
  Barrier sums_ready;
  Barrier landed[kLoaderWarps];
  Handoff query_handoff;
  Handoff handoffs[2][2];  // [stage][part]
};
static_assert(sizeof(Shared) <= kSm90LatentTile.shared_bytes);

// For 16 rows. The second half includes the rotary panel.
QUIRE_DEVICE void GatherHalfOfQueries(const AttendParams& params, Shared& shared,
                                      const Piece& piece, int warp, int half) {
  const uint32_t queries = SharedAddress(shared.queries);
  RowTensor columns = params.query;
  columns.data += half * kHalfColumns * 2;
  GatherQueries<kRows, kHalfPanels>(params, columns, kHalfColumns, piece, 16 * warp,
                                    queries + (half * kHalfPanels * kPanelStride));
  if (half == 0) return;
  GatherQueries<kRows, 1>(params, params.query_rope, kPanelDims, piece, 16 * warp,
                          queries + (kRotaryPanel * kPanelStride));
}

// Each loader warp keeps one part of one stage full, and brings a quarter of Q for every piece but
// the first.
template <Element kKvType>
QUIRE_DEVICE void Load(const AttendParams& params, const TensorMaps& maps, Shared& shared,
                       int warp) {
  const int stage = warp / 2;
  const int part = warp % 2;
  const TileBuffer buffer = {.tensor = params.cache.keys,
                             .map = maps.keys,
                             .tile = SharedAddress(shared.tiles[stage]),
                             .handoff = shared.handoffs[stage][part],
                             .landed = shared.landed[warp],
                             .has_values = true,
                             .first_panel = (stage ^ part) * kHalfPanels,
                             .extra_panel = part == kRest ? kRotaryPanel : kNone};
  TileLoader<kKvType == Element::kFp8, false, kKeys, kHalfPanels> loader(params, maps.box_tokens,
                                                                         buffer);
#pragma unroll 1
  for (int number = 0;; ++number) {
    if (warp == 0) shared.pieces.Fetch<kKeys>(params, number);
    const WidePiece* piece = shared.pieces.Acquire(number);
    if (piece == nullptr) break;

    shared.query_handoff.WaitUntilEmpty(number);
#pragma unroll 1
    for (int half = 0; half < 2 && number > 0; ++half) {
      GatherHalfOfQueries(params, shared, *piece, warp, half);
    }
    shared.query_handoff.full.ArriveAfterCopies();

    const int tiles = Uniform(KeysOf(*piece).Tiles(kKeys));
#pragma unroll 1
    for (int tile = stage; tile < tiles; tile += 2) {
      loader.Load(*piece, LastTileKey<kKeys>(*piece) - (tile * kKeys));
    }
    shared.pieces.Release(number);
  }
}

// One consumer's work on one piece.
template <Element kKvType, int kSelf>
class Consumer {
 public:
  // Bit s of `phases` is the parity of the number of tiles that stage s has held.
  QUIRE_DEVICE Consumer(const AttendParams& params, Shared& shared, const WidePiece& piece,
                        int warp, uint32_t& phases)
      : params_(params),
        shared_(shared),
        piece_(piece),
        warp_(warp),
        phases_(phases),
        rows_(params, piece, 16 * warp),
        first_key_(Uniform(LastTileKey<kKeys>(piece)) - (kSelf * kKeys)) {}

  QUIRE_DEVICE void Run(int number) {
    const int tiles = Uniform(KeysOf(piece_).Tiles(kKeys));
    shared_.query_handoff.WaitUntilFull(number);
    FenceAsyncProxy();
    if constexpr (kFp8) {
      if (params_.shape.query_type == Element::kBFloat16) ConvertQueries();
    }
    if (tiles <= kSelf) shared_.query_handoff.Release();
    if (rows_.is_plain()) [[likely]] {
      AddTiles<true>(tiles);
    } else {
      AddTiles<false>(tiles);
    }
    AddOtherSums(number);
    StoreTile<kType, kConsumerWarps>(params_, piece_, (4 * kSelf) + warp_, rows_, output_,
                                     kSelf * kHalfColumns);
  }

 private:
  static constexpr int kOther = 1 - kSelf;
  static constexpr bool kFp8 = kKvType == Element::kFp8;
  static constexpr Element kType = kFp8 ? Element::kHalf : kKvType;  // Of the products.

  template <bool kIsPlain>
  QUIRE_DEVICE void AddTiles(int tiles) {
    // The second consumer starts scoring after the first, so that the first's softmax runs under
    // those products, and its own under both consumers' products with the first tile's values.
    if constexpr (kSelf == 0) {
#pragma unroll 1
      for (; tiles > 0; tiles -= 2) {
        StartScores();
        if (tiles > 1) ArriveAt(kFirstHasStarted, 2 * kWarpgroupSize);
        WaitForWgmmas<0>();
        Weigh<kIsPlain>(tiles <= 2);
        AddOwnTile();
        if (tiles == 1) break;
        StartOtherTile();
        FinishOtherTile();
      }
    } else {
#pragma unroll 1
      for (; tiles > 1; tiles -= 2) {
        SyncAt(kFirstHasStarted, 2 * kWarpgroupSize);
        StartScores();
        StartOtherTile();
        WaitForWgmmas<1>();
        Weigh<kIsPlain>(tiles <= 3);
        FinishOtherTile();
        AddOwnTile();
      }
      if (tiles == 1) {
        StartOtherTile();
        FinishOtherTile();
      }
    }
  }

  // Both consumers read every row, and then each converts half the columns.
  QUIRE_DEVICE void ConvertQueries() {
    const HalfQueries<kRows> queries(SharedAddress(shared_.queries) + (16 * warp_ * kPanelBytes),
                                     kRotaryPanel + 1);
    rows_.SetUnits(queries.unit(0), queries.unit(1));
    SyncAt(kQueriesReady, 2 * kWarpgroupSize);
    queries.Convert(kSelf * kHalfPanels, kSelf == 0 ? kHalfPanels : kRotaryPanel + 1);
    FenceAsyncProxy();
    SyncAt(kQueriesReady, 2 * kWarpgroupSize);
  }

  QUIRE_DEVICE uint32_t Panel(int stage, int panel) const {
    return SharedAddress(shared_.tiles[stage]) + (panel * kPanelStride);
  }

  template <int kFirstPanel, int kPanels, bool kAdds>
  QUIRE_DEVICE void ScorePanels() {
    const SharedOperand<kRows> queries(SharedAddress(shared_.queries));
    const SharedOperand<kKeys> keys(Panel(kSelf, 0));
    constexpr int kFirst = 4 * kFirstPanel;
    Wgmma<kType, SumOver::kColumns, kAdds>(queries.Columns(kFirst), keys.Columns(kFirst), scores_);
#pragma unroll
    for (int step = kFirst + 1; step < kFirst + (4 * kPanels); ++step) {
      Wgmma<kType, SumOver::kColumns, true>(queries.Columns(step), keys.Columns(step), scores_);
    }
  }

  QUIRE_DEVICE void StartScores() {
    shared_.handoffs[kSelf][kOwn].WaitUntilFull(phases_ >> kSelf);
    BeginWgmmas();
    ScorePanels<kSelf * kHalfPanels, kHalfPanels, false>();
    CommitWgmmas();
    shared_.handoffs[kSelf][kRest].WaitUntilFull(phases_ >> kSelf);
    phases_ ^= 1 << kSelf;
    BeginWgmmas();
    ScorePanels<kRotaryPanel, 1, true>();
    ScorePanels<kOther * kHalfPanels, kHalfPanels, true>();
    CommitWgmmas();
  }

  // Turns the scores into weights, and hands those and the new maxima to the other consumer.
  template <bool kIsPlain>
  QUIRE_DEVICE void Weigh(bool is_last) {
    Pin(scores_);
    if (is_last) shared_.query_handoff.Release();
    rows_.template Weigh<kType, kIsPlain>(scores_, first_key_, weights_);
    first_key_ -= 2 * kKeys;
    SyncAt(kScored + kSelf, kWarpgroupSize);  // No warp still reads the rotary panel.
    const uint32_t to =
        Panel(kSelf, kRotaryPanel) + (16 * warp_ * kPanelBytes) + BlockDownward<kRows>(LaneHere());
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      StoreMatrices(ChunkAfter<kRows>(to, 0, 2 * step), &weights_[4 * step]);
    }
    if (LaneHere() % 4 == 0) {
#pragma unroll
      for (int r = 0; r < 2; ++r) shared_.maxima[kSelf][rows_.row(r)] = rows_.total(r).max;
    }
    FenceAsyncProxy();
    shared_.weights_ready[kSelf].Arrive();
  }

  QUIRE_DEVICE void AddOwnTile() {
    const SharedOperand<kKeys> values(Panel(kSelf, kSelf * kHalfPanels));
    if (rows_.needs_rescale()) [[unlikely]] {
      rows_.Rescale(output_);
    }
    Pin(weights_);
    Pin(output_);
    BeginWgmmas();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      Wgmma<kType, SumOver::kRows, true>(&weights_[4 * step], values.Rows(step), output_);
    }
    CommitWgmmas();
    WaitForWgmmas<0>();
    Pin(weights_);
    Pin(output_);
    shared_.handoffs[kSelf][kOwn].Release();
  }

  QUIRE_DEVICE void StartOtherTile() {
    const SharedOperand<kRows> weights(Panel(kOther, kRotaryPanel));
    const SharedOperand<kKeys> values(Panel(kOther, kSelf * kHalfPanels));
    shared_.handoffs[kOther][kRest].WaitUntilFull(phases_ >> kOther);
    shared_.weights_ready[kOther].Wait(phases_ >> kOther);
    phases_ ^= 1 << kOther;
    rows_.Raise(shared_.maxima[kOther][rows_.row(0)], shared_.maxima[kOther][rows_.row(1)]);
    if (rows_.needs_rescale()) [[unlikely]] {
      WaitForWgmmas<0>();  // Rare, and ptxas adds this wait if it is not written.
      Pin(output_);
      rows_.Rescale(output_);
    }
    Pin(output_);
    BeginWgmmas();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      Wgmma<kType, SumOver::kRows, true>(weights.Columns(step), values.Rows(step), output_);
    }
    CommitWgmmas();
  }

  QUIRE_DEVICE void FinishOtherTile() {
    WaitForWgmmas<0>();
    Pin(output_);
    shared_.handoffs[kOther][kRest].Release();
  }

  // Each consumer has summed only the weights of the tiles that it scored.
  QUIRE_DEVICE void AddOtherSums(int number) {
    auto& sums = shared_.sums[number % 2];
    rows_.FinishSums();
    if (LaneHere() % 4 == 0) {
#pragma unroll
      for (int r = 0; r < 2; ++r) sums[kSelf][rows_.row(r)] = rows_.total(r).sum;
    }
    shared_.sums_ready.Arrive();
    shared_.sums_ready.Wait(number);
#pragma unroll
    for (int r = 0; r < 2; ++r) rows_.total(r).sum += sums[kOther][rows_.row(r)];
  }

  const AttendParams& params_;
  Shared& shared_;
  const WidePiece& piece_;
  int warp_;
  uint32_t& phases_;
  TileRows<kFp8> rows_;
  int first_key_;  // Of the next tile to score.
  float scores_[kKeys / 2];
  uint32_t weights_[kKeys / 4];
  float output_[kHalfColumns / 2] = {};
};

template <Element kKvType, int kSelf>
QUIRE_DEVICE void Consume(const AttendParams& params, Shared& shared, int warp) {
  uint32_t phases = 0;
#pragma unroll 1
  for (int number = 0;; ++number) {
    const WidePiece* piece = shared.pieces.Acquire(number);
    if (piece == nullptr) return;
    // The first queries are the most urgent load, and these warps have nothing else to do.
    if (number == 0) {
      GatherHalfOfQueries(params, shared, *piece, warp, kSelf);
      FinishOwnQueries(kQueriesReady, 2 * kWarpgroupSize);
    }
    Consumer<kKvType, kSelf>(params, shared, *piece, warp, phases).Run(number);
    shared.pieces.Release(number);
  }
}

template <Element kKvType>
__global__ void __launch_bounds__(kThreads, 1)
    Sm90Latent(const __grid_constant__ AttendParams params,
               const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(kTileAlignment) char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (IsIdle(params)) return;
  BeginPipeline(params, maps, shared.pieces, [&] {
    constexpr int kWarps = kWarpgroupSize / kWarpSize;
    shared.pieces.Initialize(3 * kWarps);
    for (Barrier& barrier : shared.weights_ready) barrier.Initialize(kWarpgroupSize);
    for (Barrier& barrier : shared.landed) barrier.Initialize(1);
    shared.sums_ready.Initialize(2 * kWarpgroupSize);
    shared.query_handoff.Initialize(kWarpgroupSize, 2 * kWarps);
    for (auto& stage : shared.handoffs) {
      for (Handoff& handoff : stage) handoff.Initialize(1, kWarps);
    }
  });
  if (WarpHere() < kLoaderWarps) {
    LowerRegisterLimit<kLoaderRegisters>();
    Load<kKvType>(params, maps, shared, WarpHere());
  } else {
    RaiseRegisterLimit<kConsumerRegisters>();
    const int warp = WarpHere();
    if (warp < 2 * kLoaderWarps) {
      Consume<kKvType, 0>(params, shared, warp % 4);
    } else {
      Consume<kKvType, 1>(params, shared, warp % 4);
    }
    EndWideKernel<kConsumerWarps>(params, shared.pieces.counts(), WarpHere() - kLoaderWarps,
                                  shared.pieces.taken());
  }
}

}  // namespace

Kernel Sm90LatentEntry(const Shape& shape, const Tile& /*tile*/) {
  return InstanceFor<Element::kHalf, Element::kBFloat16, Element::kFp8>(
      shape.kv_type, [&]<Element kKvType>() { return AsKernel(Sm90Latent<kKvType>); });
}

}  // namespace quire::cuda
