// The body for many rows of bf16, on a processor that multiplies such numbers in pairs.
//
// The products are those of prefill-inl.h, S^T = K Q^T and O^T = V^T P^T, with pairs along the
// summed axis. K is then used as the cache stores it, Q^T is paired once for a block of rows, V is
// transposed once for a tile, and pairing the weights needs no shuffle.
//
// A key takes the slot key % kTileKeys, and the slots that a panel does not see have weight 0. A
// row's terms therefore meet in the same order whatever rows share its panel.

// Highway's include guard, which opens once for each target.
#if defined(QUIRE_CPU_PAIR_PREFILL_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef QUIRE_CPU_PAIR_PREFILL_INL_H_
#undef QUIRE_CPU_PAIR_PREFILL_INL_H_
#else
#define QUIRE_CPU_PAIR_PREFILL_INL_H_
#endif

#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>

#include "hwy/highway.h"
#include "kernels/cpu/mask.h"
#include "kernels/cpu/pair_unit.h"
#include "kernels/cpu/prefetch.h"
#include "kernels/cpu/prefill-inl.h"
#include "kernels/cpu/tile.h"
#include "kernels/cpu/vector-inl.h"

#if HWY_TARGET == HWY_AVX3  // Every processor with a PairUnit has it.

HWY_BEFORE_NAMESPACE();
namespace quire::cpu::HWY_NAMESPACE {

using Pairs = hn::RebindToUnsigned<Floats>;
inline constexpr Pairs kPairs;
inline constexpr int kTilePairs = kTileKeys / 2;
static_assert(kPairBlock == 2 * kLanes && kTileKeys % kPairBlock == 0);

// The slots `begin` to `end - 1` of a tile, and the whole blocks that cover them.
struct Slots {
  int begin = 0;
  int end = 0;

  int first_block() const { return begin / kPairBlock * kPairBlock; }
  int end_block() const { return PadToPairBlock(end); }
};

// The operands and results of one tile. What pads them to whole blocks holds anything, unless it
// lies along a summed axis.
struct PairScratch {
  PairScratch(const HeadShape& shape, float* memory)
      : key_pairs(PadToPairBlock(shape.key_dim) / 2),
        value_dim(PadToPairBlock(shape.value_dim)),
        scores(memory),
        outputs(scores + kTileKeys * kPairBlock),
        weights(reinterpret_cast<Pair*>(outputs + value_dim * kPairBlock)),
        keys(weights + kTilePairs * kPairBlock),
        values(keys + kTileKeys * key_pairs) {}

