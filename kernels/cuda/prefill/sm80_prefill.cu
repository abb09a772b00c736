// Prefill with mma.sync, for every card. See docs/kernels/prefill.md.
//
// Each warp owns 16 rows. There is one buffer for K and one for V, and each is filled while the
// other is multiplied. Several blocks share an SM, so one's softmax runs under another's products.

#include <cstdint>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/prefill/spec.h"
#include "kernels/cuda/ptx/mma.cuh"
#include "kernels/cuda/wide/gather.cuh"
#include "kernels/cuda/wide/queue.cuh"
#include "kernels/cuda/wide/tile_output.cuh"
#include "kernels/cuda/wide/tile_rows.cuh"

namespace quire::cuda {
namespace {

template <int kDim, Element kQueryType>
struct Sm80Config {
  static constexpr Element kType = kQueryType;
  static constexpr int kKeyDim = Sm80PrefillTile(kDim).key_dim;
  static constexpr int kValueDim = Sm80PrefillTile(kDim).value_dim;
  static constexpr int kRows = Sm80PrefillTile(kDim).rows;
  static constexpr int kKeys = Sm80PrefillTile(kDim).keys;
  static constexpr int kWarps = kRows / 16;
  static constexpr int kBlocksPerSm = Sm80PrefillTile(kDim).most_blocks;

  struct Shared {
    char queries[kRows * kKeyDim * 2];
    char keys[kKeys * kKeyDim * 2];
    char values[kKeys * kValueDim * 2];
    WorkCounts counts;
    WidePiece piece;
  };
  static_assert(sizeof(Shared) <= Sm80PrefillTile(kDim).shared_bytes);
};

// A warp's share of the rows of the buffer for K or V.
template <typename Config, int kDim>
class TileShare {
 public:
  QUIRE_DEVICE TileShare(const AttendParams& params, const PagedTensor& tensor, char* tile,
                         int warp)
      : params_(params),
        tensor_(tensor),
        rows_(tile + (warp * kRows * kPanelBytes)),
        first_row_(warp * kRows) {}

  QUIRE_DEVICE void Start(const Piece& piece, int first_key) const {
    const int key = first_key + first_row_ + (Lane() % kRows);
    const char* row = FollowEntry(params_.cache.paging, tensor_,
                                  ReadKeyEntry(params_, tensor_, piece, key), key, piece.kv_head);
    Gather::Start(params_.shape.kv_type == Element::kFp8, tensor_, row, 0, SharedAddress(rows_));
  }

  // Returns when every warp's share is there.
  QUIRE_DEVICE void Finish() const {
    CommitCopies();
    WaitForCopies<0>();
    if (params_.shape.kv_type == Element::kFp8) {
      WithWidening(params_, [&](auto way) {
#pragma unroll 1
        for (int panel = 0; panel < kDim / 64; ++panel) {
          WidenInPlace<Config::kType, kRows>(
              SharedAddress(rows_) + (panel * Config::kKeys * kPanelBytes), way);
        }
      });
    }
    __syncthreads();
  }

 private:
  static constexpr int kRows = Config::kKeys / Config::kWarps;
  using Gather = KeyGather<Config::kKeys, kRows, kDim / 64>;

