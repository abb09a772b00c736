// Attention over listed keys of a latent cache, with wgmma. See docs/kernels/sparse.md.
//
// Four warpgroups pass two stages around. The loader fills one, with a piece's queries or a tile of
// its keys. The scorer keeps half the queries in registers, and puts a tile's weights in its
// rotary panel. Two weighers each keep half the output's columns, which they also widen from FP8,
// and know nothing of pieces.

#include <cstdint>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/ptx/mma.cuh"
#include "kernels/cuda/ptx/wgmma.cuh"
#include "kernels/cuda/sparse/results.cuh"
#include "kernels/cuda/sparse/sm90_loader.cuh"
#include "kernels/cuda/wide/row_stores.cuh"

namespace quire::cuda {
namespace sm90_sparse {
namespace {

// The scorer keeps the 128 that the block was launched with.
constexpr int kLoaderRegisters = 64;
constexpr int kWeigherRegisters = 160;
constexpr int kScorerBarrier = 1;

// A warp's first row, a lane's two, and which of those has accumulator i.
QUIRE_DEVICE int FirstRow() { return 16 * (ThreadHere() / kWarpSize % kWarps); }
QUIRE_DEVICE int Row(int r) { return FirstRow() + (LaneHere() / 4) + (8 * r); }
QUIRE_DEVICE constexpr int RowOf(int i) { return (i / 2) % 2; }

template <Element kType>
class Scorer {
 public:
  QUIRE_DEVICE Scorer(const AttendParams& params, const SparseParams& sparse, Shared& shared)
      : params_(params), sparse_(sparse), shared_(shared), turn_(shared) {}

  QUIRE_DEVICE void Run() {
    Await(kFront);
#pragma unroll 1
    for (int number = blockIdx.x; number < sparse_.split.pieces; number += gridDim.x) {
      Begin(SparsePieceAt(params_, sparse_, number));
#pragma unroll 1
      while (Next() == Content::kKeys) AddTile();
      End(SparsePieceAt(params_, sparse_, number));
    }
    turn_.scored().Arrive();
    HandleSparseFaults(params_, sparse_);
  }

 private:
  using Room = Headroom<false>;
  static constexpr int kFrontSteps = kFrontPanels * kPanelDims / 16;
  static constexpr int kBackSteps = (kSparseKeyDim / 16) - kFrontSteps;

  QUIRE_DEVICE Note& note() const { return turn_.note(); }
  QUIRE_DEVICE void Await(Part part) const { turn_.handoff(part).WaitUntilFull(turn_.use()); }

  QUIRE_DEVICE Content Next() {
    turn_.scored().Arrive();
    turn_.Advance();
    Await(kFront);
    return turn_.content();
  }

  // Where the lane points ldmatrix and stmatrix for the warp's rows of a panel.
  static QUIRE_DEVICE uint32_t OwnBlock(uint32_t panel) {
    return panel + (FirstRow() * kPanelBytes) + BlockDownward<kRows>(LaneHere());
  }

  QUIRE_DEVICE void Begin(const SparsePiece& piece) {
    factor_ = ScoreFactor(params_, piece.kv_head);
    largest_[0] = largest_[1] = -kInfinity;
    totals_[0] = totals_[1] = {-kInfinity, EmptySum(params_, piece)};
    const uint32_t from = OwnBlock(turn_.Panel(0));
    const uint32_t to = OwnBlock(SharedAddress(shared_.back_queries));
    Await(kBack);
#pragma unroll
    for (int step = 0; step < kBackSteps; ++step) {
      uint32_t block[4];
      LoadMatrices(ChunkAfter<kRows>(from, 0, 2 * (kFrontSteps + step)), block);
      StoreMatrices(ChunkAfter<kRows>(to, 0, 2 * step), block);
    }
#pragma unroll
    for (int step = 0; step < kFrontSteps; ++step) {
      LoadMatrices(ChunkAfter<kRows>(from, 0, 2 * step), queries_[step]);
    }
    FenceAsyncProxy();
    SyncAt(kScorerBarrier, kWarpgroupSize);
  }

