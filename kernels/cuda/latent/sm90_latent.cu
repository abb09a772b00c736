// Attention over a latent cache, 64 rows at a time, with wgmma. See docs/kernels/latent.md.
//
// The output fills half the register file, so each of two consumer warpgroups keeps half its
// columns. They score alternate tiles and pass each other the weights. Consumer c scores the tiles
// in stage c, which is refilled in two parts: the columns that c itself weighs, and the rest.
//
// Under GQA a stage has two uses for each tile: its values replace its keys once those are scored.

#include <cstdint>

#include "kernels/cuda/common/half_queries.cuh"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/latent/spec.h"
#include "kernels/cuda/ptx/mma.cuh"
#include "kernels/cuda/ptx/wgmma.cuh"
#include "kernels/cuda/wide/pipeline.cuh"
#include "kernels/cuda/wide/tile_loader.cuh"
#include "kernels/cuda/wide/tile_output.cuh"
#include "kernels/cuda/wide/tile_rows.cuh"

namespace quire::cuda {
namespace {

constexpr int kRows = Sm90LatentTile(0).rows;
constexpr int kKeys = Sm90LatentTile(0).keys;
constexpr int kPanelStride = kKeys * kPanelBytes;
constexpr int kThreads = Sm90LatentTile(0).threads;
constexpr int kConsumerWarps = 8;
constexpr int kLoaderRegisters = 40;
constexpr int kConsumerRegisters = 232;

enum Part : uint8_t { kOwn, kRest };
enum GqaUse : uint8_t { kKeysUse, kValuesUse };

// Named barriers. The first is followed by the second consumer's.
enum NamedBarrier : uint8_t { kScored = 1, kFirstHasStarted = 3, kQueriesReady };

template <Element kKvType, int kValueDim, bool kLatent, Calls kCalls = Calls::kAny>
struct Sm90LatentConfig : WideCalls<kCalls, kKvType, false> {
  static constexpr bool kFp8 = kKvType == Element::kFp8;
  static constexpr Element kType = kFp8 ? Element::kHalf : kKvType;  // Of the products.
  static constexpr bool kIsLatent = kLatent;
  static constexpr int kHalfColumns = kValueDim / 2;
  static constexpr int kHalfPanels = kHalfColumns / kPanelDims;
  // No value lies in it, so once a tile is scored this panel carries the tile's weights.
  static constexpr int kRotaryPanel = 2 * kHalfPanels;