  const AttendParams& params_;
  const PagedTensor& tensor_;
  char* rows_;
  int first_row_;
};

template <typename Config>
QUIRE_DEVICE void Score(const typename Config::Shared& shared, int warp,
                        float (&scores)[Config::kKeys / 2]) {
  const uint32_t queries = SharedAddress(shared.queries) + (warp * 16 * kPanelBytes) +
                           BlockDownward<Config::kRows>(Lane());
  const uint32_t keys = SharedAddress(shared.keys) + BlockAcross<Config::kKeys>(Lane());
#pragma unroll
  for (int step = 0; step < Config::kKeyDim / 16; ++step) {
    uint32_t a[4];
    LoadMatrices(ChunkAfter<Config::kRows>(queries, 0, 2 * step), a);
#pragma unroll
    for (int key = 0; key < Config::kKeys; key += 16) {
      uint32_t b[4];
      LoadMatrices(ChunkAfter<Config::kKeys>(keys, key, 2 * step), b);
      Mma<Config::kType>(a, b[0], b[1], &scores[key / 2]);
      Mma<Config::kType>(a, b[2], b[3], &scores[(key / 2) + 4]);
    }
  }
}

template <typename Config>
QUIRE_DEVICE void AddValues(const typename Config::Shared& shared,
                            const uint32_t (&weights)[Config::kKeys / 4],
                            float (&output)[Config::kValueDim / 2]) {
  const uint32_t values = SharedAddress(shared.values) + BlockDownward<Config::kKeys>(Lane());
#pragma unroll
  for (int key = 0; key < Config::kKeys; key += 16) {
#pragma unroll
    for (int dim = 0; dim < Config::kValueDim; dim += 16) {
      uint32_t b[4];
      LoadMatricesTransposed(ChunkAfter<Config::kKeys>(values, key, dim / 8), b);
      Mma<Config::kType>(&weights[key / 4], b[0], b[1], &output[dim / 2]);
      Mma<Config::kType>(&weights[key / 4], b[2], b[3], &output[(dim / 2) + 4]);
    }
  }
}

template <typename Config>
QUIRE_DEVICE void AttendToPiece(const AttendParams& params, typename Config::Shared& shared,
                                int warp) {
  constexpr int kKeys = Config::kKeys;
  const WidePiece& piece = shared.piece;
  const TileShare<Config, Config::kKeyDim> keys(params, params.cache.keys, shared.keys, warp);
  const TileShare<Config, Config::kValueDim> values(params, params.cache.values, shared.values,
                                                    warp);
  int tiles = KeysOf(piece).Tiles(kKeys);
  int first_key = LastTileKey<kKeys>(piece);
  if (tiles > 0) {
    GatherQueries<Config::kRows, Config::kKeyDim / 64>(params, params.query, params.shape.key_dim,
                                                       piece, 16 * warp,
                                                       SharedAddress(shared.queries));
    keys.Start(piece, first_key);
  }
  TileRows<> rows(params, piece, 16 * warp);
  float output[Config::kValueDim / 2] = {};
#pragma unroll 1
  for (; tiles > 0; --tiles) {
    keys.Finish();
    values.Start(piece, first_key);
    float scores[kKeys / 2] = {};
    Score<Config>(shared, warp, scores);
    uint32_t weights[kKeys / 4];
    if (rows.is_plain()) {
      rows.template Weigh<Config::kType, true>(scores, first_key, weights);
    } else {
      rows.template Weigh<Config::kType, false>(scores, first_key, weights);
    }
    if (rows.needs_rescale()) rows.Rescale(output);

    values.Finish();
    first_key -= kKeys;
    if (tiles > 1) keys.Start(piece, first_key);
    AddValues<Config>(shared, weights, output);
  }
  rows.FinishSums();
  StoreTile<Config::kType, Config::kWarps>(params, piece, warp, rows, output);
}

template <typename Config>
__global__ void __launch_bounds__(Config::kWarps* kWarpSize, Config::kBlocksPerSm)
    Sm80Prefill(const __grid_constant__ AttendParams params,
                const __grid_constant__ TensorMaps /*maps*/) {
  extern __shared__ __align__(kTileAlignment) char memory[];
  auto& shared = *reinterpret_cast<typename Config::Shared*>(memory);
  const int warp = Warp();
  if (warp == 0) PreviewQueue(params, shared.counts, shared.piece);
  BeginWideKernel(params);
  __syncthreads();
  if (IsIdle(params, shared.counts)) return;
  int pieces = 0;
#pragma unroll 1
  for (;; ++pieces) {
    if (warp == 0) TakePiece(params, pieces, shared.counts, shared.piece);
    __syncthreads();
    if (shared.piece.rows == 0) break;
#pragma unroll 1
    for (;;) {
      AttendToPiece<Config>(params, shared, warp);
      if (__syncthreads_or(HasMoreSegments(shared.piece)) == 0) break;
      if (Thread() == 0) MoveToNextSegment(shared.piece, params.segments, Config::kKeys);
      __syncthreads();
    }
  }
  EndWideKernel<Config::kWarps>(params, shared.counts, warp, pieces);
}

}  // namespace

Kernel Sm80PrefillEntry(const Shape& shape, const Tile& tile) {
  return InstanceFor<64, 128, 192, 256>(tile.key_dim, [&]<int kDim>() {
    return InstanceFor<Element::kHalf, Element::kBFloat16>(shape.query_type, [&]<Element kType>() {
      return AsKernel(Sm80Prefill<Sm80Config<kDim, kType>>);
    });
  });
}

}  // namespace quire::cuda
