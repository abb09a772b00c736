// Decode of up to 64 rows per KV head, on every card. See docs/kernels/decode.md.
//
// Each warp streams its own tiles through its own ring. With more rows than one warp can hold, the
// warps form teams: each keeps some of the rows, and multiplies them by all its team's tiles. The
// whole block meets only at the end of a piece.

#include <cstdint>

#include "kernels/cuda/common/results.cuh"
#include "kernels/cuda/common/row_copy.cuh"
#include "kernels/cuda/decode/spec.h"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/narrow/meeting.cuh"
#include "kernels/cuda/narrow/merge_last.cuh"
#include "kernels/cuda/narrow/query.cuh"
#include "kernels/cuda/narrow/rows.cuh"
#include "kernels/cuda/narrow/span.cuh"

namespace quire::cuda {
namespace {

template <Element kKv, int kHeadDim, bool kLean, bool kFloatQuery = false>
struct GqaDecodeConfig {
  static constexpr bool kIsLean = kLean;
  static constexpr Element kKvType = kKv;
  static constexpr int kDim = kHeadDim;
  static constexpr int kSteps = kDim / 16;
  static constexpr int kKeys = GqaTileKeys(kDim, kKvType);
  static constexpr int kWarpRows = GqaWarpRows(kDim, kFloatQuery ? Element::kFloat : kKvType);
  static constexpr int kStageBytes = GqaStageBytes(kDim, kKvType);
  static constexpr int kRingBytes = kGqaStages * kStageBytes;
  // A row of a stage is a key, then its value.
  static constexpr int kRowChunks = kDim * BytesOf(kKvType) / kChunkBytes;
  template <int kRows>
  using Math = DecodeMath<kKvType, kKeys, kRows, kFloatQuery>;

  static_assert(kWarpRows * kDim * sizeof(float) <= kStageBytes,
                "A warp hands in its output through a free stage.");
};

// A warp's number is head + heads * (member + members * team).
struct Team {
  QUIRE_DEVICE Team(const NarrowPiece& piece, int warp, bool is_lean)
      : members(is_lean ? 1 : 1 << piece.team_shift),
        member((warp >> piece.head_shift) & (members - 1)),
        barrier(1 + warp - (member << piece.head_shift)) {}

  QUIRE_DEVICE void Meet() const {
    if (members == 1) {
      __syncwarp();
    } else {
      SyncAt(barrier, members * kWarpSize);
    }
  }

  int members;
  int member;
  int barrier;
};

// One warp's two stages. Between calls of Next, the one that it did not return is being filled. All
// the block's warps take the same steps, so all have the same stage free.
template <typename Config>
class WarpRing {
 public:
  QUIRE_DEVICE WarpRing(const AttendParams& params, const OwnSpan& span, uint32_t memory, int warp,
                        int warps)
      : cache_(params.cache),
        cursor_(span, warp, warps),
        free_(memory + (warp * Config::kRingBytes)),
        sum_of_stages_((2 * free_) + Config::kStageBytes) {
    static_assert(kGqaStages == 2);
  }

  QUIRE_DEVICE void Start() {
    cursor_.Start();
    ReadEntries();
    Refill();
  }

  QUIRE_DEVICE uint32_t Next(const Team& team) {
    team.Meet();
    Refill();
    WaitForCopies<1>();
    team.Meet();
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
    RowCopy<kKeys, kKeys, Config::kRowChunks>::template StartStored<Config::kKvType>(
        cache_, free_, cursor_.Row(cache_, tensor, entry, Lane() % kKeys), tensor.row_bytes,
        first_chunk);
  }