  struct Shared {
    char queries[(kRotaryPanel + 1) * kPanelStride];
    char tiles[2][(kRotaryPanel + 1) * kPanelStride];
    float maxima[2][kRows];
    float sums[2][2][kRows];  // [parity of the piece][consumer]
    PieceChannel<WideCalls<kCalls, kKvType, false>> pieces;
    Barrier weights_ready[2];
    Barrier sums_ready;
    Barrier landed[kLoaderWarps];
    Handoff query_handoff;
    Handoff handoffs[2][2];  // [stage][part]
  };
  static_assert(sizeof(Shared) <= Sm90LatentTile(kValueDim).shared_bytes);
};

// For 16 rows. The second half includes the rotary panel.
template <typename Config>
QUIRE_DEVICE void GatherHalfOfQueries(const AttendParams& params, typename Config::Shared& shared,
                                      const Piece& piece, int warp, int half) {
  const uint32_t queries = SharedAddress(shared.queries);
  RowTensor columns = params.query;
  columns.data += half * Config::kHalfColumns * 2;
  GatherQueries<kRows, Config::kHalfPanels>(params, columns, Config::kHalfColumns, piece, 16 * warp,
                                            queries + (half * Config::kHalfPanels * kPanelStride));
  if (half == 0 || !Config::kIsLatent) return;
  GatherQueries<kRows, 1>(params, params.query_rope, params.shape.key_dim - params.shape.value_dim,
                          piece, 16 * warp, queries + (Config::kRotaryPanel * kPanelStride));
}

// Each loader warp keeps one part of one stage full, and brings a quarter of Q for every piece but
// the first.
template <typename Config>
QUIRE_DEVICE void Load(const AttendParams& params, const TensorMaps& maps,
                       typename Config::Shared& shared, int warp) {
  const int stage = warp / 2;
  const int part = warp % 2;
  LoadCounts counts;
  const auto load = [&](const Piece& piece, int first_key, bool loads_values) {
    const TileBuffer buffer = {
        .tensor = loads_values ? params.cache.values : params.cache.keys,
        .map = loads_values ? maps.values : maps.keys,
        .tile = SharedAddress(shared.tiles[stage]),
        .handoff = shared.handoffs[stage][part],
        .landed = shared.landed[warp],
        .has_values = Config::kIsLatent || loads_values,
        .first_panel = (stage ^ part) * Config::kHalfPanels,
        .extra_panel = Config::kIsLatent && part == kRest ? Config::kRotaryPanel : kNone};
    TileLoader<Config::kFp8, false, kKeys, Config::kHalfPanels>(params, maps.box_tokens, buffer,
                                                                counts)
        .Load(piece, first_key);
  };
#pragma unroll 1
  for (int number = 0;; ++number) {
    if (warp == 0) shared.pieces.template Fetch<kKeys>(params, number);
    const WidePiece* piece = shared.pieces.Acquire(number);
    if (piece == nullptr) break;

    shared.query_handoff.WaitUntilEmpty(number);
#pragma unroll 1
    for (int half = 0; half < 2 && number > 0; ++half) {
      GatherHalfOfQueries<Config>(params, shared, *piece, warp, half);
    }
    shared.query_handoff.full.ArriveAfterCopies();

    const int tiles = Uniform(KeysOf(*piece).Tiles(kKeys));
#pragma unroll 1
    for (int tile = stage; tile < tiles;) {
      const bool loads_values = !Config::kIsLatent && counts.uses % 2 == kValuesUse;
      load(*piece, LastTileKey<kKeys>(*piece) - (tile * kKeys), loads_values);
      if (Config::kIsLatent || loads_values) tile += 2;
    }
    shared.pieces.Release(number);
  }
}

// One consumer's work on one piece's tiles.
template <typename Config, int kSelf>
class Consumer {
 public:
  using Shared = typename Config::Shared;
  using Rows = TileRows<Config::kFp8>;
  using Output = float[Config::kHalfColumns / 2];

  // Bit s of `phases` is the parity of the number of tiles that stage s has held.
  QUIRE_DEVICE Consumer(Shared& shared, const WidePiece& piece, int warp, uint32_t& phases,
                        Rows& rows, Output& output)
      : shared_(shared),
        piece_(piece),
        warp_(warp),
        phases_(phases),
        rows_(rows),
        output_(output),
        first_key_(Uniform(LastTileKey<kKeys>(piece)) - (kSelf * kKeys)) {}

  QUIRE_DEVICE void Run() {
    const int tiles = Uniform(KeysOf(piece_).Tiles(kKeys));
    if (tiles <= kSelf) shared_.query_handoff.Release();
    if (!Config::kTakesOptions || rows_.is_plain()) [[likely]] {
      AddTiles<true>(tiles);
    } else {
      AddTiles<false>(tiles);
    }
  }

 private:
  static constexpr int kOther = 1 - kSelf;
  static constexpr Element kType = Config::kType;
  static constexpr bool kIsLatent = Config::kIsLatent;
  static constexpr int kHalfPanels = Config::kHalfPanels;
  static constexpr int kRotaryPanel = Config::kRotaryPanel;

