// Decode of up to 32 rows over a latent cache, on every card. See docs/kernels/latent.md.
//
// A crew of four warps takes 16 rows, and shares each tile. A warp scores a quarter of the dims,
// the quarters meet in shared memory, and the warp then weighs a quarter of the output columns. The
// second crew does all the loading, which with 16 rows or fewer is all that it does.

#include <cstdint>

#include "kernels/cuda/common/results.cuh"
#include "kernels/cuda/common/row_copy.cuh"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/latent/spec.h"
#include "kernels/cuda/narrow/merge_last.cuh"
#include "kernels/cuda/narrow/query.cuh"
#include "kernels/cuda/narrow/rows.cuh"
#include "kernels/cuda/narrow/span.cuh"

namespace quire::cuda {
namespace {

constexpr int kKeys = LatentDecodeLayout::kKeys;
constexpr int kWarps = LatentDecodeLayout::kWarps;
constexpr int kCrews = LatentDecodeLayout::kCrews;
constexpr int kThreads = LatentDecodeLayout::kThreads;
constexpr int kStageBytes = LatentDecodeLayout::kStageBytes;
constexpr int kWarpColumns = kLatentValueDim / kWarps;
constexpr int kValueSteps = kWarpColumns / 16;
constexpr int kWarpOutputBytes = kMaxWarpRows * kWarpColumns * sizeof(float);
static_assert(kWarps * kWarpOutputBytes <= kStageBytes, "The output leaves through a free stage.");
static_assert(kLatentKeyDim - kLatentValueDim == kWarps * 16, "Each warp takes one rotary step.");

QUIRE_DEVICE void MeetAll() { SyncAt(1, kThreads); }
QUIRE_DEVICE void MeetCrew(int crew) { SyncAt(2 + crew, kWarps * kWarpSize); }

// The block's stages. Each warp of the second crew fills a quarter of every stage's rows.
template <Element kKvType>
class BlockRing {
 public:
  QUIRE_DEVICE BlockRing(const AttendParams& params, const OwnSpan& span, uint32_t memory, int warp)
      : params_(params),
        cursor_(span, 0, 1),
        first_row_((warp - kWarps) * kWarpRows),
        begin_(memory),
        free_(memory) {}

  QUIRE_DEVICE void Start() {
    if (!loads()) return;
    cursor_.Start();
    entry_ = cursor_.Entry(params_.cache, params_.cache.keys, row());
#pragma unroll 1
    for (int stage = 1; stage < params_.stages; ++stage) Refill();
  }

  // By every warp. Returns when the next tile has landed.
  QUIRE_DEVICE void Next() {
    if (params_.stages == LatentDecodeLayout::kManyStages) {
      WaitForCopies<LatentDecodeLayout::kManyStages - 2>();
    } else {
      WaitForCopies<0>();
    }
    MeetAll();
    if (loads()) Refill();
  }

 private:
  static constexpr int kWarpRows = kKeys / kWarps;
  static constexpr int kRowBytes = kLatentKeyDim * BytesOf(kKvType);

  QUIRE_DEVICE bool loads() const { return first_row_ >= 0; }
  QUIRE_DEVICE int row() const { return first_row_ + (Lane() % kWarpRows); }

  QUIRE_DEVICE void Refill() {
    const Cache& cache = params_.cache;
    if (!cursor_.done()) {
      RowCopy<kKeys, kWarpRows, kRowBytes / kChunkBytes>::template StartStored<kKvType>(
          cache, free_ + (first_row_ * kPanelBytes), cursor_.Row(cache, cache.keys, entry_, row()),
          kRowBytes);
      cursor_.Advance();
      entry_ = cursor_.Entry(cache, cache.keys, row());
    }
    CommitCopies();
    free_ += kStageBytes;
    if (free_ == begin_ + (params_.stages * kStageBytes)) free_ = begin_;
  }

