// Prefill with wgmma, for Hopper. See docs/kernels/prefill.md.
//
// Four loader warps each keep one buffer full: two of K and two of V. Consumer warpgroups own 64
// rows each, and take turns on the tensor cores so that one's softmax runs under another's
// products.

#include <cstdint>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/prefill/spec.h"
#include "kernels/cuda/ptx/wgmma.cuh"
#include "kernels/cuda/wide/pipeline.cuh"
#include "kernels/cuda/wide/tile_output.cuh"
#include "kernels/cuda/wide/tile_rows.cuh"

namespace quire::cuda {
namespace {

constexpr int kStages = kLoaderWarps / 2;

// Named barriers, each followed by the other consumers'.
constexpr int kTurn = 1;
constexpr int kOwnQueries = 4;

template <int kDim, Element kQueryType>
struct Sm90Config {
  static constexpr Element kType = kQueryType;
  static constexpr int kKeyDim = Sm90PrefillTile(kDim).key_dim;
  static constexpr int kValueDim = Sm90PrefillTile(kDim).value_dim;
  static constexpr int kRows = Sm90PrefillTile(kDim).rows;
  static constexpr int kKeys = Sm90PrefillTile(kDim).keys;
  static constexpr int kQueryBuffers = Sm90QueryBuffers(kDim);
  static constexpr int kConsumers = kRows / 64;
  static constexpr int kConsumerWarps = kRows / 16;
  static constexpr int kThreads = Sm90PrefillTile(kDim).threads;
  static constexpr int kLoaderRegisters = kConsumers == 3 ? 32 : 40;
  static constexpr int kConsumerRegisters = kConsumers == 3 ? 160 : 232;

  struct Shared {
    char queries[kQueryBuffers][kRows * kKeyDim * 2];
    char keys[kStages][kKeys * kKeyDim * 2];
    char values[kStages][kKeys * kValueDim * 2];
    PieceChannel pieces;
    Handoff query_handoffs[kQueryBuffers];
    Handoff key_handoffs[kStages];
    Handoff value_handoffs[kStages];
  };

