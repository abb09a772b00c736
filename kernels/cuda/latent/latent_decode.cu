// Absorbed MLA, 16 rows at a time, on every card. See docs/kernels/mla.md.
//
// A reader is four warps that share each of its tiles. A warp scores a quarter of the dims, the
// quarters meet in shared memory, and the warp then weighs a quarter of the output columns. A block
// has two readers where they fit, and they take alternate tiles.

#include <cstdint>

#include "kernels/cuda/common/results.cuh"
#include "kernels/cuda/common/row_copy.cuh"
#include "kernels/cuda/decode/query.cuh"
#include "kernels/cuda/decode/rows.cuh"
#include "kernels/cuda/decode/span.cuh"
#include "kernels/cuda/decode/warp_results.cuh"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/tiles.h"

namespace quire::cuda {
namespace {

constexpr int kKeys = LatentDecodeTile::kKeys;
constexpr int kWarps = LatentDecodeTile::kReaderWarps;
constexpr int kStageBytes = LatentDecodeTile::kStageBytes;
constexpr int kWarpColumns = kLatentValueDim / kWarps;
constexpr int kValueSteps = kWarpColumns / 16;
static_assert(kLatentKeyDim - kLatentValueDim == kWarps * 16, "Each warp takes one rotary step.");
static_assert(kNarrowRows * kLatentValueDim * sizeof(float) <= kStageBytes,
              "A reader hands in its output through a free stage.");

// A warp's place in its block.
struct Reader {
  int index;
  int count;
  int warp;  // Within the reader.

  QUIRE_DEVICE void Meet() const { SyncAt(1 + index, kWarps * kWarpSize); }
};

// A reader's two stages. Each warp fills a quarter of a stage's rows.
template <Element kKvType>
class ReaderRing {
 public:
  QUIRE_DEVICE ReaderRing(const Cache& cache, const Span& span, const Reader& reader,
                          uint32_t stages)
      : cache_(cache),
        reader_(reader),
        cursor_(span, reader.index, reader.count),
        stages_(stages, kStageBytes),
        entry_(cursor_.Entry(cache_, cache_.keys, row())) {
    Refill();
  }

  // The barrier both publishes the new tile and shows that every warp has left the previous one.
  QUIRE_DEVICE uint32_t Next() {
    WaitForCopies<0>();
    reader_.Meet();
    Refill();
    return stages_.free();
  }

  QUIRE_DEVICE uint32_t free_stage() const { return stages_.free(); }

 private:
  static constexpr int kWarpRows = kKeys / kWarps;
  static constexpr int kRowBytes = kLatentKeyDim * BytesOf(kKvType);

  QUIRE_DEVICE int row() const { return (reader_.warp * kWarpRows) + (Lane() % kWarpRows); }

  QUIRE_DEVICE void Refill() {
    if (!cursor_.tile().done()) {
      RowCopy<kKeys, kWarpRows, kRowBytes / kChunkBytes>::template StartStored<kKvType>(
          cache_, stages_.free() + (reader_.warp * kWarpRows * kPanelBytes),
          cursor_.Row(cache_, cache_.keys, entry_, row()), kRowBytes);
      cursor_.Advance();
      entry_ = cursor_.Entry(cache_, cache_.keys, row());
    }
    CommitCopies();
    stages_.Swap();
  }

  const Cache& cache_;
  const Reader& reader_;
  SpanCursor<kKeys> cursor_;
  StagePair stages_;
  uint64_t entry_;
};

struct Exchange {
  float4 quarters[kWarps][4][kWarpSize];

  // Every warp adds the quarters in the same order, so all get the same bits.
  QUIRE_DEVICE void Sum(const Reader& reader, float (&scores)[2][2][4]) {
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const float(&four)[4] = scores[i / 2][i % 2];
      quarters[reader.warp][i][Lane()] = {four[0], four[1], four[2], four[3]};
    }
    reader.Meet();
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

// A thread takes four columns of every so many rows.
QUIRE_DEVICE void CombineReaders(const AttendParams& params, const Piece& piece,
                                 const Reader& reader, const char* memory,
                                 const WarpResults& results) {
#pragma unroll 4
  for (int row = reader.index; row < piece.rows; row += reader.count) {
    const WarpSet warps = {reader.warp, kWarps, reader.count == 2 ? 2 : 1};
    StoreResult(params, piece, 0, row, (reader.warp * kWarpColumns) + (4 * Lane()),
                results.Sum<kWarpColumns>(memory, warps, row, 4 * Lane()));
  }
}

template <Element kKvType>
__global__ void __launch_bounds__(kMaxNarrowWarps* kWarpSize, 1)
    LatentDecode(const __grid_constant__ AttendParams params) {
  using Math = DecodeMath<kKvType, kKeys, kNarrowRows>;
  extern __shared__ __align__(kTileAlignment) char memory[];
  const int warp = Warp();
  const Reader reader = {warp / kWarps, static_cast<int>(blockDim.x) / (kWarps * kWarpSize),
                         warp % kWarps};
  char* own_memory = memory + (reader.index * LatentDecodeTile::kReaderBytes);
  auto& exchange = *reinterpret_cast<Exchange*>(own_memory + (kNarrowStages * kStageBytes));
  auto& results =
      *reinterpret_cast<WarpResults*>(memory + (reader.count * LatentDecodeTile::kReaderBytes));
  const uint32_t own_panels =
      ChunkOffset<kKeys>(0, reader.warp * kValueSteps * Math::kChunksPerStep);
  const int rotary_chunk = ((kLatentValueDim / 16) + reader.warp) * Math::kChunksPerStep;

  const Span span(params);
  if (span.empty()) return;
  span.Append(params);
  ReaderRing<kKvType> ring(params.cache, span, reader, SharedAddress(own_memory));

  Piece piece = span.front();
#pragma unroll 1
  for (int next = 1;; ++next) {
    const DecodeQuery<Math, kValueSteps + 1> query(
        params, piece, piece.kv_head, kLatentKeyDim, [&](const QueryRow& row, int step) {
          if (step == kValueSteps)
            return AddressOf(params.query_rope, row) + (2 * 16 * reader.warp);
          return AddressOf(params.query, row) + (2 * reader.warp * kWarpColumns) + (2 * 16 * step);
        });
    DecodeRows<Math, kValueSteps> rows(params, piece, piece.kv_head);
#pragma unroll 1
    for (TileCursor<kKeys> tile(piece, reader.index, reader.count); !tile.done(); tile.Advance()) {
      const uint32_t stage = ring.Next();
      typename Math::Scores scores = {};
#pragma unroll
      for (int step = 0; step < kValueSteps; ++step) {
        Math::AddToScores(stage + own_panels, step * Math::kChunksPerStep, query[step], scores);
      }
      Math::AddToScores(stage, rotary_chunk, query[kValueSteps], scores);
      query.Scale(scores);
      exchange.Sum(reader, scores);
      rows.Add(scores, tile.first_key, stage + own_panels, 0);
    }

    reader.Meet();
    constexpr int kWarpBytes = kNarrowRows * kWarpColumns * sizeof(float);
    results.HandIn<kWarpColumns>(
        rows, warp, memory, ring.free_stage() - SharedAddress(memory) + (reader.warp * kWarpBytes));
    __syncthreads();
    CombineReaders(params, piece, reader, memory, results);
    if (next == span.size()) break;
    __syncthreads();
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
