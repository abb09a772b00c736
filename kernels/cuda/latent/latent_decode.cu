// Decode of up to 32 rows over a latent cache, on every card. See docs/kernels/latent.md.
//
// A crew of four warps takes 16 rows, and shares each tile. A warp scores a quarter of the dims,
// the quarters meet in shared memory, and the warp then weighs a quarter of the output columns.
// Four more warps only load. Under GQA, a tile's keys and its values take a stage each.

#include <cstdint>

#include "kernels/cuda/common/results.cuh"
#include "kernels/cuda/common/row_copy.cuh"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/latent/spec.h"
#include "kernels/cuda/narrow/exchange.cuh"
#include "kernels/cuda/narrow/merge_last.cuh"
#include "kernels/cuda/narrow/query.cuh"
#include "kernels/cuda/narrow/rows.cuh"
#include "kernels/cuda/narrow/span.cuh"

namespace quire::cuda {
namespace {

constexpr int kKeys = kCrewKeys;
constexpr int kCrews = LatentDecodeLayout::kCrews;
constexpr int kThreads = LatentDecodeLayout::kThreads;

// Named barriers. The last is followed by the second crew's.
enum NamedBarrier : uint8_t { kTile = 1, kStageIsFree, kScored };

template <Element kKv, int kColumns, bool kLatent, bool kLean = false>
struct LatentDecodeConfig {
  static constexpr Element kKvType = kKv;
  static constexpr bool kIsLatent = kLatent;
  static constexpr bool kIsLean = kLean;
  static constexpr int kValueDim = kColumns;
  static constexpr int kKeyDim = kValueDim + (kIsLatent ? kRotaryDim : 0);
  static constexpr int kStageBytes = LatentDecodeLayout::StageBytes(kKeyDim);
  static constexpr int kStagesPerTile = kIsLatent ? 1 : 2;
};

// The block's stages. Each loading warp fills a quarter of every stage's rows.
template <typename Config>
class BlockRing {
 public:
  QUIRE_DEVICE BlockRing(const AttendParams& params, const OwnSpan& span, uint32_t memory,
                         int quarter)
      : params_(params),
        cursor_(span, 0, 1),
        first_row_(quarter * kWarpRows),
        begin_(memory),
        free_(memory) {
    cursor_.Start();
    entry_ = cursor_.Entry(params_.cache, tensor(), row());
#pragma unroll 1
    for (int stage = 1; stage < params_.stages; ++stage) Refill();
  }

  // Hands over the next stage once it has landed, and refills the one before.
  QUIRE_DEVICE void Next() {
    if (params_.stages == LatentDecodeLayout::kManyStages) {
      WaitForCopies<LatentDecodeLayout::kManyStages - 2>();
    } else {
      WaitForCopies<0>();
    }
    SyncAt(kTile, kThreads);
    Refill();
  }

 private:
  static constexpr int kWarpRows = kKeys / kCrewWarps;
  static constexpr int kRowChunks = Config::kKeyDim * BytesOf(Config::kKvType) / kChunkBytes;

  QUIRE_DEVICE int row() const { return first_row_ + (Lane() % kWarpRows); }
  QUIRE_DEVICE const PagedTensor& tensor() const {
    return wants_values_ ? params_.cache.values : params_.cache.keys;
  }

  QUIRE_DEVICE void Refill() {
    const Cache& cache = params_.cache;
    if (!cursor_.done()) {
      RowCopy<kKeys, kWarpRows, kRowChunks>::template StartStored<Config::kKvType>(
          cache, free_ + (first_row_ * kPanelBytes), cursor_.Row(cache, tensor(), entry_, row()),
          cache.keys.row_bytes);
      wants_values_ = !Config::kIsLatent && !wants_values_;
      if (!wants_values_) cursor_.Advance();
      entry_ = cursor_.Entry(cache, tensor(), row());
    }
    CommitCopies();
    free_ += Config::kStageBytes;
    if (free_ == begin_ + (params_.stages * Config::kStageBytes)) free_ = begin_;
  }

  const AttendParams& params_;
  SpanCursor<kKeys> cursor_;
  int first_row_;
  uint32_t begin_;
  uint32_t free_;
  bool wants_values_ = false;
  uint64_t entry_;
};

struct AfterRing {
  Exchange exchanges[kCrews];
  Span
      spans[kThreads / kWarpSize];  // What each warp has left, which spares it two dozen registers.
  WarpResults results;
};
static_assert(sizeof(AfterRing) <= LatentDecodeLayout::kOtherBytes);

template <typename Config>
class LatentBlock {
 public:
  QUIRE_DEVICE LatentBlock(const AttendParams& params, char* memory)
      : params_(params), memory_(memory), offset_(ring_bytes() - kStageBytes) {}