  template <bool kIsPlain>
  QUIRE_DEVICE void AddTiles(int tiles) {
    // The second consumer starts scoring after the first, so that the first's softmax runs under
    // those products, and its own under both consumers' products with the first tile's values.
    if constexpr (kSelf == 0) {
#pragma unroll 1
      for (; tiles > 0; tiles -= 2) {
        StartScores();
        if (tiles > 1) ArriveAt(kFirstHasStarted, 2 * kWarpgroupSize);
        FinishScores();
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
        if constexpr (kIsLatent) {
          StartOtherTile();
          WaitForWgmmas<1>();
          Weigh<kIsPlain>(tiles <= 3);
          FinishOtherTile();
        } else {
          // Loading is then what takes longest, so each buffer is freed as soon as it can be.
          FinishScores();
          StartOtherTile();
          FinishOtherTile();
          Weigh<kIsPlain>(tiles <= 3);
        }
        AddOwnTile();
      }
      if (tiles == 1) {
        StartOtherTile();
        FinishOtherTile();
      }
    }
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
    const int use = kIsLatent ? phases_ >> kSelf : kKeysUse;
    // A consumer's own half lands first. But who scores a tile depends on where the piece's last
    // row lies, so in the instance that batch invariance takes, both add in one order.
    constexpr int kFirstHalf = Config::kTakesOptions ? 0 : kSelf;
    shared_.handoffs[kSelf][kOwn].WaitUntilFull(use);
    if constexpr (kFirstHalf != kSelf) shared_.handoffs[kSelf][kRest].WaitUntilFull(use);
    BeginWgmmas();
    ScorePanels<kFirstHalf * kHalfPanels, kHalfPanels, false>();
    CommitWgmmas();
    shared_.handoffs[kSelf][kRest].WaitUntilFull(use);
    phases_ ^= 1 << kSelf;
    BeginWgmmas();
    if constexpr (kIsLatent) ScorePanels<kRotaryPanel, 1, true>();
    ScorePanels<(1 - kFirstHalf) * kHalfPanels, kHalfPanels, true>();
    CommitWgmmas();
  }

  QUIRE_DEVICE void FinishScores() {
    WaitForWgmmas<0>();
    if constexpr (!kIsLatent) {
      Pin(scores_);
      for (Handoff& handoff : shared_.handoffs[kSelf]) handoff.Release();
    }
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
    // For the other consumer. This one cannot skip a use, or it would mistake the next for it.
    if constexpr (!kIsLatent) shared_.handoffs[kSelf][kRest].WaitUntilFull(kValuesUse);
    shared_.weights_ready[kSelf].Arrive();
  }

