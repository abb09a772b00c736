// Decode over a latent cache, 16 rows at a time, on every card. See docs/kernels/latent.md.
//
// Four warps share each tile. A warp scores a quarter of the dims, the quarters meet in shared
// memory, and the warp then weighs a quarter of the output columns. Four more warps only load.

#include <cstdint>

#include "kernels/cuda/common/results.cuh"
#include "kernels/cuda/common/row_copy.cuh"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/latent/spec.h"
#include "kernels/cuda/narrow/query.cuh"
#include "kernels/cuda/narrow/rows.cuh"
#include "kernels/cuda/narrow/span.cuh"
#include "kernels/cuda/narrow/warp_results.cuh"

namespace quire::cuda {
namespace {

constexpr int kKeys = LatentDecodeLayout::kKeys;
constexpr int kWarps = LatentDecodeLayout::kWarps;
constexpr int kStageBytes = LatentDecodeLayout::kStageBytes;
constexpr int kWarpColumns = kLatentValueDim / kWarps;
constexpr int kValueSteps = kWarpColumns / 16;
constexpr int kWarpOutputBytes = kMaxWarpRows * kWarpColumns * sizeof(float);
static_assert(kWarps * kWarpOutputBytes <= kStageBytes, "The output leaves through a free stage.");
static_assert(kLatentKeyDim - kLatentValueDim == kWarps * 16, "Each warp takes one rotary step.");

// Every warp meets here before each tile, when that tile has landed and the previous one is free.
QUIRE_DEVICE void MeetAll() { SyncAt(1, LatentDecodeLayout::kThreads); }
QUIRE_DEVICE void MeetConsumers() { SyncAt(2, kWarps * kWarpSize); }

// The block's stages. Each loader warp fills a quarter of every stage's rows.
template <Element kKvType>
class BlockRing {
 public:
  QUIRE_DEVICE BlockRing(const AttendParams& params, const Span& span, uint32_t memory, int warp)
      : cache_(params.cache),
        cursor_(span, 0, 1),
        stages_(params.stages),
        first_row_(warp * kWarpRows),
        begin_(memory),
        free_(memory),
        entry_(cursor_.Entry(cache_, cache_.keys, row())) {
#pragma unroll 1
    for (int stage = 1; stage < stages_; ++stage) Refill();
  }

  QUIRE_DEVICE void Next() {
    if (stages_ == LatentDecodeLayout::kManyStages) {
      WaitForCopies<LatentDecodeLayout::kManyStages - 2>();
    } else {
      WaitForCopies<0>();
    }
    MeetAll();
    Refill();
  }

 private:
  static constexpr int kWarpRows = kKeys / kWarps;
  static constexpr int kRowBytes = kLatentKeyDim * BytesOf(kKvType);

  QUIRE_DEVICE int row() const { return first_row_ + (Lane() % kWarpRows); }

  QUIRE_DEVICE void Refill() {
    if (!cursor_.tile().done()) {
      RowCopy<kKeys, kWarpRows, kRowBytes / kChunkBytes>::template StartStored<kKvType>(
          cache_, free_ + (first_row_ * kPanelBytes),
          cursor_.Row(cache_, cache_.keys, entry_, row()), kRowBytes);
      cursor_.Advance();
      entry_ = cursor_.Entry(cache_, cache_.keys, row());
    }
    CommitCopies();
    free_ += kStageBytes;
    if (free_ == begin_ + (stages_ * kStageBytes)) free_ = begin_;
  }

  const Cache& cache_;
  SpanCursor<kKeys> cursor_;
  int stages_;
  int first_row_;
  uint32_t begin_;
  uint32_t free_;
  uint64_t entry_;
};

struct Exchange {
  float4 quarters[kWarps][4][kWarpSize];

