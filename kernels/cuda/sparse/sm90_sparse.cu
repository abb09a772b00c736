// Attention over listed keys of a latent cache, with wgmma. See docs/kernels/sparse.md.
//
// Four warpgroups pass two stages around. The loader fills one, with a piece's queries or a tile of
// its keys. The scorer keeps half the queries in registers, and puts a tile's weights in its
// rotary panel. Two weighers each keep half the output's columns, and know nothing of pieces.

#include <cstdint>

#include "kernels/cuda/kernels.h"
#include "kernels/cuda/ptx/barrier.cuh"
#include "kernels/cuda/ptx/mma.cuh"
#include "kernels/cuda/ptx/wgmma.cuh"
#include "kernels/cuda/sparse/key_walk.cuh"
#include "kernels/cuda/sparse/results.cuh"
#include "kernels/cuda/sparse/row_gather.cuh"
#include "kernels/cuda/sparse/spec.h"
#include "kernels/cuda/wide/gather.cuh"
#include "kernels/cuda/wide/row_stores.cuh"

namespace quire::cuda {
namespace {

constexpr int kRows = kSm90SparseTile.rows;
constexpr int kKeys = kSm90SparseTile.keys;
constexpr int kStages = kSm90SparseTile.stages;
constexpr int kWarps = kWarpgroupSize / kWarpSize;
constexpr int kPanelStride = kKeys * kPanelBytes;
constexpr int kRotaryPanel = kSparseValueDim / kPanelDims;
constexpr int kPanels = kRotaryPanel + 1;
constexpr int kRegisterPanels = 5;  // Of the queries.
constexpr int kHalfColumns = kSparseValueDim / 2;
constexpr int kLoaderRegisters = 48;
constexpr int kScorerRegisters = 144;
constexpr int kWeigherRegisters = 160;
constexpr int kScorerBarrier = 1;

// Any but keys ends the piece before.
enum class Content : int32_t { kKeys, kQueries, kNothing };

struct Note {
  // From the scorer: what to multiply the output by, and at the end of a piece where it goes.
  float factors[kRows];
  char* destinations[kRows];
  // From the loader.
  alignas(8) uint16_t hidden[kWarps];  // A bit for each row that has no key.
  Content content;
};

struct Shared {
  char stages[kStages][kPanels * kPanelStride];
  char other_queries[(kPanels - kRegisterPanels) * kPanelStride];
  char landing[CeilDiv(kPanels, 2) * kPanelStride];  // For FP8 bytes, while both stages are busy.
  Note notes[kStages];
  Handoff handoffs[kStages];
  Barrier scored[kStages];
};
static_assert(sizeof(Shared) <= kSm90SparseTile.shared_bytes);

class Turn {
 public:
  QUIRE_DEVICE int stage() const { return number_ % kStages; }
  QUIRE_DEVICE int use() const { return number_ / kStages; }
  QUIRE_DEVICE int previous_stage() const { return (number_ - 1) % kStages; }
  QUIRE_DEVICE void Advance() { ++number_; }

 private:
  uint32_t number_ = 0;
};

// A warp's first row, a lane's two, and which of those has accumulator i.
QUIRE_DEVICE int FirstRow() { return 16 * (ThreadHere() / kWarpSize % kWarps); }
QUIRE_DEVICE int Row(int r) { return FirstRow() + (LaneHere() / 4) + (8 * r); }
QUIRE_DEVICE constexpr int RowOf(int i) { return (i / 2) % 2; }

// Each warp fills 16 rows of every stage.
template <Element kType>
class Loader {
 public:
  QUIRE_DEVICE Loader(const AttendParams& params, const SparseParams& sparse, Shared& shared)
      : params_(params), sparse_(sparse), shared_(shared) {}

  QUIRE_DEVICE void Run() {
#pragma unroll 1
    for (int number = blockIdx.x; number < sparse_.split.pieces; number += gridDim.x) {
      LoadQueries(SparsePieceAt(params_, sparse_, number));
#pragma unroll 1
      for (int list = 0; list < (sparse_.lists[1].length > 0 ? 2 : 1); ++list) {
        LoadKeys(SparsePieceAt(params_, sparse_, number), list);
      }
    }
    Open();
    Close(Content::kNothing);
  }

 private:
  using Gather = RowGather<kType, kKeys, 16, kPanels>;

  // Returns the stage's address.
  QUIRE_DEVICE uint32_t Open() {
    shared_.handoffs[turn_.stage()].WaitUntilEmpty(turn_.use());
    return SharedAddress(shared_.stages[turn_.stage()]);
  }

  // A lane arrives twice: for what it has asked to be copied, and for what it has stored.
  QUIRE_DEVICE void Close(Content content) {
    if (ThreadHere() == 0) shared_.notes[turn_.stage()].content = content;
    Barrier& full = shared_.handoffs[turn_.stage()].full;
    full.ArriveAfterCopies();
    full.Arrive();
    turn_.Advance();
  }

