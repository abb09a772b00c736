// Prefill with wgmma, for Hopper. See docs/kernels/prefill.md.
//
// Four loader warps each keep one buffer full: two of K and two of V. Consumer warpgroups own 64
// rows each, and take turns on the tensor cores so that one's softmax runs under another's
// products.

#include <cstdint>

#include "kernels/cuda/common/half_queries.cuh"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/prefill/spec.h"
#include "kernels/cuda/ptx/wgmma.cuh"
#include "kernels/cuda/wide/pipeline.cuh"
#include "kernels/cuda/wide/tile_loader.cuh"
#include "kernels/cuda/wide/tile_output.cuh"
#include "kernels/cuda/wide/tile_rows.cuh"

namespace quire::cuda {
namespace {

constexpr int kStages = kLoaderWarps / 2;

// Named barriers, each followed by the other consumers'.
constexpr int kTurn = 1;
constexpr int kOwnQueries = 4;

template <int kDim, Element kKvType, Calls kCalls>
struct Sm90Config : WideCalls<kCalls, kKvType, true> {
  static constexpr bool kFp8 = kKvType == Element::kFp8;
  static constexpr Element kType = kFp8 ? Element::kHalf : kKvType;  // Of the products.
  static constexpr Sm90PrefillLayout kLayout = {kDim, kFp8};
  static constexpr int kKeyDim = kDim;
  static constexpr int kValueDim = kLayout.tile().value_dim;
  static constexpr int kKeyPanels = kLayout.key_panels();
  static constexpr int kValuePanels = kLayout.value_panels();
  static constexpr int kRows = kLayout.rows();
  static constexpr int kKeys = kLayout.keys();
  static constexpr int kQueryBuffers = kLayout.query_buffers();
  static constexpr bool kIsStaged = kLayout.is_staged();
  static constexpr bool kStagesOutput = kLayout.stages_output();
  static constexpr int kConsumers = kRows / 64;
  static constexpr int kConsumerWarps = kRows / 16;
  static constexpr int kThreads = kLayout.tile().threads;
  static constexpr int kLoaderRegisters = kConsumers == 3 ? 32 : 40;
  static constexpr int kConsumerRegisters = kConsumers == 3 ? 160 : 232;

  struct Shared {
    char queries[kQueryBuffers][kRows * kKeyPanels * kPanelBytes];
    char keys[kStages][kKeys * kKeyPanels * kPanelBytes];
    char values[kStages][kKeys * kValuePanels * kPanelBytes];
    char staging[kLoaderWarps][kIsStaged ? kKeys * kDim : 4];
    alignas(kPanelBytes) char outputs[kConsumerWarps]
                                     [kStagesOutput ? 16 * kValuePanels * kPanelBytes : 16];
    PieceChannel<WideCalls<kCalls, kKvType, true>> pieces;
    Handoff query_handoffs[kQueryBuffers];
    Handoff key_handoffs[kStages];
    Handoff value_handoffs[kStages];
    Barrier landed[kLoaderWarps];
  };