  // Every warp adds the quarters in the same order, so all get the same bits.
  QUIRE_DEVICE void Sum(int warp, float (&scores)[2][2][4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float(&four)[4] = scores[i / 2][i % 2];
      quarters[warp][i][Lane()] = {four[0], four[1], four[2], four[3]};
    }
    MeetConsumers();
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
static_assert(sizeof(Exchange) == LatentDecodeLayout::kExchangeBytes);

// Straight from registers: eight lanes hold eight adjacent columns, which is a whole sector.
template <typename Rows>
QUIRE_DEVICE void StorePartialColumns(const AttendParams& params, const Piece& piece,
                                      const Rows& rows, int warp) {
  RowTotal* totals = params.work.partial_totals + piece.partial_row;
  float* outputs = PartialOutput(params, piece.partial_row) + (warp * kWarpColumns);
  rows.Export(
      [&](int row, RowTotal total) {
        if (warp == 0 && row < piece.rows) totals[row] = total;
      },
      [&](int row, int column, float value) {
        if (row < piece.rows) outputs[(row * kLatentValueDim) + column] = value;
      });
}

template <Element kKvType>
QUIRE_DEVICE void Load(const AttendParams& params, const Span& span, char* memory, int warp) {
  BlockRing<kKvType> ring(params, span, SharedAddress(memory), warp);
  int tiles = KeysOf(span.front()).Tiles(kKeys);
#pragma unroll 1
  for (int next = 1;; ++next) {
#pragma unroll 1
    for (; tiles > 0; --tiles) ring.Next();
    if (next == span.size()) break;
    tiles = KeysOf(span[next]).Tiles(kKeys);
  }
}

template <Element kKvType>
QUIRE_DEVICE void Consume(const AttendParams& params, const Span& span, char* memory, int warp) {
  using Math = DecodeMath<kKvType, kKeys, kMaxWarpRows>;
  const int ring_bytes = params.stages * kStageBytes;
  auto& exchange = *reinterpret_cast<Exchange*>(memory + ring_bytes);
  auto& results = *reinterpret_cast<WarpResults*>(&exchange + 1);
  const uint32_t own_panels = ChunkOffset<kKeys>(0, warp * kValueSteps * Math::kChunksPerStep);
  const int rotary_chunk = ((kLatentValueDim / 16) + warp) * Math::kChunksPerStep;
  int offset = ring_bytes - kStageBytes;  // Of the stage last read, which no load is filling.

  Piece piece = span.front();
#pragma unroll 1
  for (int next = 1;; ++next) {
    const DecodeQuery<Math, kValueSteps + 1> query(
        params, piece, piece.kv_head, kLatentKeyDim, [&](const QueryRow& row, int step) {
          return step == kValueSteps
                     ? AddressOf(params.query_rope, row) + (2 * 16 * warp)
                     : AddressOf(params.query, row) + (2 * warp * kWarpColumns) + (2 * 16 * step);
        });
    DecodeRows<Math, kValueSteps> rows(params, piece, piece.kv_head);
#pragma unroll 1
    for (TileCursor<kKeys> tile(piece, 0, 1); !tile.done(); tile.Advance()) {
      offset = offset + kStageBytes == ring_bytes ? 0 : offset + kStageBytes;
      const uint32_t stage = SharedAddress(memory) + offset;
      MeetAll();
      typename Math::Scores scores = {};
      WithWidening<Math::kFp8>(params, [&](auto way) {
#pragma unroll
        for (int step = 0; step < kValueSteps; ++step) {
          Math::AddToScores(stage + own_panels, step * Math::kChunksPerStep, query[step], scores,
                            way);
        }
        Math::AddToScores(stage, rotary_chunk, query[kValueSteps], scores, way);
      });
      query.Scale(scores);
      exchange.Sum(warp, scores);
      rows.Add(scores, tile.first_key, stage + own_panels, 0);
    }

    if (piece.partial_row != kNone) {
      StorePartialColumns(params, piece, rows, warp);
    } else {
      MeetConsumers();
      results.HandIn<kWarpColumns>(rows, warp, memory, offset + (warp * kWarpOutputBytes));
      __syncwarp();
#pragma unroll 2
      for (int row = 0; row < piece.rows; ++row) {
        StoreOutput(params, piece, 0, row, (warp * kWarpColumns) + (4 * Lane()),
                    results.Sum<kWarpColumns>(memory, {warp, 1, 1}, row, 4 * Lane()));
      }
      __syncwarp();
    }
    if (next == span.size()) break;
    piece = span[next];
  }
}

template <Element kKvType>
__global__ void __launch_bounds__(LatentDecodeLayout::kThreads, 1)
    LatentDecode(const __grid_constant__ AttendParams params) {
  extern __shared__ __align__(kTileAlignment) char memory[];
  const int warp = Warp();
  const Span span(params);
  if (span.empty()) return;
  span.Append(params);
  if (warp < kWarps) {
    Consume<kKvType>(params, span, memory, warp);
  } else {
    Load<kKvType>(params, span, memory, warp - kWarps);
  }
}

}  // namespace

Kernel LatentDecodeEntry(const Shape& shape, const Tile& /*tile*/, int /*rows*/) {
  return InstanceFor<Element::kHalf, Element::kBFloat16, Element::kFp8>(
      shape.kv_type, [&]<Element kKvType>() { return AsKernel(LatentDecode<kKvType>); });
}

}  // namespace quire::cuda