  QUIRE_DEVICE void LoadQueries(const SparsePiece& piece) {
    const uint32_t stage = Open();
    GatherQueries<kRows, kRotaryPanel>(params_, params_.query, kSparseValueDim, piece, 16 * warp_,
                                       stage);
    GatherQueries<kRows, 1>(params_, params_.query_rope, params_.shape.key_dim - kSparseValueDim,
                            piece, 16 * warp_, stage + (kRotaryPanel * kPanelStride));
    Close(Content::kQueries);
  }

  // A tile's entries are read three tiles ahead and its table two, so that its rows can be on their
  // way to L2 while the tile before is widened.
  QUIRE_DEVICE void LoadKeys(const SparsePiece& piece, int list_number) {
    const KeyList& list = sparse_.lists[list_number];
    const Cache& cache = list.cache;
    const bool is_fp8 = BytesOf(params_.shape.kv_type) == 1;
    const float scale = RelativeScale(cache.keys, params_.cache.keys, piece.kv_head);
    KeyWalk<kKeys> walk(params_, sparse_, piece, list_number, (16 * warp_) + (LaneHere() % 16));
    const auto find_next = [&] {
      return PendingRow(cache, cache.keys, TableOf(list, piece), walk.Next());
    };
    PendingRow next = find_next();
    const char* row = next.Follow(cache, cache.keys, piece.kv_head);
    int in_page = next.in_page;
    next = find_next();
#pragma unroll 1
    for (int tiles = walk.tiles(); tiles > 0; --tiles) {
      const uint32_t landing = SharedAddress(shared_.landing) + (16 * warp_ * kPanelBytes);
      Gather gather(sparse_.packing);
      if (is_fp8) gather.StartBytes(landing, cache, cache.keys, row, in_page, scale);
      CommitCopies();
      const char* next_row = next.Follow(cache, cache.keys, piece.kv_head);
      if (next_row != nullptr && LaneHere() < 16 && !cache.half_aligned) {
        PrefetchBytes(next_row, cache.keys.row_bytes);
      }
      __syncwarp();
      in_page = next.in_page;
      next = find_next();

      const uint32_t rows = Open() + (16 * warp_ * kPanelBytes);
      const uint32_t missing = __ballot_sync(kAllLanes, row == nullptr);
      if (LaneHere() == 0) shared_.notes[turn_.stage()].hidden[warp_] = missing;
      if (is_fp8) {
        gather.StartTail(rows, cache, row);
        CommitCopies();
        WaitForCopies<1>();
        gather.Widen(landing, rows, ByConversion());
        FenceAsyncProxy();
      } else {
        Gather::StartWide(rows, cache.keys, row);
      }
      Close(Content::kKeys);
      row = next_row;
    }
  }

  const AttendParams& params_;
  const SparseParams& sparse_;
  Shared& shared_;
  int warp_ = WarpHere();
  Turn turn_;
};

template <Element kType>
class Scorer {
 public:
  QUIRE_DEVICE Scorer(const AttendParams& params, const SparseParams& sparse, Shared& shared)
      : params_(params), sparse_(sparse), shared_(shared) {}

  QUIRE_DEVICE void Run() {
    shared_.handoffs[0].WaitUntilFull(0);
#pragma unroll 1
    for (int number = blockIdx.x; number < sparse_.split.pieces; number += gridDim.x) {
      Begin(SparsePieceAt(params_, sparse_, number));
      // The weighers get a tile's weights when the next tile is nearly scored, if that has landed.
      // Their products then run under its softmax.
#pragma unroll 1
      for (bool has_weights = false;; has_weights = true) {
        turn_.Advance();
        Barrier& full = shared_.handoffs[turn_.stage()].full;
        const bool delays =
            has_weights && full.HasEnded(turn_.use()) && note().content == Content::kKeys;
        if (!delays) HandOver(turn_.previous_stage());
        __syncwarp();
        full.Wait(turn_.use());
        if (Uniform(static_cast<int>(note().content)) != static_cast<int>(Content::kKeys)) break;
        AddTile(delays);
      }
      End(SparsePieceAt(params_, sparse_, number));
    }
    HandOver(turn_.stage());
    HandleSparseFaults(params_, sparse_);
  }

 private:
  static constexpr int kSteps = kRegisterPanels * kPanelDims / 16;
  static constexpr int kOtherSteps = (kSparseKeyDim / 16) - kSteps;
  static constexpr int kHandOverStep = kOtherSteps - 8;

