// Attention over listed keys with mma.sync, for every card. See docs/kernels/sparse.md.
//
// A block is one crew, as in latent decode, and takes one piece of up to 16 heads. Each warp
// gathers a quarter of the next tile while the crew multiplies this one.

#include <cstdint>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/narrow/exchange.cuh"
#include "kernels/cuda/narrow/query.cuh"
#include "kernels/cuda/narrow/rows.cuh"
#include "kernels/cuda/sparse/key_walk.cuh"
#include "kernels/cuda/sparse/results.cuh"
#include "kernels/cuda/sparse/row_gather.cuh"
#include "kernels/cuda/sparse/spec.h"

namespace quire::cuda {
namespace {

constexpr int kKeys = kCrewKeys;
constexpr int kWarpKeys = kKeys / kCrewWarps;
constexpr int kThreads = kCrewWarps * kWarpSize;
constexpr int kPanelStride = kKeys * kPanelBytes;

template <Element kQueryType, int kDim, bool kLatent>
struct Sm80SparseConfig {
  static constexpr Element kType = kQueryType;
  static constexpr bool kIsLatent = kLatent;
  static constexpr int kKeyDim = kDim;
  static constexpr int kValueDim = Sm80SparseTile(kDim, kLatent).value_dim;
  static constexpr int kBlocksPerSm = Sm80SparseTile(kDim, kLatent).most_blocks;
  static constexpr int kPanels = kDim / 64;
  static constexpr int kValuesOffset = kIsLatent ? 0 : kPanels * kPanelStride;

  struct Shared {
    union {
      char stages[2][kValuesOffset + (kPanels * kPanelStride)];
      float output[kMaxWarpRows][kValueDim + 4];  // The padding spreads the rows over the banks.
    };
    Exchange exchange;
    RowTotal totals[kMaxWarpRows];
    uint32_t hidden[2];  // For each stage, a bit for each row that has no key.
  };
  static_assert(sizeof(Shared) <= Sm80SparseTile(kDim, kLatent).shared_bytes);
};

// One warp's rows of the tiles of one list.
template <typename Config>
class ListLoader {
 public:
  QUIRE_DEVICE ListLoader(const AttendParams& params, const SparseParams& sparse,
                          const SparsePiece& piece, int list, int warp)
      : params_(params),
        sparse_(sparse),
        piece_(piece),
        list_(sparse.lists[list]),
        warp_(warp),
        walk_(params, sparse, piece, list, (warp * kWarpKeys) + (Lane() % kWarpKeys)) {
    FindNext();
  }

  QUIRE_DEVICE int tiles() const { return walk_.tiles(); }

  QUIRE_DEVICE void Start(typename Config::Shared& shared, int stage) {
    const uint32_t rows = SharedAddress(shared.stages[stage]) + (warp_ * kWarpKeys * kPanelBytes);
    const Cache& cache = list_.cache;
    const uint32_t missing = __ballot_sync(kAllLanes, !IsInPool(cache.paging, key_.entry));
    if (Lane() == 0) reinterpret_cast<uint8_t*>(&shared.hidden[stage])[warp_] = missing;
    Start(keys_, rows, cache.keys, params_.cache.keys, key_);
    if constexpr (!Config::kIsLatent) {
      Start(values_, rows + Config::kValuesOffset, cache.values, params_.cache.values, value_);
    }
    CommitCopies();
    FindNext();
  }

  QUIRE_DEVICE void Finish() {
    WaitForCopies<0>();
    if (!is_fp8()) return;
    WithWidening(params_, [&](auto way) {
      keys_.Widen(way);
      if constexpr (!Config::kIsLatent) values_.Widen(way);
    });
  }

 private:
  using Gather = RowGather<Config::kType, kKeys, kWarpKeys, Config::kPanels>;

  QUIRE_DEVICE bool is_fp8() const { return BytesOf(params_.shape.kv_type) == 1; }

  QUIRE_DEVICE void FindNext() {
    const int key = walk_.Next();
    key_ = {list_.cache, list_.cache.keys, TableOf(list_, piece_), key};
    if constexpr (!Config::kIsLatent) {
      value_ = {list_.cache, list_.cache.values, TableOf(list_, piece_), key};
    }
  }

  QUIRE_DEVICE void Start(Gather& gather, uint32_t rows, const PagedTensor& tensor,
                          const PagedTensor& own, const PendingRow& pending) const {
    const char* row = pending.Follow(list_.cache, tensor, piece_.kv_head);
    if (is_fp8()) {
      gather.StartFp8(rows, list_.cache, tensor, row, pending.in_page,
                      RelativeScale(tensor, own, piece_.kv_head));
    } else {
      Gather::StartWide(rows, tensor, row);
    }
  }

  const AttendParams& params_;
  const SparseParams& sparse_;
  const SparsePiece& piece_;
  const KeyList& list_;
  int warp_;
  KeyWalk<kKeys> walk_;
  PendingRow key_;
  PendingRow value_;
  Gather keys_{sparse_.packing};
  Gather values_{sparse_.packing};
};

template <typename Config>
class SparseCrew {
 public:
  QUIRE_DEVICE SparseCrew(const AttendParams& params, const SparseParams& sparse,
                          typename Config::Shared& shared, const SparsePiece& piece)
      : params_(params), sparse_(sparse), shared_(shared), piece_(piece) {}