  static_assert(kStages == kLayout.tile().stages);
  static_assert(sizeof(Shared) <= kLayout.tile().shared_bytes);
  static_assert(kLoaderRegisters + (kConsumers * kConsumerRegisters) <=
                    (1 + kConsumers) * (65536 / kThreads / 8 * 8),
                "The warpgroups share the registers that the block was launched with.");
};

// Each loader warp brings a quarter of Q, for every piece but the first.
template <typename Config>
QUIRE_DEVICE void LoadQueries(const AttendParams& params, typename Config::Shared& shared,
                              const Piece& piece, int number, int warp) {
  const int buffer = number % Config::kQueryBuffers;
  Handoff& handoff = shared.query_handoffs[buffer];
  if (Config::kQueryBuffers == 1 && number > 0) {
    // The buffer is busy until the last moment, so bring the rows as near as they can come.
#pragma unroll 1
    for (int row = (warp * kWarpSize) + LaneHere(); row < piece.rows; row += kWarpgroupSize) {
      const char* source = AddressOf(params.query, WideRowOf(params, piece, row));
      for (int byte = 0; byte < 2 * params.shape.key_dim; byte += kPanelBytes) {
        PrefetchToL2(source + byte);
      }
    }
    __syncwarp();
  }
  handoff.WaitUntilEmpty(number / Config::kQueryBuffers);
#pragma unroll 1
  for (int row = 16 * warp; row - (16 * warp) < piece.rows && number > 0;
       row += 16 * kLoaderWarps) {
    GatherQueries<Config::kRows, Config::kKeyPanels>(params, params.query, params.shape.key_dim,
                                                     piece, row,
                                                     SharedAddress(shared.queries[buffer]));
  }
  handoff.full.ArriveAfterCopies();
}

// Tiles are numbered through all the block's pieces, and tile n goes to stage n % 2.
template <typename Config>
QUIRE_DEVICE void Load(const AttendParams& params, const TensorMaps& maps,
                       typename Config::Shared& shared, int warp) {
  constexpr int kKeys = Config::kKeys;
  const int stage = warp % kStages;
  const bool loads_keys = warp < kStages;
  const bool has_extra = loads_keys && Config::kKeyPanels > Config::kValuePanels;
  const TileBuffer buffer = {
      .tensor = loads_keys ? params.cache.keys : params.cache.values,
      .map = loads_keys ? maps.keys : maps.values,
      .tile = SharedAddress(loads_keys ? shared.keys[stage] : shared.values[stage]),
      .handoff = loads_keys ? shared.key_handoffs[stage] : shared.value_handoffs[stage],
      .landed = shared.landed[warp],
      .has_values = !loads_keys,
      .staging = SharedAddress(shared.staging[warp]),
      .extra_panel = has_extra ? Config::kValuePanels : kNone};
  LoadCounts counts;
  TileLoader<Config::kFp8, Config::kIsStaged, kKeys, Config::kValuePanels> loader(
      params, maps.box_tokens, buffer, counts);
  int tile = stage;  // This warp's next, counted from the current piece's first.
#pragma unroll 1
  for (int number = 0;; ++number) {
    // Whichever K warp does not have the previous piece's last tile is free first.
    if (loads_keys && tile == 0) shared.pieces.template Fetch<kKeys>(params, number);
    const WidePiece* piece = shared.pieces.Acquire(number);
    if (piece == nullptr) break;
    const int tiles = Uniform(KeysOf(*piece).Tiles(kKeys));
    // Q is due with the first tile of K, and before any other.
    const int tile_after_queries = loads_keys && tile == 0 && tiles > 0 ? kStages : tile;
#pragma unroll 1
    for (;; tile += kStages) {
      if (tile == tile_after_queries) {
        // At the start every SM loads at once, and what is needed first must not queue behind the
        // rest.
        if (number == 0 && tiles > 0) shared.key_handoffs[0].WaitUntilFull(0);
        LoadQueries<Config>(params, shared, *piece, number, warp);
      }
      if (tile >= tiles) break;
      loader.Load(*piece, LastTileKey<kKeys>(*piece) - (tile * kKeys));
    }
    tile -= tiles;
    shared.pieces.Release(number);
  }
}

template <typename Config>
class Consumer {
 public:
  QUIRE_DEVICE Consumer(const AttendParams& params, typename Config::Shared& shared, int warp)
      : params_(params), shared_(shared), warp_(warp), warpgroup_(warp / 4) {}

  QUIRE_DEVICE void Run() {
    if (warpgroup_ == Config::kConsumers - 1) PassTurn();
#pragma unroll 1
    for (int number = 0;; ++number) {
      const WidePiece* piece = shared_.pieces.Acquire(number);
      if (piece == nullptr) return;
      if (Uniform(piece->rows) <= 64 * warpgroup_) {
        StandBy(*piece, number);
      } else {
        // The first queries are the most urgent load, and these warps have nothing else to do.
        if (number == 0) {
          GatherQueries<Config::kRows, Config::kKeyPanels>(
              params_, params_.query, params_.shape.key_dim, *piece, 16 * warp_,
              SharedAddress(shared_.queries[0]));
        }
        Rows rows(params_, *piece, 16 * warp_);
        if (number == 0) FinishOwnQueries(kOwnQueries + warpgroup_, kWarpgroupSize);
        float output[Config::kValueDim / 2] = {};
        Attend(*piece, number, rows, output);
        rows.FinishSums();
        StoreTile<kType, Config::kConsumerWarps, Config::kHasSegments, Config::kStagesOutput>(
            params_, *piece, warp_, rows, output, 0, SharedAddress(shared_.outputs[warp_]));
      }
      shared_.pieces.Release(number);
    }
  }

 private:
  static constexpr Element kType = Config::kType;
  static constexpr int kKeys = Config::kKeys;
  using Rows = TileRows<Config::kFp8>;
  using Scores = float[kKeys / 2];
  using Weights = uint32_t[kKeys / 4];
  using Output = float[Config::kValueDim / 2];