  QUIRE_DEVICE void AddOwnTile() {
    const SharedOperand<kKeys> values(Panel(kSelf, kSelf * kHalfPanels));
    if (rows_.needs_rescale()) [[unlikely]] {
      rows_.Rescale(output_);
    }
    if constexpr (!kIsLatent) shared_.handoffs[kSelf][kOwn].WaitUntilFull(kValuesUse);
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
    if constexpr (kIsLatent) shared_.handoffs[kOther][kRest].WaitUntilFull(phases_ >> kOther);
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

  Shared& shared_;
  const WidePiece& piece_;
  int warp_;
  uint32_t& phases_;
  Rows& rows_;
  Output& output_;
  int first_key_;  // Of the next tile to score.
  float scores_[kKeys / 2];
  uint32_t weights_[kKeys / 4];
};

// Both consumers read every row, and then each converts half the columns.
template <typename Config>
QUIRE_DEVICE void ConvertQueries(typename Config::Shared& shared, int self, int warp,
                                 TileRows<true>& rows) {
  constexpr int kPanels = Config::kRotaryPanel + (Config::kIsLatent ? 1 : 0);
  const HalfQueries<kRows> queries(SharedAddress(shared.queries) + (16 * warp * kPanelBytes),
                                   kPanels);
  rows.SetUnits(queries.unit(0), queries.unit(1));
  SyncAt(kQueriesReady, 2 * kWarpgroupSize);
  queries.Convert(self * Config::kHalfPanels, self == 0 ? Config::kHalfPanels : kPanels);
  FenceAsyncProxy();
  SyncAt(kQueriesReady, 2 * kWarpgroupSize);
}

// Each consumer has summed only the weights of the tiles that it scored.
template <typename Shared, typename Rows>
QUIRE_DEVICE void AddOtherSums(Shared& shared, int self, int number, Rows& rows) {
  auto& sums = shared.sums[number % 2];
  rows.FinishSums();
  if (LaneHere() % 4 == 0) {
#pragma unroll
    for (int r = 0; r < 2; ++r) sums[self][rows.row(r)] = rows.total(r).sum;
  }
  shared.sums_ready.Arrive();
  shared.sums_ready.Wait(number);
#pragma unroll
  for (int r = 0; r < 2; ++r) rows.total(r).sum += sums[1 - self][rows.row(r)];
}

template <typename Config>
QUIRE_DEVICE void Consume(const AttendParams& params, typename Config::Shared& shared,
                          int consumer_warp) {
  const int self = consumer_warp / 4;
  const int warp = consumer_warp % 4;
  uint32_t phases = 0;
#pragma unroll 1
  for (int number = 0;; ++number) {
    const WidePiece* piece = shared.pieces.Acquire(number);
    if (piece == nullptr) return;
    // The first queries are the most urgent load, and these warps have nothing else to do.
    if (number == 0) GatherHalfOfQueries<Config>(params, shared, *piece, warp, self);
    TileRows<Config::kFp8> rows(params, *piece, 16 * warp);
    if (number == 0) FinishOwnQueries(kQueriesReady, 2 * kWarpgroupSize);
    shared.query_handoff.WaitUntilFull(number);
    FenceAsyncProxy();
    if constexpr (Config::kFp8) {
      if (params.shape.query_type == Element::kBFloat16) {
        ConvertQueries<Config>(shared, self, warp, rows);
      }
    }
    float output[Config::kHalfColumns / 2] = {};
    if (self == 0) {
      Consumer<Config, 0>(shared, *piece, warp, phases, rows, output).Run();
    } else {
      Consumer<Config, 1>(shared, *piece, warp, phases, rows, output).Run();
    }
    AddOtherSums(shared, self, number, rows);
    StoreTile<Config::kType, kConsumerWarps, Config::kHasSegments>(
        params, *piece, consumer_warp, rows, output, self * Config::kHalfColumns);
    shared.pieces.Release(number);
  }
}

template <typename Config>
__global__ void __launch_bounds__(kThreads, 1)
    Sm90Latent(const __grid_constant__ AttendParams params,
               const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(kTileAlignment) char memory[];
  auto& shared = *reinterpret_cast<typename Config::Shared*>(memory);
  const bool has_work = BeginPipeline(params, maps, shared.pieces, [&] {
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
  if (!has_work) return;
  if (WarpHere() >= kLoaderWarps) {
    RaiseRegisterLimit<kConsumerRegisters>();
    Consume<Config>(params, shared, WarpHere() - kLoaderWarps);
    shared.pieces.template End<kConsumerWarps>(params, WarpHere() - kLoaderWarps);
  } else {
    LowerRegisterLimit<kLoaderRegisters>();
    Load<Config>(params, maps, shared, WarpHere());
  }
}

}  // namespace

Kernel Sm90LatentEntry(const Shape& shape, const Tile& tile) {
  return InstanceFor<Element::kHalf, Element::kBFloat16, Element::kFp8>(
      shape.kv_type, [&]<Element kKvType>() {
        if (!shape.latent) return AsKernel(Sm90Latent<Sm90LatentConfig<kKvType, 512, false>>);
        if (tile.calls == Calls::kPlain && tile.value_dim == 512) {
          return AsKernel(Sm90Latent<Sm90LatentConfig<kKvType, 512, true, Calls::kPlain>>);
        }
        return InstanceFor<256, 512>(tile.value_dim, [&]<int kDim>() {
          return AsKernel(Sm90Latent<Sm90LatentConfig<kKvType, kDim, true>>);
        });
      });
}

}  // namespace quire::cuda