  QUIRE_DEVICE void AddTile() {
    const SharedOperand<kKeys> keys(Uniform(static_cast<int>(turn_.Panel(0))));
    const SharedOperand<kRows> back(SharedAddress(shared_.back_queries));
    const uint2 hidden = LoadShared(SharedAddress(note().hidden));
    float scores[kKeys / 2];
    FenceAsyncProxy();
    BeginWgmmas();
    Wgmma<kType, SumOver::kColumns, false>(queries_[0], keys.Columns(0), scores);
#pragma unroll
    for (int step = 1; step < kFrontSteps; ++step) {
      Wgmma<kType, SumOver::kColumns, true>(queries_[step], keys.Columns(step), scores);
    }
    CommitWgmmas();
    Await(kBack);
    FenceAsyncProxy();
    BeginWgmmas();
#pragma unroll
    for (int step = 0; step < kBackSteps; ++step) {
      Wgmma<kType, SumOver::kColumns, true>(back.Columns(step), keys.Columns(kFrontSteps + step),
                                            scores);
    }
    CommitWgmmas();
    WaitForWgmmas<0>();
    Pin(scores);
    Mask(scores, hidden);
    Weigh(scores);
  }

  QUIRE_DEVICE void Mask(float (&scores)[kKeys / 2], uint2 hidden) const {
#pragma unroll
    for (float& score : scores) score = __fmul_rn(score, factor_);
    if (params_.scoring.cap > 0) [[unlikely]] {
#pragma unroll
      for (float& score : scores) score = SoftCap(params_.scoring, score);
    }
    if ((hidden.x | hidden.y) == 0) return;
    const uint32_t words[] = {hidden.x >> (2 * (LaneHere() % 4)),
                              hidden.y >> (2 * (LaneHere() % 4))};
#pragma unroll
    for (int i = 0; i < kKeys / 2; ++i) {
      const int column = (8 * (i / 4)) + (i % 2);
      if ((words[column / 32] & (1U << (column % 32))) != 0) scores[i] = -kInfinity;
    }
  }

  QUIRE_DEVICE void Weigh(float (&scores)[kKeys / 2]) {
#pragma unroll
    for (int i = 0; i < kKeys / 2; i += 2) {
      largest_[RowOf(i)] = fmaxf(largest_[RowOf(i)], fmaxf(scores[i], scores[i + 1]));
    }
    const bool raises = AnyLane(Room::Passes(largest_[0], totals_[0].max) ||
                                Room::Passes(largest_[1], totals_[1].max));
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      float factor = 1;
      if (raises) {
        factor = Rebase(totals_[r], Room::NextMax(totals_[r].max, MaxOverLanes<1, 4>(largest_[r])));
      }
      if (LaneHere() % 4 == 0) note().factors[Row(r)] = factor;
    }
    SyncAt(kScorerBarrier, kWarpgroupSize);  // No warp still reads the rotary panel.
    const uint32_t to = OwnBlock(turn_.Panel(kRotaryPanel));
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      uint32_t weights[4];
#pragma unroll
      for (int j = 0; j < 4; ++j) {
        const int i = (8 * step) + (2 * j);
        RowTotal& total = totals_[RowOf(i)];
        const float low = Exp2(scores[i] - Baseline(total.max));
        const float high = Exp2(scores[i + 1] - Baseline(total.max));
        total.sum += low + high;
        weights[j] = Pack<kType>(low, high);
      }
      StoreMatrices(ChunkAfter<kRows>(to, 0, 2 * step), weights);
    }
    FenceAsyncProxy();
  }

  QUIRE_DEVICE void End(const SparsePiece& piece) {
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      RowTotal total = {totals_[r].max, SumOverLanes<1, 4>(totals_[r].sum)};
      float factor = Rebase(total, MaxOverLanes<1, 4>(largest_[r]));
      const int row = Row(r);
      if (LaneHere() % 4 != r) continue;
      char* destination = nullptr;
      if (row < piece.rows && piece.partial_row != kNone) {
        params_.work.partial_totals[piece.partial_row + row] = total;
        destination = reinterpret_cast<char*>(PartialOutput(params_, piece.partial_row + row));
      } else if (row < piece.rows) {
        const QueryRow query = WideRowOf(params_, piece, row);
        factor *= FinishSparseRow(params_, sparse_, query, piece.kv_head, total, true);
        destination = AddressOf(params_.output, query);
      }
      note().factors[row] = factor;
      note().destinations[row] = destination;
    }
    __syncwarp();
  }

