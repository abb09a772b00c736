// Decode of up to 16 rows per KV head, on every card. See docs/kernels/decode.md.
//
// Each warp streams its own tiles through its own ring, and meets the others only at the end of a
// piece. Rows that several blocks share are merged by the last of them to finish.

#include <cstdint>

#include "kernels/cuda/common/results.cuh"
#include "kernels/cuda/common/row_copy.cuh"
#include "kernels/cuda/decode/spec.h"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/narrow/query.cuh"
#include "kernels/cuda/narrow/rows.cuh"
#include "kernels/cuda/narrow/span.cuh"
#include "kernels/cuda/narrow/warp_results.cuh"

namespace quire::cuda {
namespace {

template <Element kKvType, int kHeadDim, int kMaxRows, bool kFloatQuery = false>
struct GqaDecodeConfig {
  static constexpr int kDim = kHeadDim;
  static constexpr int kSteps = kDim / 16;
  static constexpr int kKeys = GqaTileKeys(kDim, kKvType);
  static constexpr int kStageBytes = GqaStageBytes(kDim, kKvType);
  // A row of a stage is a key, then its value.
  static constexpr int kRowChunks = kDim * BytesOf(kKvType) / kChunkBytes;
  using Math = DecodeMath<kKvType, kKeys, kMaxRows, kFloatQuery>;

  static_assert(kMaxRows * kDim * sizeof(float) <= kStageBytes,
                "A warp hands in its output through a free stage.");
};

// One warp's two stages. Between calls of Next, the one that it did not return is being filled.
template <typename Config>
class WarpRing {
 public:
  QUIRE_DEVICE WarpRing(const AttendParams& params, const Span& span, uint32_t memory, int warp,
                        int warps)
      : cache_(params.cache),
        cursor_(span, warp, warps),
        free_(memory + (warp * kGqaStages * Config::kStageBytes)),
        sum_of_stages_((2 * free_) + Config::kStageBytes) {
    static_assert(kGqaStages == 2);
    ReadEntries();
    Refill();
  }

  QUIRE_DEVICE uint32_t Next() {
    __syncwarp();
    Refill();
    WaitForCopies<1>();
    __syncwarp();
    return free_;
  }

  QUIRE_DEVICE uint32_t free_stage() const { return free_; }

 private:
  static constexpr int kKeys = Config::kKeys;

  QUIRE_DEVICE void ReadEntries() {
    key_entry_ = cursor_.Entry(cache_, cache_.keys, Lane() % kKeys);
    value_entry_ = cursor_.Entry(cache_, cache_.values, Lane() % kKeys);
  }

  QUIRE_DEVICE void Start(const PagedTensor& tensor, uint64_t entry, int first_chunk) const {
    RowCopy<kKeys, kKeys, Config::kRowChunks>::template StartStored<Config::Math::kKvType>(
        cache_, free_, cursor_.Row(cache_, tensor, entry, Lane() % kKeys), tensor.row_bytes,
        first_chunk);
  }

  QUIRE_DEVICE void Refill() {
    if (!cursor_.tile().done()) {
      Start(cache_.keys, key_entry_, 0);
      Start(cache_.values, value_entry_, Config::kRowChunks);
      cursor_.Advance();
      ReadEntries();
    }
    CommitCopies();
    free_ = sum_of_stages_ - free_;
  }

  const Cache& cache_;
  SpanCursor<kKeys> cursor_;
  uint32_t free_;
  uint32_t sum_of_stages_;
  uint64_t key_entry_;
  uint64_t value_entry_;
};

// A thread takes four columns, in every so many of the rows of all a piece's heads.
template <int kDim>
struct OutputShare {
  static constexpr int kRuns = kDim / 4;

  QUIRE_DEVICE OutputShare(const AttendParams& params, const Piece& piece)
      : rows(column < params.shape.value_dim ? piece.rows << piece.head_shift : 0) {}