  const AttendParams& params_;
  SpanCursor<kKeys> cursor_;
  int first_row_;
  uint32_t begin_;
  uint32_t free_;
  uint64_t entry_ = kNoPage;
};

struct Exchange {
  float4 quarters[kWarps][4][kWarpSize];

  // Every warp adds the quarters in the same order, so all get the same bits.
  QUIRE_DEVICE void Sum(int crew, int warp, float (&scores)[2][2][4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float(&four)[4] = scores[i / 2][i % 2];
      quarters[warp][i][Lane()] = {four[0], four[1], four[2], four[3]};
    }
    MeetCrew(crew);
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      float4 sum = quarters[0][i][Lane()];
#pragma unroll
      for (int other = 1; other < kWarps; ++other) {
        const float4 quarter = quarters[other][i][Lane()];
        sum = {sum.x + quarter.x, sum.y + quarter.y, sum.z + quarter.z, sum.w + quarter.w};
      }
      float(&four)[4] = scores[i / 2][i % 2];
      four[0] = sum.x, four[1] = sum.y, four[2] = sum.z, four[3] = sum.w;
    }
  }
};

struct AfterRing {
  Exchange exchanges[kCrews];
  WarpResults results;
};
static_assert(sizeof(AfterRing) <= LatentDecodeLayout::kOtherBytes);

template <Element kKvType>
class LatentBlock {
 public:
  QUIRE_DEVICE LatentBlock(const AttendParams& params, char* memory)
      : params_(params), memory_(memory), offset_(ring_bytes() - kStageBytes) {}

  QUIRE_DEVICE void Run() {
    const OwnSpan span(params_);
    BlockRing<kKvType> ring(params_, span, SharedAddress(memory_), warp_);
    NarrowPiece piece = span.front();
    span.WaitForInputs(params_);
    if (span.empty()) return;
    ring.Start();
    if (piece.parts > 1 && Thread() == 0) Arrivals(params_, piece).Open();
#pragma unroll 1
    for (int next = 1; piece.rows > 0; ++next) {
      Attend(piece, ring);
      if (next == span.size()) break;
      piece = span[next];
    }
    if (params_.direct.cluster_shift > 0) FinishInCluster(piece);
  }

 private:
  using Math = DecodeMath<kKvType, kKeys, kMaxWarpRows>;
  using Rows = DecodeRows<Math, kValueSteps>;

  QUIRE_DEVICE int crew() const { return warp_ / kWarps; }
  QUIRE_DEVICE int quarter() const { return warp_ % kWarps; }
  QUIRE_DEVICE int ring_bytes() const { return params_.stages * kStageBytes; }
  QUIRE_DEVICE AfterRing& shared() const {
    return *reinterpret_cast<AfterRing*>(memory_ + ring_bytes());
  }
  QUIRE_DEVICE WarpResults& results() const { return shared().results; }

  QUIRE_DEVICE uint32_t NextStage(BlockRing<kKvType>& ring) {
    offset_ = offset_ + kStageBytes == ring_bytes() ? 0 : offset_ + kStageBytes;
    ring.Next();
    return SharedAddress(memory_) + offset_;
  }