  QUIRE_DEVICE void Run() {
    const WarpRows own = {piece_, piece_.kv_head, 0};
    const int first_dim = warp_ * kKeySteps * 16;
    const DecodeQuery<Math, kKeySteps> query(
        params_, own, params_.shape.key_dim - first_dim, [&](const QueryRow& row, int step) {
          const int dim = first_dim + (16 * step);
          const int rotary_dim = dim - params_.shape.value_dim;
          return Config::kIsLatent && rotary_dim >= 0
                     ? AddressOf(params_.query_rope, row) + (2 * rotary_dim)
                     : AddressOf(params_.query, row) + (2 * dim);
        });
    Rows rows(params_, own);
#pragma unroll 1
    for (int list = 0; list < (sparse_.lists[1].length > 0 ? 2 : 1); ++list) {
      ListLoader<Config> loader(params_, sparse_, piece_, list, warp_);
      // Turn t starts tile t, and multiplies the one before.
#pragma unroll 1
      for (int turn = 0; turn <= loader.tiles(); ++turn) {
        if (turn > 0) loader.Finish();
        __syncthreads();
        if (turn < loader.tiles()) loader.Start(shared_, turn % 2);
        if (turn > 0) AddTile(query, rows, (turn - 1) % 2);
      }
    }
    Store(rows);
  }

 private:
  static constexpr int kKeySteps = Config::kKeyDim / kCrewWarps / 16;
  static constexpr int kWarpColumns = Config::kValueDim / kCrewWarps;
  using Math = DecodeMath<Config::kType, kKeys, kMaxWarpRows>;
  using Rows = DecodeRows<Math, kWarpColumns / 16, false, NoHeadroom>;

  QUIRE_DEVICE void AddTile(const DecodeQuery<Math, kKeySteps>& query, Rows& rows, int stage) {
    const uint32_t tile = SharedAddress(shared_.stages[stage]);
    typename Math::Scores scores = {};
#pragma unroll
    for (int step = 0; step < kKeySteps; ++step) {
      Math::AddToScores(tile, 2 * ((warp_ * kKeySteps) + step), query[step], scores, ByShifts());
    }
    query.Scale(scores);
    shared_.exchange.Sum(1, warp_, scores);
    if (params_.scoring.cap > 0) [[unlikely]] {
      ForEachScore(scores, [&](float& score, int) { score = SoftCap(params_.scoring, score); });
    }
    const uint32_t hidden = shared_.hidden[stage];
    ForEachScore(scores, [&](float& score, int key) {
      if (((hidden >> key) & 1) != 0) score = -kInfinity;
    });
    rows.AddMasked(scores, tile + Config::kValuesOffset, warp_ * kWarpColumns / 8);
  }

  template <typename Visit>
  static QUIRE_DEVICE void ForEachScore(typename Math::Scores& scores, Visit visit) {
#pragma unroll
    for (int i = 0; i < 16; ++i) visit(scores[i / 8][i / 4 % 2][i % 4], Math::Key(i / 8, i % 4));
  }

  QUIRE_DEVICE void Store(const Rows& rows) {
    __syncthreads();
    rows.Export(
        [&](int row, RowTotal total) {
          if (warp_ == 0) shared_.totals[row] = total;
        },
        [&](int row, int column, float value) {
          shared_.output[row][(warp_ * kWarpColumns) + column] = value;
        });
    __syncthreads();
    constexpr int kRuns = Config::kValueDim / 4;
    const int column = 4 * (Thread() % kRuns);
    if (column >= params_.shape.value_dim) return;
#pragma unroll 2
    for (int row = Thread() / kRuns; row < piece_.rows; row += kThreads / kRuns) {
      const Partial result = {shared_.totals[row],
                              reinterpret_cast<const float4&>(shared_.output[row][column])};
      if (piece_.partial_row != kNone) {
        StorePartial(params_, piece_.partial_row + row, column, result);
      } else {
        StoreSparseOutput(params_, sparse_, WideRowOf(params_, piece_, row), piece_.kv_head, column,
                          result);
      }
    }
  }

  const AttendParams& params_;
  const SparseParams& sparse_;
  typename Config::Shared& shared_;
  const SparsePiece& piece_;
  int warp_ = Warp();
};

template <typename Config>
__global__ void __launch_bounds__(kThreads, Config::kBlocksPerSm)
    Sm80Sparse(const __grid_constant__ AttendParams params,
               const __grid_constant__ SparseParams sparse) {
  extern __shared__ __align__(kTileAlignment) char memory[];
  PrefetchParams<kPlannedParamBytes>(params);
  PrefetchParams(sparse);
  WaitForPreviousKernel();
  LetNextKernelStart();
  const SparsePiece piece = SparsePieceAt(params, sparse, static_cast<int32_t>(blockIdx.x));
  if (piece.rows > 0) {
    SparseCrew<Config>(params, sparse, *reinterpret_cast<typename Config::Shared*>(memory), piece)
        .Run();
  }
  HandleSparseFaults(params, sparse);
}

}  // namespace

Kernel Sm80SparseEntry(const Shape& shape, const Tile& tile) {
  return InstanceFor<Element::kHalf, Element::kBFloat16>(shape.query_type, [&]<Element kType>() {
    return InstanceFor<128, 256, kSparseKeyDim>(tile.key_dim, [&]<int kDim>() {
      return AsKernel(Sm80Sparse<Sm80SparseConfig<kType, kDim, kDim == kSparseKeyDim>>);
    });
  });
}

}  // namespace quire::cuda