  static_assert(kStages == Sm90PrefillTile(kDim).stages);
  static_assert(sizeof(Shared) <= Sm90PrefillTile(kDim).shared_bytes);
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
  for (int row = 16 * warp; row < Config::kRows && number > 0; row += 16 * kLoaderWarps) {
    GatherQueries<Config::kRows, Config::kKeyDim / 64>(params, params.query, params.shape.key_dim,
                                                       piece, row,
                                                       SharedAddress(shared.queries[buffer]));
  }
  handoff.full.ArriveAfterCopies();
}

// Tiles are numbered through all the block's pieces, and tile n goes to stage n % 2.
template <typename Config, bool kLoadsKeys>
QUIRE_DEVICE void Load(const AttendParams& params, const TensorMaps& maps,
                       typename Config::Shared& shared, int stage) {
  constexpr int kKeys = Config::kKeys;
  using Loader =
      TileLoader<Config::kType, kKeys, (kLoadsKeys ? Config::kKeyDim : Config::kValueDim) / 64>;
  const TileBuffer buffer = {
      .tensor = kLoadsKeys ? params.cache.keys : params.cache.values,
      .map = kLoadsKeys ? maps.keys : maps.values,
      .tile = SharedAddress(kLoadsKeys ? shared.keys[stage] : shared.values[stage]),
      .handoff = kLoadsKeys ? shared.key_handoffs[stage] : shared.value_handoffs[stage]};
  int tile = stage;  // This warp's next, counted from the current piece's first.
  int use = 0;
#pragma unroll 1
  for (int number = 0;; ++number) {
    // Whichever K warp does not have the previous piece's last tile is free first.
    if (kLoadsKeys && tile == 0) shared.pieces.Fetch(params, number);
    const Piece* piece = shared.pieces.Acquire(number);
    if (piece == nullptr) break;
    const int tiles = Uniform(KeysOf(*piece).Tiles(kKeys));
    // Q is due with the first tile of K, and before any other.
    const int tile_after_queries = kLoadsKeys && tile == 0 && tiles > 0 ? kStages : tile;
#pragma unroll 1
    for (;; tile += kStages) {
      if (tile == tile_after_queries) {
        // At the start every SM loads at once, and what is needed first must not queue behind the
        // rest.
        if (number == 0 && tiles > 0) shared.key_handoffs[0].WaitUntilFull(0);
        LoadQueries<Config>(params, shared, *piece, number, kLoadsKeys ? stage : kStages + stage);
      }
      if (tile >= tiles) break;
      Loader::Load(params, maps.box_tokens, buffer, use++, *piece,
                   LastTileKey<kKeys>(*piece) - (tile * kKeys));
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

  // Returns how many pieces the block has done.
  QUIRE_DEVICE int Run() {
    if (warpgroup_ == Config::kConsumers - 1) PassTurn();
    int number = 0;
#pragma unroll 1
    for (;; ++number) {
      const Piece* piece = shared_.pieces.Acquire(number);
      if (piece == nullptr) break;
      // The first queries are the most urgent load, and these warps have nothing else to do.
      if (number == 0) {
        GatherQueries<Config::kRows, Config::kKeyDim / 64>(
            params_, params_.query, params_.shape.key_dim, *piece, 16 * warp_,
            SharedAddress(shared_.queries[0]));
      }
      TileRows rows(params_, *piece, 16 * warp_);
      if (number == 0) FinishOwnQueries(kOwnQueries + warpgroup_, kWarpgroupSize);
      float output[Config::kValueDim / 2] = {};
      Attend(*piece, number, rows, output);
      rows.FinishSums();
      StoreTile<kType>(params_, *piece, rows, output);
      shared_.pieces.Release(number);
    }
    return number;
  }

 private:
  static constexpr Element kType = Config::kType;
  static constexpr int kKeys = Config::kKeys;
  using Scores = float[kKeys / 2];
  using Weights = uint32_t[kKeys / 4];
  using Output = float[Config::kValueDim / 2];

  // Each step scores one tile while it adds the values of the tile before.
  QUIRE_DEVICE void Attend(const Piece& piece, int number, TileRows& rows, Output& output) {
    const int buffer = number % Config::kQueryBuffers;
    Handoff& query_handoff = shared_.query_handoffs[buffer];
    const SharedOperand<Config::kRows> queries(SharedAddress(shared_.queries[buffer]) +
                                               (warpgroup_ * 64 * kPanelBytes));
    int first_key = Uniform(LastTileKey<kKeys>(piece));
    const uint32_t end = tile_ + Uniform(KeysOf(piece).Tiles(kKeys));
    query_handoff.WaitUntilFull(number / Config::kQueryBuffers);
    FenceAsyncProxy();
    if (tile_ == end) {
      query_handoff.Release();
      return;
    }

    Scores scores;
    Weights weights;
    const auto weigh = [&](Weights& into) {
      Pin(scores);
      shared_.key_handoffs[tile_ % kStages].Release();
      if (++tile_ == end) query_handoff.Release();
      rows.Weigh<kType>(scores, first_key, into);
      first_key -= kKeys;
    };

    WaitForKeys();
    WaitForTurn();
    StartScores(queries, scores);
    PassTurn();
    WaitForWgmmas<0>();
    weigh(weights);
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
      weigh(next);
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

  QUIRE_DEVICE void StartValues(uint32_t tile, TileRows& rows, Weights& weights, Output& output) {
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
  const bool has_pieces = BeginPipeline(params, maps, shared.pieces, [&] {
    constexpr int kReaders = Config::kConsumerWarps;
    shared.pieces.Initialize(kLoaderWarps + kReaders);
    for (Handoff& handoff : shared.query_handoffs) handoff.Initialize(kWarpgroupSize, kReaders);
    for (Handoff& handoff : shared.key_handoffs) handoff.Initialize(1, kReaders);
    for (Handoff& handoff : shared.value_handoffs) handoff.Initialize(1, kReaders);
  });
  if (WarpHere() < kLoaderWarps) {
    LowerRegisterLimit<Config::kLoaderRegisters>();
    if (!has_pieces) return;
    if (const int warp = WarpHere(); warp < kStages) {
      Load<Config, true>(params, maps, shared, warp);
    } else {
      Load<Config, false>(params, maps, shared, warp - kStages);
    }
  } else {
    RaiseRegisterLimit<Config::kConsumerRegisters>();
    const int pieces =
        has_pieces ? Consumer<Config>(params, shared, WarpHere() - kLoaderWarps).Run() : 0;
    EndWideKernel<Config::kConsumerWarps>(params, shared.pieces.counts(), WarpHere() - kLoaderWarps,
                                          pieces);
  }
}

}  // namespace

Kernel Sm90PrefillEntry(const Shape& shape, const Tile& tile, int /*rows*/) {
  return InstanceFor<64, 128, 192, 256>(tile.key_dim, [&]<int kDim>() {
    return InstanceFor<Element::kHalf, Element::kBFloat16>(shape.query_type, [&]<Element kType>() {
      return AsKernel(Sm90Prefill<Sm90Config<kDim, kType>>);
    });
  });
}

}  // namespace quire::cuda