  QUIRE_DEVICE Note& note() const { return shared_.notes[turn_.stage()]; }
  QUIRE_DEVICE uint32_t stage() const { return SharedAddress(shared_.stages[turn_.stage()]); }
  QUIRE_DEVICE void HandOver(int stage) const { shared_.scored[stage].Arrive(); }

  // Where the lane points ldmatrix and stmatrix for the warp's rows of a panel.
  static QUIRE_DEVICE uint32_t OwnBlock(uint32_t panel) {
    return panel + (FirstRow() * kPanelBytes) + BlockDownward<kRows>(LaneHere());
  }

  QUIRE_DEVICE void Begin(const SparsePiece& piece) {
    factor_ = ScoreFactor(params_, piece.kv_head);
    totals_[0] = totals_[1] = {-kInfinity, EmptySum(params_, piece)};
    const uint32_t from = OwnBlock(stage());
    const uint32_t to = OwnBlock(SharedAddress(shared_.other_queries));
#pragma unroll
    for (int step = 0; step < kOtherSteps; ++step) {
      uint32_t block[4];
      LoadMatrices(ChunkAfter<kRows>(from, 0, 2 * (kSteps + step)), block);
      StoreMatrices(ChunkAfter<kRows>(to, 0, 2 * step), block);
    }
#pragma unroll
    for (int step = 0; step < kSteps; ++step) {
      LoadMatrices(ChunkAfter<kRows>(from, 0, 2 * step), queries_[step]);
    }
    FenceAsyncProxy();
    SyncAt(kScorerBarrier, kWarpgroupSize);
  }

  QUIRE_DEVICE void AddTile(bool hands_over) {
    const SharedOperand<kKeys> keys(Uniform(static_cast<int>(stage())));
    const SharedOperand<kRows> others(SharedAddress(shared_.other_queries));
    float scores[kKeys / 2];
    FenceAsyncProxy();
    BeginWgmmas();
    Wgmma<kType, SumOver::kColumns, false>(queries_[0], keys.Columns(0), scores);
#pragma unroll
    for (int step = 1; step < kSteps; ++step) {
      Wgmma<kType, SumOver::kColumns, true>(queries_[step], keys.Columns(step), scores);
    }
#pragma unroll
    for (int step = 0; step < kOtherSteps; ++step) {
      if (step == kHandOverStep) shared_.scored[turn_.previous_stage()].ArriveIf(hands_over);
      Wgmma<kType, SumOver::kColumns, true>(others.Columns(step), keys.Columns(kSteps + step),
                                            scores);
    }
    CommitWgmmas();
    WaitForWgmmas<0>();
    Pin(scores);
    Mask(scores);
    Weigh(scores);
  }

  QUIRE_DEVICE void Mask(float (&scores)[kKeys / 2]) const {
#pragma unroll
    for (float& score : scores) score = __fmul_rn(score, factor_);
    if (params_.scoring.cap > 0) [[unlikely]] {
#pragma unroll
      for (float& score : scores) score = SoftCap(params_.scoring, score);
    }
    const uint2 hidden = LoadShared(SharedAddress(note().hidden));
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
    for (int r = 0; r < 2; ++r) {
      float largest[] = {totals_[r].max, -kInfinity};
#pragma unroll
      for (int i = 0; i < kKeys / 2; ++i) {
        if (RowOf(i) == r) largest[i % 2] = fmaxf(largest[i % 2], scores[i]);
      }
      const float factor = Rebase(totals_[r], MaxOverLanes<1, 4>(fmaxf(largest[0], largest[1])));
      if (LaneHere() % 4 == 0) note().factors[Row(r)] = factor;
    }
    SyncAt(kScorerBarrier, kWarpgroupSize);  // No warp still reads the rotary panel.
    const uint32_t to = OwnBlock(stage() + (kRotaryPanel * kPanelStride));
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
      const RowTotal total = {totals_[r].max, SumOverLanes<1, 4>(totals_[r].sum)};
      const int row = Row(r);
      if (LaneHere() % 4 != r) continue;
      char* destination = nullptr;
      if (row < piece.rows && piece.partial_row != kNone) {
        params_.work.partial_totals[piece.partial_row + row] = total;
        destination = reinterpret_cast<char*>(PartialOutput(params_, piece.partial_row + row));
      } else if (row < piece.rows) {
        const QueryRow query = WideRowOf(params_, piece, row);
        note().factors[row] = FinishSparseRow(params_, sparse_, query, piece.kv_head, total, true);
        destination = AddressOf(params_.output, query);
      }
      note().destinations[row] = destination;
    }
    __syncwarp();
  }

  const AttendParams& params_;
  const SparseParams& sparse_;
  Shared& shared_;
  Turn turn_;
  float factor_;
  RowTotal totals_[2];  // The sums are over this lane's keys.
  uint32_t queries_[kSteps][4];
};

// Keeps the output's columns from kHalfColumns * half on.
template <Element kType>
class Weigher {
 public:
  QUIRE_DEVICE Weigher(const SparseParams& sparse, Shared& shared, int half)
      : sparse_(sparse), shared_(shared), half_(half) {}