  int column = (ThreadHere() % kRuns) * 4;
  int first = ThreadHere() / kRuns;
  int step = static_cast<int>(blockDim.x) / kRuns;
  int rows;
};

// Sums the warps' results and stores them, as output or as a partial result.
template <int kDim>
QUIRE_DEVICE void CombineWarps(const AttendParams& params, const Piece& piece, char* memory,
                               const WarpResults& results, int warps) {
  const OutputShare<kDim> share(params, piece);
  const int heads = 1 << piece.head_shift;
#pragma unroll 1
  for (int i = share.first; i < share.rows; i += share.step) {
    const int head = i & (heads - 1);
    const int row = i >> piece.head_shift;
    StoreResult(
        params, piece, head, row, share.column,
        results.Sum<kDim>(memory, {head, heads, warps >> piece.head_shift}, row, share.column));
  }
}

// A thread has kBatch parts of kRows rows in flight.
template <int kDim, int kBatch, int kRows>
QUIRE_DEVICE void MergeParts(const AttendParams& params, const Piece& piece) {
  const OutputShare<kDim> share(params, piece);
  const PartList parts = SpanParts(piece.first_span, piece.parts, params.work.slot_rows);
#pragma unroll 1
  for (int first = share.first * kRows; first < share.rows; first += share.step * kRows) {
    int head = piece.head_shift == 0 ? 0 : first / piece.rows;
    int row = first - (head * piece.rows);
    Partial sums[kRows];
    AddParts<kBatch>(params, parts, 0, 1, first, share.rows - first, share.column, sums);
#pragma unroll
    for (int r = 0; r < kRows; ++r) {
      if (first + r < share.rows) StoreOutput(params, piece, head, row, share.column, sums[r]);
      if (++row == piece.rows) {
        row = 0;
        ++head;
      }
    }
  }
}

template <int kDim>
QUIRE_DEVICE void MergeIfLast(const AttendParams& params, const Piece& piece,
                              WarpResults& results) {
  if (Thread() == 0) {
    const uint32_t parts = piece.parts;
    results.is_last_part =
        CountArrival(params.work.arrivals + piece.first_span, parts) == parts - 1;
  }
  __syncthreads();
  if (!results.is_last_part) return;
  if (piece.parts > 4) {
    MergeParts<kDim, 16, 1>(params, piece);
  } else if (const OutputShare<kDim> share(params, piece); share.rows > share.step) {
    MergeParts<kDim, 4, 4>(params, piece);
  } else {
    MergeParts<kDim, 4, 1>(params, piece);
  }
}

template <typename Config>
__global__ void __launch_bounds__(kMaxNarrowWarps* kWarpSize, 1)
    GqaDecode(const __grid_constant__ AttendParams params) {
  using Math = typename Config::Math;
  extern __shared__ __align__(kTileAlignment) char memory[];
  const int warp = Warp();
  const int warps = static_cast<int>(blockDim.x) / kWarpSize;
  auto& results =
      *reinterpret_cast<WarpResults*>(memory + (warps * kGqaStages * Config::kStageBytes));

  const Span span(params);
  if (span.empty()) return;
  span.Append(params);
  WarpRing<Config> ring(params, span, SharedAddress(memory), warp, warps);

  Piece piece = span.front();
#pragma unroll 1
  for (int next = 1;; ++next) {
    TileCursor<Config::kKeys> tile(piece, warp, warps);
    const DecodeQuery<Math, Config::kSteps> query(
        params, piece, tile.head, params.shape.key_dim, [&](const QueryRow& row, int step) {
          return AddressOf(params.query, row) + (step * 16 * (Math::kFloatQuery ? 4 : 2));
        });
    DecodeRows<Math, Config::kSteps> rows(params, piece, tile.head);
#pragma unroll 1
    for (; !tile.done(); tile.Advance()) {
      const uint32_t stage = ring.Next();
      typename Math::Scores scores = {};
      WithWidening<Math::kFp8>(params, [&](auto way) {
#pragma unroll
        for (int step = 0; step < Config::kSteps; ++step) {
          Math::AddToScores(stage, step * Math::kChunksPerStep, query[step], scores, way);
        }
      });
      query.Scale(scores);
      rows.Add(scores, tile.first_key, stage, Config::kRowChunks);
    }

    __syncwarp();
    results.HandIn<Config::kDim>(rows, warp, memory, ring.free_stage() - SharedAddress(memory));
    __syncthreads();
    CombineWarps<Config::kDim>(params, piece, memory, results, warps);
    __syncthreads();
    if (piece.parts > 1) MergeIfLast<Config::kDim>(params, piece, results);

    if (next == span.size()) break;
    piece = span[next];
  }
}

template <int kDim>
Kernel InstanceOfDim(const Shape& shape, int rows) {
  if (shape.query_type == Element::kFloat) {
    return AsKernel(GqaDecode<GqaDecodeConfig<Element::kHalf, kDim, kRowsPerMma, true>>);
  }
  return InstanceFor<Element::kHalf, Element::kBFloat16, Element::kFp8>(
      shape.kv_type, [rows]<Element kKvType>() {
        constexpr int kMostRows = GqaWarpRows(kDim, kKvType);
        return rows <= kRowsPerMma
                   ? AsKernel(GqaDecode<GqaDecodeConfig<kKvType, kDim, kRowsPerMma>>)
                   : AsKernel(GqaDecode<GqaDecodeConfig<kKvType, kDim, kMostRows>>);
      });
}

}  // namespace

Kernel GqaDecodeEntry(const Shape& shape, const Tile& tile, int rows) {
  return InstanceFor<64, 128, 256>(tile.key_dim,
                                   [&]<int kDim>() { return InstanceOfDim<kDim>(shape, rows); });
}

}  // namespace quire::cuda