  int key_pairs;
  int value_dim;
  float* scores;   // [slot][row]
  float* outputs;  // [value_dim][row]
  Pair* weights;   // [pair of slots][row]
  Pair* keys;      // [slot][key_pairs]
  Pair* values;    // [value_dim][pair of slots]
};
static_assert(TileScratchFloats({}) >=
              size_t{kPairBlock} * (kTileKeys + kTilePairs + 3 * (kPairBlock - kDimMultiple)));

inline void CopyKey(const std::byte* key, int key_dim, int key_pairs, Pair* destination) {
  const hn::Repartition<uint16_t, Floats> halves;
  const auto* source = reinterpret_cast<const uint16_t*>(key);
  for (int d = 0; d < 2 * key_pairs; d += kPairBlock) {
    const auto part = hn::MaskedLoad(hn::FirstN(halves, key_dim - d), halves, source + d);
    hn::Store(hn::BitCast(kPairs, part), kPairs, destination + d / 2);
  }
}

// Transposes 16 elements of each of 32 values into 16 rows of pairs, kTilePairs apart.
HWY_INLINE void TransposeValues(const uint16_t* const* values, int first, Pair* destination) {
  const hn::Rebind<uint16_t, Floats> halves;
  hn::Vec<Pairs> rows[kLanes];
  QUIRE_UNROLL
  for (int i = 0; i < kLanes; ++i) {
    const auto low = hn::PromoteTo(kPairs, hn::LoadU(halves, values[2 * i] + first));
    const auto high = hn::PromoteTo(kPairs, hn::LoadU(halves, values[2 * i + 1] + first));
    rows[i] = hn::Or(low, hn::ShiftLeft<16>(high));
  }
  // A round rotates the eight bits of an element's row and lane by one, so four swap the two.
  QUIRE_UNROLL
  for (int round = 0; round < 4; ++round) {
    hn::Vec<Pairs> dealt[kLanes];
    QUIRE_UNROLL
    for (int i = 0; i < kLanes / 2; ++i) {
      dealt[i] = hn::ConcatEven(kPairs, rows[2 * i + 1], rows[2 * i]);
      dealt[i + kLanes / 2] = hn::ConcatOdd(kPairs, rows[2 * i + 1], rows[2 * i]);
    }
    QUIRE_UNROLL
    for (int i = 0; i < kLanes; ++i) rows[i] = dealt[i];
  }
  QUIRE_UNROLL
  for (int i = 0; i < kLanes; ++i) hn::Store(rows[i], kPairs, destination + i * kTilePairs);
}

inline void PackTile(const HeadShape& shape, const KeyTile& tile, const KeyTile& next,
                     const PairScratch& scratch) {
  static constexpr std::array<uint16_t, kMaxDim> kZeros = {};
  const Slots slots = {tile.first % kTileKeys, tile.first % kTileKeys + tile.count};
  std::array<const uint16_t*, kTileKeys> values;
  values.fill(kZeros.data());
  for (int k = 0, slot = slots.begin; k < tile.count; ++k, ++slot) {
    PrefetchRow<CacheLevel::kSecond>(next.keys.first_head[k], shape.key_dim * sizeof(uint16_t));
    PrefetchRow<CacheLevel::kSecond>(next.values.first_head[k], shape.value_dim * sizeof(uint16_t));
    CopyKey(tile.keys.first_head[k], shape.key_dim, scratch.key_pairs,
            scratch.keys + slot * scratch.key_pairs);
    values[slot] = reinterpret_cast<const uint16_t*>(tile.values.first_head[k]);
  }
  for (int slot = slots.first_block(); slot < slots.end; slot += kPairBlock) {
    for (int d = 0; d < shape.value_dim; d += kLanes) {
      const int first = std::min(d, shape.value_dim - kLanes);  // The last may overlap.
      TransposeValues(&values[slot], first, scratch.values + first * kTilePairs + slot / 2);
    }
  }
}

// Rounds the weights of `seen` to bf16 and pairs them. The rest of their blocks becomes 0.
inline void PairWeights(Slots seen, int vectors, const PairScratch& scratch) {
  float* scores = scratch.scores;
  std::fill(scores + seen.first_block() * kPairBlock, scores + seen.begin * kPairBlock, 0.0F);
  std::fill(scores + seen.end * kPairBlock, scores + seen.end_block() * kPairBlock, 0.0F);
  const auto half_step = hn::Set(kPairs, 0x8000);
  const auto high_half = hn::Set(kPairs, 0xFFFF0000);
  for (int lane = 0; lane < vectors * kLanes; lane += kLanes) {
    for (int slot = seen.first_block(); slot < seen.end_block(); slot += 2) {
      const float* weights = scores + slot * kPairBlock + lane;
      const auto low = hn::Add(hn::BitCast(kPairs, hn::Load(kFloats, weights)), half_step);
      const auto high =
          hn::Add(hn::BitCast(kPairs, hn::Load(kFloats, weights + kPairBlock)), half_step);
      hn::Store(hn::OrAnd(hn::ShiftRight<16>(low), high, high_half), kPairs,
                scratch.weights + slot / 2 * kPairBlock + lane);
    }
  }
}

inline void AttendPairPanel(const BlockState& block, int first_row, const KeyTile& tile,
                            const PairScratch& scratch) {
  const HeadShape& shape = block.shape;
  const Panel panel = PanelAt<kPairBlock>(block, first_row, tile);
  if (panel.count() <= 0) return;
  const Slots seen = {tile.first % kTileKeys + panel.begin, tile.first % kTileKeys + panel.end};
  const int first = seen.first_block();
  const int count = seen.end_block() - first;

  block.pair_unit->multiply(
      {.left = scratch.keys + first * scratch.key_pairs,
       .left_stride = scratch.key_pairs,
       .right = reinterpret_cast<const Pair*>(block.queries + int64_t{first_row} * shape.key_dim),
       .sums = scratch.scores + first * kPairBlock,
       .height = count,
       .width = panel.rows,
       .depth = scratch.key_pairs});
  // Scaled apart from the exponent, where a fused product would differ from the rounded maximum.
  float* scores = scratch.scores + seen.begin * kPairBlock;
  const Vector scale = hn::Set(kFloats, block.scale);
  for (int lane = 0; lane < panel.rows; lane += kLanes) {
    for (int k = 0; k < panel.count(); ++k) {
      float* score = scores + k * kPairBlock + lane;
      hn::Store(hn::Mul(hn::Load(kFloats, score), scale), kFloats, score);
    }
  }
  Vector rescales[kPairBlock / kLanes];
  WeighPanel<kPairBlock>(block, panel, tile, scores, rescales);
  PairWeights(seen, panel.vectors(), scratch);

  block.pair_unit->multiply({.left = scratch.values + first / 2,
                             .left_stride = kTilePairs,
                             .right = scratch.weights + first / 2 * kPairBlock,
                             .sums = scratch.outputs,
                             .height = scratch.value_dim,
                             .width = panel.rows,
                             .depth = count / 2});
  float* outputs = block.outputs + int64_t{first_row} * shape.value_dim;
  for (int v = 0; v < panel.vectors(); ++v) {
    const Vector rescale = rescales[v];
    for (int i = v * kLanes, end = shape.value_dim * kPairBlock; i < end; i += kPairBlock) {
      const Vector added = hn::Load(kFloats, scratch.outputs + i);
      hn::Store(hn::MulAdd(hn::Load(kFloats, outputs + i), rescale, added), kFloats, outputs + i);
    }
  }
}

inline void PairPrefill(const BlockState& block, const KeyTile& tile, const KeyTile& next,
                        float* memory) {
  const PairScratch scratch(block.shape, memory);
  PackTile(block.shape, tile, next, scratch);
  block.pair_unit->acquire();
  for (int row = 0; row < block.rows; row += kPairBlock) AttendPairPanel(block, row, tile, scratch);
  block.pair_unit->release();
}

}  // namespace quire::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
#endif