  const AttendParams& params_;
  const SparseParams& sparse_;
  Shared& shared_;
  Turn turn_;
  float factor_;
  RowTotal totals_[2];  // The sums are over this lane's keys, as are the largest scores.
  float largest_[2];
  uint32_t queries_[kFrontSteps][4];
};

// Keeps half the output's columns in each part of a stage.
template <Element kType>
class Weigher {
 public:
  QUIRE_DEVICE Weigher(const AttendParams& params, const SparseParams& sparse, Shared& shared,
                       int half)
      : sparse_(sparse),
        shared_(shared),
        half_(half),
        turn_(shared),
        parts_(UsesLanding(params, sparse) ? 0 : INT32_MAX) {}

  QUIRE_DEVICE void Run() {
    Content content = Next();
    Release();
#pragma unroll 1
    while (content == Content::kQueries) {
      Output front = {};
      Output back = {};
#pragma unroll 1
      while ((content = Next()) == Content::kKeys) AddTile(front, back);
      Store(front, back);
    }
  }

 private:
  static constexpr int kColumns = kSparseValueDim / 4;
  static_assert(2 * kColumns == kFrontPanels * kPanelDims);
  using Output = float[kColumns / 2];

  // Brings its columns of an FP8 cache from the landing, up to `last` of the next turn.
  QUIRE_DEVICE void WidenAhead(Part last) {
#pragma unroll 1
    for (; parts_ <= (2 * (turn_.number() + 1)) + last; ++parts_) {
      const Turn turn(shared_, parts_ / 2);
      const int part = parts_ % 2;
      shared_.landed[part].WaitUntilFull(turn.number());
      const RoundShare<kKeys, kWarpRows> share(LaneHere());
      if (part == kFront) {
        landed_ = static_cast<Content>(Uniform(static_cast<int>(shared_.landing_content)));
        back_scale_ = ScaleOf(share, 2 + half_);
      }
      if (landed_ == Content::kKeys) {
        const int round = (2 * part) + half_;
        const float scale = part == kFront ? ScaleOf(share, round) : back_scale_;
        const uint32_t rows = FirstRow() * kPanelBytes;
        turn.handoff(part).WaitUntilEmpty(turn.use());
        if (((2 * round) + share.half()) * kPanelDims != sparse_.packing.fp8_elements ||
            sparse_.packing.group == 0) {
          share.WidenFrom<kType>(SharedAddress(shared_.landing) + (round * kPanelStride) + rows,
                                 turn.Panel(2 * round) + rows, scale, ByConversion());
        }
        __syncwarp();
      }
      turn.handoff(part).full.Arrive();
      shared_.landed[part].empty.Arrive();
      if (landed_ == Content::kNothing) parts_ = INT32_MAX - 1;
    }
  }

  QUIRE_DEVICE float ScaleOf(const RoundShare<kKeys, kWarpRows>& share, int round) const {
    const uint4& scales = shared_.scales[FirstRow() + share.row()];
    if (sparse_.packing.group == 0) return shared_.landing_scale;
    if (!sparse_.packing.exponents) return reinterpret_cast<const float*>(&scales)[round];
    return __uint_as_float(
        BitsOfExponent(reinterpret_cast<const uint8_t*>(&scales)[(2 * round) + share.half()]));
  }

  QUIRE_DEVICE Content Next() {
    WidenAhead(kFront);
    turn_.scored().Wait(turn_.use());
    for (int r = 0; r < 2; ++r) factors_[r] = turn_.note().factors[Row(r)];
    return turn_.content();
  }

  QUIRE_DEVICE void Release(bool front_too = true) {
    if (front_too) turn_.handoff(kFront).empty.Arrive();
    turn_.handoff(kBack).empty.Arrive();
    turn_.Advance();
  }

  QUIRE_DEVICE void Rescale(Output& front, Output& back) const {
    if (!AnyLane(factors_[0] != 1 || factors_[1] != 1)) [[likely]] {
      return;
    }
#pragma unroll
    for (int i = 0; i < kColumns / 2; ++i) {
      front[i] *= factors_[RowOf(i)];
      back[i] *= factors_[RowOf(i)];
    }
  }