  // A warpgroup without rows only takes its turns and frees the buffers.
  QUIRE_DEVICE void StandBy(const Piece& piece, int number) {
    Handoff& query_handoff = shared_.query_handoffs[number % Config::kQueryBuffers];
    query_handoff.WaitUntilFull(number / Config::kQueryBuffers);
    query_handoff.Release();
#pragma unroll 1
    for (const uint32_t end = tile_ + Uniform(KeysOf(piece).Tiles(kKeys)); tile_ != end; ++tile_) {
      WaitForKeys();
      shared_.key_handoffs[tile_ % kStages].Release();
      WaitForTurn();
      PassTurn();
      shared_.value_handoffs[tile_ % kStages].WaitUntilFull(tile_ / kStages);
      shared_.value_handoffs[tile_ % kStages].Release();
    }
  }

  QUIRE_DEVICE void ConvertQueries(int buffer, Rows& rows) {
    const HalfQueries<Config::kRows> queries(
        SharedAddress(shared_.queries[buffer]) + (16 * warp_ * kPanelBytes), Config::kKeyPanels);
    queries.Convert(0, Config::kKeyPanels);
    rows.SetUnits(queries.unit(0), queries.unit(1));
    FenceAsyncProxy();
    SyncAt(kOwnQueries + warpgroup_, kWarpgroupSize);
  }

  QUIRE_DEVICE void Attend(const Piece& piece, int number, Rows& rows, Output& output) {
    const int buffer = number % Config::kQueryBuffers;
    Handoff& query_handoff = shared_.query_handoffs[buffer];
    const uint32_t end = tile_ + Uniform(KeysOf(piece).Tiles(kKeys));
    query_handoff.WaitUntilFull(number / Config::kQueryBuffers);
    FenceAsyncProxy();
    if (tile_ == end) {
      query_handoff.Release();
      return;
    }
    if constexpr (Config::kFp8) {
      if (params_.shape.query_type == Element::kBFloat16) ConvertQueries(buffer, rows);
    }
    if (!Config::kTakesOptions || rows.is_plain()) [[likely]] {
      AddTiles<true>(piece, buffer, end, rows, output);
    } else {
      AddTiles<false>(piece, buffer, end, rows, output);
    }
  }

  // Each step scores one tile while it adds the values of the tile before.
  template <bool kIsPlain>
  QUIRE_DEVICE void AddTiles(const Piece& piece, int buffer, uint32_t end, Rows& rows,
                             Output& output) {
    Handoff& query_handoff = shared_.query_handoffs[buffer];
    const SharedOperand<Config::kRows> queries(SharedAddress(shared_.queries[buffer]) +
                                               (warpgroup_ * 64 * kPanelBytes));
    int first_key = Uniform(LastTileKey<kKeys>(piece));
    Scores scores;
    Weights weights;
    const auto weigh = [&](Weights& into, bool is_first) {
      Pin(scores);
      shared_.key_handoffs[tile_ % kStages].Release();
      if (++tile_ == end) query_handoff.Release();
      if (kIsPlain && is_first) {
        rows.template WeighFirst<kType>(scores, first_key, into);
      } else {
        rows.template Weigh<kType, kIsPlain>(scores, first_key, into);
      }
      first_key -= kKeys;
    };

    WaitForKeys();
    WaitForTurn();
    StartScores(queries, scores);
    PassTurn();
    WaitForWgmmas<0>();
    weigh(weights, true);
#pragma unroll 1
    while (tile_ != end) {
      const uint32_t previous = tile_ - 1;
      WaitForKeys();
      WaitForTurn();
      StartScores(queries, scores);
      StartValues(previous, rows, weights, output);
      PassTurn();
      WaitForWgmmas<1>();
      Weights next;
      weigh(next, false);
      FinishValues(previous, weights, output);
      CopyOperand(next, weights);
    }
    StartValues(tile_ - 1, rows, weights, output);
    FinishValues(tile_ - 1, weights, output);
  }

  QUIRE_DEVICE void WaitForKeys() {
    shared_.key_handoffs[tile_ % kStages].WaitUntilFull(tile_ / kStages);
  }