  QUIRE_DEVICE void Refill() {
    if (!cursor_.done()) {
      if (cursor_.has_tile()) {
        Start(cache_.keys, key_entry_, 0);
        Start(cache_.values, value_entry_, Config::kRowChunks);
      }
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

template <typename Config>
class GqaBlock {
 public:
  QUIRE_DEVICE GqaBlock(const AttendParams& params, char* memory)
      : params_(params),
        memory_(memory),
        results_(*reinterpret_cast<WarpResults*>(memory + (warps_ * Config::kRingBytes))) {}

  QUIRE_DEVICE void Run() {
    const OwnSpan span(params_, !kIsLean && params_.direct);
    const bool ends_in_merge = !kIsLean && span.ends_in_merge();
    WarpRing<Config> ring(params_, span, SharedAddress(memory_), warp_, warps_);
    // Each warp keeps the piece in shared memory, which leaves the loop twenty registers.
    NarrowPiece& piece = reinterpret_cast<NarrowPiece*>(reinterpret_cast<char*>(&results_) +
                                                        kWarpResultsBytes)[warp_];
    if (Lane() == 0) piece = span.front();
    __syncwarp();
    span.WaitForInputs(params_);
    if (span.empty() && !ends_in_merge) return;
    ring.Start();
    if (Uniform(span.front().parts) > 1) Arrivals(params_, span.front()).Open();
    if (ends_in_merge) Meeting(params_, results_.news, warps_).Enter();
#pragma unroll 1
    for (int next = 1; piece.rows > 0; ++next) {
      // Half the rows take half the products, and so get a body of their own. It leaves out the
      // options, whose code it would have to jump over.
      if (!kIsLean && Config::kWarpRows > kRowsPerMma &&
          (piece.rows > kRowsPerMma || params_.scoring.has_options)) {
        Attend<Config::kWarpRows>(piece, ring);
      } else {
        Attend<kRowsPerMma>(piece, ring);
      }
      Finish(piece);
      if (next == span.size()) break;
      __syncwarp();
      if (Lane() == 0) piece = span[next];
      __syncwarp();
    }
    if (ends_in_merge) Meeting(params_, results_.news, warps_).Merge();
  }

 private:
  static constexpr int kDim = Config::kDim;
  static constexpr int kWarpRows = Config::kWarpRows;

  static constexpr bool kIsLean = Config::kIsLean;

  QUIRE_DEVICE bool is_in_cluster() const { return !kIsLean && params_.direct.cluster_shift > 0; }

  // Ends with the warp's rows handed in.
  template <int kRows>
  QUIRE_DEVICE void Attend(const NarrowPiece& piece, WarpRing<Config>& ring) {
    using Math = typename Config::template Math<kRows>;
    const Team team(piece, warp_, kIsLean);
    TileCursor<Config::kKeys> tile(piece, warp_, warps_);
    const WarpRows own = {piece, tile.head, team.member * kWarpRows};
    const DecodeQuery<Math, Config::kSteps> query(
        params_, own, params_.shape.key_dim, [&](const QueryRow& row, int step) {
          return AddressOf(params_.query, row) + (step * 16 * (Math::kFloatQuery ? 4 : 2));
        });
    DecodeRows<Math, Config::kSteps, !kIsLean && kRows == kWarpRows> rows(params_, own);
    const int turns = own.first_row < piece.rows ? team.members : 0;
#pragma unroll 1
    for (; !tile.done(); tile.Advance()) {
      const uint32_t own_stage = ring.Next(team);
#pragma unroll 1
      for (int turn = 0; turn < turns; ++turn) {
        const int distance = turn - team.member;
        const int first_key = tile.FirstKeyOf(tile.lane + distance);
        if (first_key >= tile.keys.end) continue;
        const uint32_t stage = own_stage + (distance * (Config::kRingBytes << piece.head_shift));
        typename Math::Scores scores = {};
        WithWidening<Math::kFp8>(params_, [&](auto way) {
#pragma unroll
          for (int step = 0; step < Config::kSteps; ++step) {
            Math::AddToScores(stage, step * Math::kChunksPerStep, query[step], scores, way);
          }
        });
        query.Scale(scores);
        rows.Add(scores, first_key, stage, Config::kRowChunks);
      }
    }
    team.Meet();
    // A cluster's blocks have one piece each, so both stages are free.
    const uint32_t offset =
        is_in_cluster() ? warp_ * Config::kRingBytes : ring.free_stage() - SharedAddress(memory_);
    results_.HandIn<kDim>(rows, warp_, memory_, offset);
  }

  // Sums the teams' results and stores them, as output or as a partial result.
  QUIRE_DEVICE void Finish(const NarrowPiece& piece) {
    const auto locate = [&](int head, int row, int column) {
      return Cell{head + ((row / kWarpRows) << piece.head_shift), row % kWarpRows, column};
    };
    const int shift = piece.head_shift + piece.team_shift;
    const OutputShare<kDim> share(params_, piece, 0);
    __syncthreads();
#pragma unroll 1
    for (int i = share.offset; i < share.end; i += share.step) {
      const int head = i & ((1 << piece.head_shift) - 1);
      const int row = i >> piece.head_shift;
      const Cell cell = locate(head, row, share.column);
      const Partial sum = results_.Sum<kDim>(memory_, cell, 1 << shift, warps_ >> shift);
      if (is_in_cluster()) {
        results_.Keep<kDim>(memory_, cell, sum);
      } else {
        StoreResult(params_, piece, head, row, share.column, sum);
      }
    }
    if (is_in_cluster()) {
      MergeInCluster<kDim, kDim>(params_, piece, results_, memory_, locate);
    }
    __syncthreads();
    if (piece.parts > 1) MergeIfLast<kDim>(params_, piece, results_);
    if (is_in_cluster()) WaitForCluster();
  }

  const AttendParams& params_;
  char* memory_;
  int warp_ = Warp();
  int warps_ = static_cast<int>(blockDim.x) / kWarpSize;
  WarpResults& results_;
};

template <typename Config>
__global__ void __launch_bounds__(kMaxNarrowWarps* kWarpSize, 1)
    GqaDecode(const __grid_constant__ AttendParams params) {
  extern __shared__ __align__(kTileAlignment) char memory[];
  GqaBlock<Config>(params, memory).Run();
}

}  // namespace

Kernel GqaDecodeEntry(const Shape& shape, const Tile& tile) {
  return InstanceFor<64, 128, 256>(tile.key_dim, [&]<int kDim>() {
    if (shape.query_type == Element::kFloat) {
      return AsKernel(GqaDecode<GqaDecodeConfig<Element::kHalf, kDim, false, true>>);
    }
    return InstanceFor<Element::kHalf, Element::kBFloat16, Element::kFp8>(
        shape.kv_type, [&]<Element kKvType>() {
          return tile.calls == Calls::kPlain
                     ? AsKernel(GqaDecode<GqaDecodeConfig<kKvType, kDim, kDim == kLeanDim>>)
                     : AsKernel(GqaDecode<GqaDecodeConfig<kKvType, kDim, false>>);
        });
  });
}

}  // namespace quire::cuda