  QUIRE_DEVICE void AddTile(Output& front, Output& back) {
    Rescale(front, back);
    const uint32_t stage = Uniform(static_cast<int>(turn_.Panel(0)));
    const SharedOperand<kRows> weights(stage + (kRotaryPanel * kPanelStride));
    const auto start = [&](Part part, Output& output) {
      const SharedOperand<kKeys> values(
          stage + (((2 * part) + half_) * kColumns / kPanelDims * kPanelStride));
#pragma unroll
      for (int step = 0; step < kKeys / 16; ++step) {
        Wgmma<kType, SumOver::kRows, true>(weights.Columns(step), values.Rows(step), output);
      }
      CommitWgmmas();
    };
    Pin(front);
    Pin(back);
    BeginWgmmas();
    start(kFront, front);
    start(kBack, back);
    WidenAhead(kBack);
    WaitForWgmmas<1>();
    turn_.handoff(kFront).empty.Arrive();
    WaitForWgmmas<0>();
    Pin(front);
    Pin(back);
    Release(false);
  }

  QUIRE_DEVICE void Store(Output& front, Output& back) {
    const Note& note = turn_.note();
    char* const destinations[] = {note.destinations[Row(0)], note.destinations[Row(1)]};
    Release();
    Rescale(front, back);
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (!AnyLane(destinations[r] != nullptr)) continue;
      const int columns = destinations[r] != nullptr ? kSparseValueDim : 0;
      if (sparse_.split.parts.value() > 1) {
        float* to = reinterpret_cast<float*>(destinations[r]) + (half_ * kColumns);
        StoreFloatRow(to, 0, columns, r, front);
        StoreFloatRow(to, 2 * kColumns, columns, r, back);
      } else {
        char* to = destinations[r] + (2 * half_ * kColumns);
        StoreScaledRow<kType>(to, 0, columns, r, front, 1);
        StoreScaledRow<kType>(to, 2 * kColumns, columns, r, back, 1);
      }
    }
  }

  const SparseParams& sparse_;
  Shared& shared_;
  int half_;
  Turn turn_;
  int parts_;  // How many have passed through the landing.
  Content landed_;
  float back_scale_;
  float factors_[2];
};

template <Element kType>
__global__ void __launch_bounds__(kSm90SparseTile.threads, 1)
    Sm90Sparse(const __grid_constant__ AttendParams params,
               const __grid_constant__ SparseParams sparse) {
  extern __shared__ __align__(kTileAlignment) char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (Thread() < kStages) {
    // The loader's threads arrive twice, and the weighers' once.
    constexpr int kArrivals = 2 * kWarpgroupSize;
    for (Handoff& handoff : shared.handoffs[Thread()]) {
      handoff.Initialize(UsesLanding(params, sparse) ? 2 * kArrivals : kArrivals, kArrivals);
    }
    shared.landed[Thread()].Initialize(kArrivals, kArrivals);
    shared.scored[Thread()].Initialize(kWarpgroupSize);
  }
  PrefetchParams<kPlannedParamBytes>(params);
  PrefetchParams(sparse);
  __syncthreads();
  WaitForPreviousKernel();
  LetNextKernelStart();
  const int warpgroup = WarpHere() / kWarps;
  if (warpgroup == 0) {
    LowerRegisterLimit<kLoaderRegisters>();
    Loader<kType>(params, sparse, shared).Run();
  } else if (warpgroup == 1) {
    Scorer<kType>(params, sparse, shared).Run();
  } else {
    RaiseRegisterLimit<kWeigherRegisters>();
    Weigher<kType>(params, sparse, shared, warpgroup - 2).Run();
  }
}

}  // namespace
}  // namespace sm90_sparse

Kernel Sm90SparseEntry(const Shape& shape, const Tile& /*tile*/) {
  return InstanceFor<Element::kHalf, Element::kBFloat16>(
      shape.query_type, [&]<Element kType>() { return AsKernel(sm90_sparse::Sm90Sparse<kType>); });
}

}  // namespace quire::cuda