  QUIRE_DEVICE void Attend(const NarrowPiece& piece, BlockRing<kKvType>& ring) {
    const WarpRows own = {piece, piece.kv_head, crew() * kMaxWarpRows};
    const bool hands_in = piece.partial_row == kNone || params_.direct.cluster_shift > 0;
    if (own.first_row >= piece.rows) {
#pragma unroll 1
      for (int tiles = KeysOf(piece).Tiles(kKeys); tiles > 0; --tiles) NextStage(ring);
      if (hands_in) MeetAll();
      return;
    }
    const uint32_t own_panels =
        ChunkOffset<kKeys>(0, quarter() * kValueSteps * Math::kChunksPerStep);
    const int rotary_chunk = ((kLatentValueDim / 16) + quarter()) * Math::kChunksPerStep;
    const DecodeQuery<Math, kValueSteps + 1> query(
        params_, own, kLatentKeyDim, [&](const QueryRow& row, int step) {
          return step == kValueSteps ? AddressOf(params_.query_rope, row) + (2 * 16 * quarter())
                                     : AddressOf(params_.query, row) +
                                           (2 * quarter() * kWarpColumns) + (2 * 16 * step);
        });
    Rows rows(params_, own);
#pragma unroll 1
    for (TileCursor<kKeys> tile(piece, 0, 1); !tile.done(); tile.Advance()) {
      const uint32_t stage = NextStage(ring);
      typename Math::Scores scores = {};
      WithWidening<Math::kFp8>(params_, [&](auto way) {
#pragma unroll
        for (int step = 0; step < kValueSteps; ++step) {
          Math::AddToScores(stage + own_panels, step * Math::kChunksPerStep, query[step], scores,
                            way);
        }
        Math::AddToScores(stage, rotary_chunk, query[kValueSteps], scores, way);
      });
      query.Scale(scores);
      shared().exchanges[crew()].Sum(crew(), quarter(), scores);
      rows.Add(scores, tile.step_key, stage + own_panels, 0);
    }
    if (hands_in) {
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
          if (row < count) outputs[(row * kLatentValueDim) + column] = value;
        });
  }

  // A cluster's blocks have one piece each, so all their stages are free. Otherwise only the one
  // last read is, and the crews take turns to send their output through it.
  QUIRE_DEVICE void HandIn(const WarpRows& own, const Rows& rows) const {
    const bool is_in_cluster = params_.direct.cluster_shift > 0;
    const bool takes_turns = !is_in_cluster && own.piece.rows > kMaxWarpRows;
    const int count = Min(own.piece.rows - own.first_row, kMaxWarpRows);
    MeetAll();
    if (takes_turns && crew() == 1) SyncAt(2 + kCrews, kThreads);
    results().template HandIn<kWarpColumns>(
        rows, warp_, memory_,
        is_in_cluster ? warp_ * kWarpOutputBytes : offset_ + (quarter() * kWarpOutputBytes));
    if (is_in_cluster) return;
    __syncwarp();
#pragma unroll 2
    for (int row = 0; row < count; ++row) {
      StoreOutput(params_, own.piece, 0, own.first_row + row,
                  (quarter() * kWarpColumns) + (4 * Lane()),
                  results().template Sum<kWarpColumns>(memory_, {warp_, row, 4 * Lane()}, 1, 1));
    }
    __syncwarp();
    if (takes_turns && crew() == 0) ArriveAt(2 + kCrews, kThreads);
  }

  QUIRE_DEVICE void FinishInCluster(const NarrowPiece& piece) const {
    MergeInCluster<kLatentValueDim, kWarpColumns>(
        params_, piece, results(), memory_, [](int /*head*/, int row, int column) {
          return Cell{(row / kMaxWarpRows * kWarps) + (column / kWarpColumns), row % kMaxWarpRows,
                      column % kWarpColumns};
        });
    if (piece.parts > 1) {
      __syncthreads();
      MergeIfLast<kLatentValueDim>(params_, piece, results());
    }
    WaitForCluster();
  }

  const AttendParams& params_;
  char* memory_;
  int warp_ = Warp();
  int offset_;  // Of the stage last read, which no load is filling.
};

template <Element kKvType>
__global__ void __launch_bounds__(LatentDecodeLayout::kThreads, 1)
    LatentDecode(const __grid_constant__ AttendParams params) {
  extern __shared__ __align__(kTileAlignment) char memory[];
  LatentBlock<kKvType>(params, memory).Run();
}

}  // namespace

Kernel LatentDecodeEntry(const Shape& shape, const Tile& /*tile*/) {
  return InstanceFor<Element::kHalf, Element::kBFloat16, Element::kFp8>(
      shape.kv_type, [&]<Element kKvType>() { return AsKernel(LatentDecode<kKvType>); });
}

}  // namespace quire::cuda