  QUIRE_DEVICE void Run() {
    Content content = Next();
    Release();
#pragma unroll 1
    while (content == Content::kQueries) {
      Output left = {};
      Output right = {};
#pragma unroll 1
      while ((content = Next()) == Content::kKeys) AddTile(left, right);
      Store(left, right);
    }
  }

 private:
  // One instruction cannot have as many accumulators as the block was launched with registers.
  static constexpr int kColumns = kHalfColumns / 2;
  using Output = float[kColumns / 2];

  QUIRE_DEVICE const Note& note() const { return shared_.notes[turn_.stage()]; }

  QUIRE_DEVICE Content Next() {
    shared_.scored[turn_.stage()].Wait(turn_.use());
    return static_cast<Content>(Uniform(static_cast<int>(note().content)));
  }

  QUIRE_DEVICE void Release() {
    shared_.handoffs[turn_.stage()].empty.Arrive();
    turn_.Advance();
  }

  QUIRE_DEVICE void AddTile(Output& left, Output& right) {
    const float factors[] = {note().factors[Row(0)], note().factors[Row(1)]};
    if (AnyLane(factors[0] != 1 || factors[1] != 1)) {
#pragma unroll
      for (int i = 0; i < kColumns / 2; ++i) {
        left[i] *= factors[RowOf(i)];
        right[i] *= factors[RowOf(i)];
      }
    }
    constexpr int kStride = kColumns / kPanelDims * kPanelStride;
    const uint32_t stage = Uniform(static_cast<int>(SharedAddress(shared_.stages[turn_.stage()])));
    const SharedOperand<kRows> weights(stage + (kRotaryPanel * kPanelStride));
    const SharedOperand<kKeys> left_values(stage + (2 * half_ * kStride));
    const SharedOperand<kKeys> right_values(stage + (((2 * half_) + 1) * kStride));
    Pin(left);
    Pin(right);
    BeginWgmmas();
#pragma unroll
    for (int step = 0; step < kKeys / 16; ++step) {
      Wgmma<kType, SumOver::kRows, true>(weights.Columns(step), left_values.Rows(step), left);
      Wgmma<kType, SumOver::kRows, true>(weights.Columns(step), right_values.Rows(step), right);
    }
    CommitWgmmas();
    WaitForWgmmas<0>();
    Pin(left);
    Pin(right);
    Release();
  }

  QUIRE_DEVICE void Store(const Output& left, const Output& right) {
    char* const destinations[] = {note().destinations[Row(0)], note().destinations[Row(1)]};
    const float factors[] = {note().factors[Row(0)], note().factors[Row(1)]};
    Release();
#pragma unroll
    for (int r = 0; r < 2; ++r) {
      if (!AnyLane(destinations[r] != nullptr)) continue;
      const int columns = destinations[r] != nullptr ? kHalfColumns : 0;
      if (sparse_.split.parts.value() > 1) {
        float* to = reinterpret_cast<float*>(destinations[r]) + (half_ * kHalfColumns);
        StoreFloatRow(to, 0, columns, r, left);
        StoreFloatRow(to, kColumns, columns, r, right);
      } else {
        char* to = destinations[r] + (2 * half_ * kHalfColumns);
        StoreScaledRow<kType>(to, 0, columns, r, left, factors[r]);
        StoreScaledRow<kType>(to, kColumns, columns, r, right, factors[r]);
      }
    }
  }

  const SparseParams& sparse_;
  Shared& shared_;
  int half_;
  Turn turn_;
};

template <Element kType>
__global__ void __launch_bounds__(kSm90SparseTile.threads, 1)
    Sm90Sparse(const __grid_constant__ AttendParams params,
               const __grid_constant__ SparseParams sparse) {
  extern __shared__ __align__(kTileAlignment) char memory[];
  auto& shared = *reinterpret_cast<Shared*>(memory);
  if (Thread() < kStages) {
    shared.handoffs[Thread()].Initialize(2 * kWarpgroupSize, 2 * kWarpgroupSize);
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
    RaiseRegisterLimit<kScorerRegisters>();
    Scorer<kType>(params, sparse, shared).Run();
  } else {
    RaiseRegisterLimit<kWeigherRegisters>();
    Weigher<kType>(sparse, shared, warpgroup - 2).Run();
  }
}

}  // namespace

Kernel Sm90SparseEntry(const Shape& shape, const Tile& /*tile*/) {
  return InstanceFor<Element::kHalf, Element::kBFloat16>(
      shape.query_type, [&]<Element kType>() { return AsKernel(Sm90Sparse<kType>); });
}

}  // namespace quire::cuda