  QUIRE_DEVICE void Run() {
    const OwnSpan span(params_, !Config::kIsLean && params_.direct);
    if (Lane() == 0) rest() = span.record();
    __syncwarp();
    span.WaitForInputs(params_);
    if (span.empty()) return;
    if (crew() == kCrews) {
      BlockRing<Config> ring(params_, span, SharedAddress(memory_), quarter());
      ForEachPiece([&](const NarrowPiece& piece) { KeepStep(piece, [&] { ring.Next(); }); });
    } else {
      if (is_in_cluster() && Uniform(span.front().parts) > 1) {
        Arrivals(params_, span.front()).Open();
      }
      ForEachPiece([&](const NarrowPiece& piece) {
        if (crew() * kMaxWarpRows < Uniform(piece.rows)) {
          Attend(piece);
        } else {
          KeepStep(piece, [&] { NextStage(); });
        }
      });
    }
    if (is_in_cluster()) FinishInCluster(rest().first);
  }

 private:
  static constexpr int kStageBytes = Config::kStageBytes;
  static constexpr int kValueDim = Config::kValueDim;
  static constexpr int kWarpColumns = kValueDim / kCrewWarps;
  static constexpr int kValueSteps = kWarpColumns / 16;
  static constexpr int kKeySteps = Config::kKeyDim / kCrewWarps / 16;
  static constexpr int kWarpOutputBytes = kMaxWarpRows * kWarpColumns * sizeof(float);
  static_assert(kCrewWarps * kWarpOutputBytes <= kStageBytes,
                "The output leaves through a free stage.");
  static_assert(kRotaryDim == kCrewWarps * 16, "Each warp takes one rotary step.");

  using Math = DecodeMath<Config::kKvType, kKeys, kMaxWarpRows>;
  using Rows = DecodeRows<Math, kValueSteps, !Config::kIsLean>;

  QUIRE_DEVICE int crew() const { return warp_ / kCrewWarps; }
  QUIRE_DEVICE int quarter() const { return warp_ % kCrewWarps; }
  QUIRE_DEVICE int ring_bytes() const { return params_.stages * kStageBytes; }
  QUIRE_DEVICE AfterRing& shared() const {
    return *reinterpret_cast<AfterRing*>(memory_ + ring_bytes());
  }
  QUIRE_DEVICE WarpResults& results() const { return shared().results; }
  QUIRE_DEVICE bool is_in_cluster() const {
    return !Config::kIsLean && params_.direct.cluster_shift > 0;
  }
  QUIRE_DEVICE bool HandsIn(const Piece& piece) const {
    return Uniform(piece.partial_row) == kNone || is_in_cluster();
  }

  QUIRE_DEVICE Span& rest() const { return shared().spans[warp_]; }

  template <typename Visit>
  QUIRE_DEVICE void ForEachPiece(Visit visit) const {
    Span& span = rest();
#pragma unroll 1
    while (Uniform(span.first.rows) > 0) {
      visit(span.first);
      if (Uniform(span.more) == 0) break;
      __syncwarp();
      if (Lane() == 0) span = {params_.work.narrow_pieces[span.next], span.next + 1, span.more - 1};
      __syncwarp();
    }
  }

  // For warps without rows, which come to the same meetings as the others.
  template <typename Next>
  QUIRE_DEVICE void KeepStep(const Piece& piece, Next next) const {
#pragma unroll 1
    for (int left = Uniform(KeysOf(piece).Tiles(kKeys)) * Config::kStagesPerTile; left > 0; --left)
      next();
    if (HandsIn(piece)) SyncAt(kTile, kThreads);
  }

  QUIRE_DEVICE uint32_t NextStage() {
    offset_ = offset_ + kStageBytes == ring_bytes() ? 0 : offset_ + kStageBytes;
    SyncAt(kTile, kThreads);
    return SharedAddress(memory_) + offset_;
  }

  QUIRE_DEVICE void Attend(const NarrowPiece& piece) {
    const WarpRows own = {piece, piece.kv_head, crew() * kMaxWarpRows};
    constexpr int kWarpChunks = kValueSteps * Math::kChunksPerStep;
    const uint32_t own_panels = quarter() * kWarpChunks / kPanelChunks * kKeys * kPanelBytes;
    const int own_chunk = quarter() * kWarpChunks % kPanelChunks;
    const int rotary_chunk = ((kValueDim / 16) + quarter()) * Math::kChunksPerStep;
    const int rotary_dims = Max(params_.shape.key_dim - kValueDim - (16 * quarter()), 0);
    const DecodeQuery<Math, kKeySteps> query(
        params_, own, kWarpColumns + rotary_dims, [&](const QueryRow& row, int step) {
          return step == kValueSteps ? AddressOf(params_.query_rope, row) + (2 * 16 * quarter())
                                     : AddressOf(params_.query, row) +
                                           (2 * quarter() * kWarpColumns) + (2 * 16 * step);
        });
    Rows rows(params_, own);
    int first_key = Uniform(piece.key_begin & -kKeys);
#pragma unroll 1
    for (int left = Uniform(KeysOf(piece).Tiles(kKeys)); left > 0; --left, first_key += kKeys) {
      const uint32_t keys = NextStage();
      typename Math::Scores scores = {};
      WithWidening<Math::kFp8>(params_, [&](auto way) {
#pragma unroll
        for (int step = 0; step < kValueSteps; ++step) {
          Math::AddToScores(keys + own_panels, own_chunk + (step * Math::kChunksPerStep),
                            query[step], scores, way);
        }
        if constexpr (Config::kIsLatent) {
          Math::AddToScores(keys, rotary_chunk, query[kValueSteps], scores, way);
        }
      });
      query.Scale(scores);
      shared().exchanges[crew()].Sum(kScored + crew(), quarter(), scores);
      const uint32_t values = Config::kIsLatent ? keys : NextStage();
      rows.Add(scores, first_key, values + own_panels, own_chunk);
    }
    if (HandsIn(piece)) {
      HandIn(own, rows);
    } else {
      StorePartialColumns(own, rows);
    }
  }

