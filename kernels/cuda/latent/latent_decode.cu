// Absorbed MLA, 16 rows at a time, on every card. See docs/kernels/mla.md.
//
// Four warps share each tile. A warp scores a quarter of the dims, the quarters meet in shared
// memory, and the warp then weighs a quarter of the output columns.

#include <cstdint>

#include "kernels/cuda/common/results.cuh"
#include "kernels/cuda/common/row_copy.cuh"
#include "kernels/cuda/decode/query.cuh"
#include "kernels/cuda/decode/rows.cuh"
#include "kernels/cuda/decode/span.cuh"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/tiles.h"

namespace quire::cuda {
namespace {

constexpr int kKeys = LatentDecodeTile::kKeys;
constexpr int kWarps = LatentDecodeTile::kWarps;
constexpr int kWarpColumns = kLatentValueDim / kWarps;
constexpr int kValueSteps = kWarpColumns / 16;
static_assert(kLatentKeyDim - kLatentValueDim == kWarps * 16, "Each warp takes one rotary step.");

// The block's stages. Each warp fills a quarter of every stage's rows.
template <Element kKvType>
class BlockRing {
 public:
  static constexpr int kStageBytes = LatentDecodeTile{kKvType}.stage_bytes();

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

  // The barrier both publishes the new tile and shows that every warp has left the previous one.
  QUIRE_DEVICE uint32_t Next() {
    WaitForCopies(stages_ - 2);
    __syncthreads();
    Refill();
    return free_;
  }

  QUIRE_DEVICE uint32_t free_stage() const { return free_; }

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
    __syncthreads();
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
static_assert(sizeof(Exchange) == LatentDecodeTile::kExchangeBytes);

// Stores a warp's columns, eight rows at a time through its quarter of a free stage.
template <typename Rows>
QUIRE_DEVICE void StoreColumns(const AttendParams& params, const Piece& piece, const Rows& rows,
                               int warp, char* stage) {
  struct Staging {
    float values[kRowsPerMma * kWarpColumns];
    RowTotal totals[kRowsPerMma];
  };
  static_assert(kWarps * sizeof(Staging) <= LatentDecodeTile{Element::kFp8}.stage_bytes());
  Staging& staging = reinterpret_cast<Staging*>(stage)[warp];
  const OutputScratch<kWarpColumns> scratch(staging.values);
  const int column = (warp * kWarpColumns) + (4 * Lane());
#pragma unroll
  for (int tile = 0; tile < kNarrowRows / kRowsPerMma; ++tile) {
    rows.Export(
        tile, [&](int row, RowTotal total) { staging.totals[row] = total; },
        [&](int row, int dim, float value) { scratch.At(row, dim) = value; });
    __syncwarp();
#pragma unroll 4
    for (int i = 0; i < Min(kRowsPerMma, piece.rows - (tile * kRowsPerMma)); ++i) {
      StoreResult(params, piece, 0, (tile * kRowsPerMma) + i, column,
                  {staging.totals[i], scratch.Four(i, 4 * Lane())});
    }
    __syncwarp();
  }
}

template <Element kKvType>
__global__ void __launch_bounds__(kWarps* kWarpSize, 1)
    LatentDecode(const __grid_constant__ AttendParams params) {
  using Math = DecodeMath<kKvType, kKeys, kNarrowRows>;
  extern __shared__ __align__(kTileAlignment) char memory[];
  auto& exchange =
      *reinterpret_cast<Exchange*>(memory + (params.stages * BlockRing<kKvType>::kStageBytes));
  const int warp = Warp();
  const uint32_t own_panels = ChunkOffset<kKeys>(0, warp * kValueSteps * Math::kChunksPerStep);
  const int rotary_chunk = ((kLatentValueDim / 16) + warp) * Math::kChunksPerStep;

  const Span span(params.work);
  if (span.empty()) return;
  span.Append(params);
  BlockRing<kKvType> ring(params, span, SharedAddress(memory), warp);

  Piece piece = span.front();
#pragma unroll 1
  for (int next = 1;; ++next) {
    const DecodeQuery<Math, kValueSteps + 1> query(
        params, piece, piece.kv_head, [&](const QueryRow& row, int step, int dim) -> const char* {
          if (step == kValueSteps) {
            return AddressOf(params.query_rope, row) + (2 * ((16 * warp) + dim));
          }
          return AddressOf(params.query, row) + (2 * ((warp * kWarpColumns) + (16 * step) + dim));
        });
    DecodeRows<Math, kValueSteps> rows(params, piece, piece.kv_head);
#pragma unroll 1
    for (TileCursor<kKeys> tile(piece, 0, 1); !tile.done(); tile.Advance()) {
      const uint32_t stage = ring.Next();
      typename Math::Scores scores = {};
#pragma unroll
      for (int step = 0; step < kValueSteps; ++step) {
        Math::AddToScores(stage + own_panels, step * Math::kChunksPerStep, query[step], scores);
      }
      Math::AddToScores(stage, rotary_chunk, query[kValueSteps], scores);
      query.Scale(scores);
      exchange.Sum(warp, scores);
      rows.Add(scores, tile.first_key, stage + own_panels, 0);
    }

    __syncthreads();
    StoreColumns(params, piece, rows, warp, memory + (ring.free_stage() - SharedAddress(memory)));
    if (next == span.size()) break;
    piece = span[next];
  }
}

}  // namespace

Kernel LatentDecodeKernel(Element kv_type) {
  if (kv_type == Element::kFp8) return AsKernel(LatentDecode<Element::kFp8>);
  return kv_type == Element::kHalf ? AsKernel(LatentDecode<Element::kHalf>)
                                   : AsKernel(LatentDecode<Element::kBFloat16>);
}

}  // namespace quire::cuda