  QUIRE_DEVICE void StartScores(const SharedOperand<Config::kRows>& queries, Scores& scores) {
    const SharedOperand<kKeys> keys(SharedAddress(shared_.keys[tile_ % kStages]));
    BeginWgmmas();
    Wgmma<kType, SumOver::kColumns, false>(queries.Columns(0), keys.Columns(0), scores);
#pragma unroll
    for (int step = 1; step < Config::kKeyDim / 16; ++step) {
      Wgmma<kType, SumOver::kColumns, true>(queries.Columns(step), keys.Columns(step), scores);
    }
    CommitWgmmas();
  }

  QUIRE_DEVICE void StartValues(uint32_t tile, Rows& rows, Weights& weights, Output& output) {
    const SharedOperand<kKeys> values(SharedAddress(shared_.values[tile % kStages]));
    if (rows.needs_rescale()) [[unlikely]] {
      rows.Rescale(output);
    }
    shared_.value_handoffs[tile % kStages].WaitUntilFull(tile / kStages);
    Pin(weights);
    Pin(output);
    BeginWgmmas();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      Wgmma<kType, SumOver::kRows, true>(&weights[4 * step], values.Rows(step), output);
    }
    CommitWgmmas();
  }

  QUIRE_DEVICE void FinishValues(uint32_t tile, Weights& weights, Output& output) {
    WaitForWgmmas<0>();
    Pin(weights);
    Pin(output);
    shared_.value_handoffs[tile % kStages].Release();
  }

  QUIRE_DEVICE void WaitForTurn() const { SyncAt(kTurn + warpgroup_, 2 * kWarpgroupSize); }
  QUIRE_DEVICE void PassTurn() const {
    ArriveAt(kTurn + (warpgroup_ == Config::kConsumers - 1 ? 0 : warpgroup_ + 1),
             2 * kWarpgroupSize);
  }

  const AttendParams& params_;
  typename Config::Shared& shared_;
  int warp_;
  int warpgroup_;
  uint32_t tile_ = 0;  // The next to score.
};

template <typename Config>
__global__ void __launch_bounds__(Config::kThreads, 1)
    Sm90Prefill(const __grid_constant__ AttendParams params,
                const __grid_constant__ TensorMaps maps) {
  extern __shared__ __align__(kTileAlignment) char memory[];
  auto& shared = SharedAs<typename Config::Shared>(memory);
  const bool has_work = BeginPipeline(params, maps, shared.pieces, [&] {
    constexpr int kReaders = Config::kConsumerWarps;
    shared.pieces.Initialize(kLoaderWarps + kReaders);
    for (Handoff& handoff : shared.query_handoffs) handoff.Initialize(kWarpgroupSize, kReaders);
    for (Handoff& handoff : shared.key_handoffs) handoff.Initialize(1, kReaders);
    for (Handoff& handoff : shared.value_handoffs) handoff.Initialize(1, kReaders);
    for (Barrier& barrier : shared.landed) barrier.Initialize(1);
  });
  if (!has_work) return;
  if (WarpHere() >= kLoaderWarps) {
    RaiseRegisterLimit<Config::kConsumerRegisters>();
    Consumer<Config>(params, shared, WarpHere() - kLoaderWarps).Run();
    shared.pieces.template End<Config::kConsumerWarps>(params, WarpHere() - kLoaderWarps);
  } else {
    LowerRegisterLimit<Config::kLoaderRegisters>();
    Load<Config>(params, maps, shared, WarpHere());
  }
}

template <int kDim, Element kKvType>
Kernel InstanceOf(Calls calls) {
  return InstanceFor<Calls::kAny, Calls::kPlain, Calls::kDirect>(calls, [&]<Calls kCalls>() {
    // Calls without a planner seldom have an FP8 cache.
    constexpr bool kIsRare = kCalls == Calls::kDirect && kKvType == Element::kFp8;
    return AsKernel(Sm90Prefill<Sm90Config<kDim, kKvType, kIsRare ? Calls::kAny : kCalls>>);
  });
}

}  // namespace

Kernel Sm90PrefillEntry(const Shape& shape, const Tile& tile) {
  if (shape.kv_type == Element::kFp8) {
    return InstanceFor<64, 128, 256>(
        tile.key_dim, [&]<int kDim>() { return InstanceOf<kDim, Element::kFp8>(tile.calls); });
  }
  return InstanceFor<64, 96, 128, 192, 256>(tile.key_dim, [&]<int kDim>() {
    return InstanceFor<Element::kHalf, Element::kBFloat16>(
        shape.kv_type, [&]<Element kKvType>() { return InstanceOf<kDim, kKvType>(tile.calls); });
  });
}

}  // namespace quire::cuda