  // Straight from registers: eight lanes hold eight adjacent columns, which is a whole sector.
  QUIRE_DEVICE void StorePartialColumns(const WarpRows& own, const Rows& rows) const {
    const int count = own.piece.rows - own.first_row;
    const int first = own.piece.partial_row + own.first_row;
    RowTotal* totals = params_.work.partial_totals + first;
    float* outputs = PartialOutput(params_, first) + (quarter() * kWarpColumns);
    rows.Export(
        [&](int row, RowTotal total) {
          if (quarter() == 0 && row < count) totals[row] = total;
        },
        [&](int row, int column, float value) {
          if (row < count) outputs[(row * kValueDim) + column] = value;
        });
  }

  // A cluster's blocks have one piece each, so all their stages are free. Otherwise only the one
  // last read is, and the crews take turns to send their output through it.
  QUIRE_DEVICE void HandIn(const WarpRows& own, const Rows& rows) const {
    constexpr int kBothCrews = kCrews * kCrewWarps * kWarpSize;
    constexpr int kRowLanes = kWarpColumns / 4;
    const bool takes_turns = !is_in_cluster() && Uniform(own.piece.rows) > kMaxWarpRows;
    const int count = Min(own.piece.rows - own.first_row, kMaxWarpRows);
    SyncAt(kTile, kThreads);
    if (takes_turns && crew() == 1) SyncAt(kStageIsFree, kBothCrews);
    results().template HandIn<kWarpColumns>(
        rows, warp_, memory_,
        is_in_cluster() ? warp_ * kWarpOutputBytes : offset_ + (quarter() * kWarpOutputBytes));
    if (is_in_cluster()) return;
    __syncwarp();
    const int column = 4 * (LaneHere() % kRowLanes);
#pragma unroll 2
    for (int row = LaneHere() / kRowLanes; row < count; row += kWarpSize / kRowLanes) {
      StoreOutput(params_, own.piece, 0, own.first_row + row, (quarter() * kWarpColumns) + column,
                  results().template Sum<kWarpColumns>(memory_, {warp_, row, column}, 1, 1));
    }
    __syncwarp();
    if (takes_turns && crew() == 0) ArriveAt(kStageIsFree, kBothCrews);
  }

  QUIRE_DEVICE void FinishInCluster(const NarrowPiece& piece) const {
    MergeInCluster<kValueDim, kWarpColumns>(
        params_, piece, results(), memory_, [](int /*head*/, int row, int column) {
          return Cell{(row / kMaxWarpRows * kCrewWarps) + (column / kWarpColumns),
                      row % kMaxWarpRows, column % kWarpColumns};
        });
    if (piece.parts > 1) {
      __syncthreads();
      MergeIfLast<kValueDim>(params_, piece, results());
    }
    WaitForCluster();
  }

  const AttendParams& params_;
  char* memory_;
  int warp_ = Warp();
  int offset_;  // Of the stage last read, which no load is filling.
};

template <typename Config>
__global__ void __launch_bounds__(kThreads, 1)
    LatentDecode(const __grid_constant__ AttendParams params) {
  extern __shared__ __align__(kTileAlignment) char memory[];
  LatentBlock<Config>(params, memory).Run();
}

}  // namespace

Kernel LatentDecodeEntry(const Shape& shape, const Tile& tile) {
  return InstanceFor<Element::kHalf, Element::kBFloat16, Element::kFp8>(
      shape.kv_type, [&]<Element kKvType>() {
        if (!shape.latent) return AsKernel(LatentDecode<LatentDecodeConfig<kKvType, 512, false>>);
        if (tile.calls == Calls::kPlain && tile.value_dim == 512)
          return AsKernel(LatentDecode<LatentDecodeConfig<kKvType, 512, true, true>>);
        return InstanceFor<256, 512>(tile.value_dim, [&]<int kDim>() {
          return AsKernel(LatentDecode<LatentDecodeConfig<kKvType, kDim, true>>);
        });
      });
}

}  // namespace quire::cuda
