// The body for a few rows, where reading the cache is the cost.
//
// Vectors run along the head dim, so keys and values are used where they lie and are widened in
// registers. Each load serves up to four rows.

// Highway's include guard, which opens once for each target.
#if defined(QUIRE_CPU_DECODE_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef QUIRE_CPU_DECODE_INL_H_
#undef QUIRE_CPU_DECODE_INL_H_
#else
#define QUIRE_CPU_DECODE_INL_H_
#endif

#include <algorithm>
#include <cstddef>
#include <cstring>

#include "hwy/highway.h"
#include "kernels/cpu/convert-inl.h"
#include "kernels/cpu/mask.h"
#include "kernels/cpu/tile.h"
#include "kernels/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quire::cpu::HWY_NAMESPACE {

inline constexpr int kPassRows = 4;
inline constexpr int kDecodeAccumulators = kRegisters / 2;
static_assert(kDecodeAccumulators % kLanes == 0 && kTileKeys % kDecodeAccumulators == 0);
static_assert(kDecodeRows % kPassRows == 0, "A short last pass reads rows past the end.");

// Lane i is the sum of the lanes of vectors[i], for kLanes vectors. Each level of the tree halves
// both the vectors and the partial sums that each of them has.
template <int kCount = kLanes>
HWY_INLINE Vector SumEach(const Vector* vectors) {
#if HWY_TARGET != HWY_SCALAR
  if constexpr (kCount > 1) {
    const Vector low = SumEach<kCount / 2>(vectors);
    const Vector high = SumEach<kCount / 2>(vectors + kCount / 2);
    return hn::Add(hn::ConcatEven(kFloats, high, low), hn::ConcatOdd(kFloats, high, low));
  }
#endif
  return vectors[0];
}

// scores[row][key] = queries[row] . key, up to a whole group of keys. Prefetches the values of
// `ahead`, if there is one, at the same pace.
template <typename Format, int kRows>
void ScoreKeys(const HeadShape& shape, const float* HWY_RESTRICT queries, const HeadTile& tile,
               const HeadTile* ahead, float* HWY_RESTRICT scores) {
  constexpr int kKeys = kDecodeAccumulators / kRows;
  const int value_bytes = shape.value_dim * sizeof(typename Format::Bits);
  for (int first = 0; first < tile.tile->count; first += kKeys) {
    const std::byte* keys[kKeys];
    for (int k = 0; k < kKeys; ++k) {
      keys[k] = tile.key(first + k);
      if (ahead != nullptr) PrefetchRow(ahead->value(first + k), value_bytes);
    }
    Vector products[kRows * kKeys];
    for (Vector& product : products) product = hn::Zero(kFloats);
    for (int d = 0; d < shape.key_dim; d += kLanes) {
      Vector query[kRows];
      for (int r = 0; r < kRows; ++r) query[r] = hn::Load(kFloats, queries + r * shape.key_dim + d);
      for (int k = 0; k < kKeys; ++k) {
        const Vector key = LoadVector<Format>(keys[k], d);
        for (int r = 0; r < kRows; ++r) {
          products[r * kKeys + k] = hn::MulAdd(query[r], key, products[r * kKeys + k]);
        }
      }
    }
    HWY_ALIGN float dots[kRows * kKeys];
    for (int i = 0; i < kRows * kKeys; i += kLanes)
      hn::Store(SumEach(products + i), kFloats, dots + i);
    for (int r = 0; r < kRows; ++r) {
      std::memcpy(scores + r * kTileKeys + first, dots + r * kKeys, sizeof(float) * kKeys);
    }
  }
}

// Turns one row's scores into weights, and returns the factor for what the row has summed so far.
inline float WeighRow(const BlockState& block, int row, const KeyTile& tile, float* scores) {
  const int padded = hwy::RoundUpTo(tile.count, kLanes);
  if (block.soft_cap > 0) {
    for (int k = 0; k < padded; k += kLanes) {
      hn::Store(SoftCap(hn::Load(kFloats, scores + k), block.soft_cap), kFloats, scores + k);
    }
  }
  BiasAndMask(block.masks[row], tile, 0, tile.count, scores, 1);
  std::fill(scores + tile.count, scores + padded, kMinusInfinity);

  const Vector old_maximum = hn::Set(kFloats, block.maxima[row]);
  Vector maximum = old_maximum;
  for (int k = 0; k < padded; k += kLanes)
    maximum = hn::Max(maximum, hn::Load(kFloats, scores + k));
  maximum = hn::MaxOfLanes(kFloats, maximum);
  const Vector origin = SoftmaxOrigin(maximum);
  Vector sum = hn::Zero(kFloats);
  for (int k = 0; k < padded; k += kLanes) {
    const Vector weight = ExpOfNonPositive(hn::Sub(hn::Load(kFloats, scores + k), origin));
    hn::Store(weight, kFloats, scores + k);
    sum = hn::Add(sum, weight);
  }
  const float rescale = hn::GetLane(ExpOfNonPositive(hn::Sub(old_maximum, origin)));
  block.maxima[row] = hn::GetLane(maximum);
  block.sums[row] = block.sums[row] * rescale + hn::GetLane(hn::SumOfLanes(kFloats, sum));
  return rescale;
}

// outputs = outputs * rescales + weights . values, for kVectors vectors from element `first` on.
// Prefetches the same share of the keys of `ahead`, if there is one.
template <typename Format, int kRows, int kVectors>
void AddValues(const HeadShape& shape, const float* HWY_RESTRICT weights, const float* rescales,
               const HeadTile& tile, const HeadTile* ahead, int first,
               float* HWY_RESTRICT outputs) {
  constexpr int kBytes = sizeof(typename Format::Bits);
  constexpr int kWidth = kVectors * kLanes;
  const int ahead_dims = first + kWidth == shape.value_dim ? shape.key_dim - first : kWidth;
  Vector sums[kRows][kVectors];
  for (auto& row : sums) {
    for (Vector& sum : row) sum = hn::Zero(kFloats);
  }
  for (int k = 0; k < tile.tile->count; ++k) {
    if (ahead != nullptr) PrefetchRow(ahead->key(k) + first * kBytes, ahead_dims * kBytes);
    const std::byte* value_row = tile.value(k) + first * kBytes;
    Vector value[kVectors];
    for (int v = 0; v < kVectors; ++v) value[v] = LoadVector<Format>(value_row, v * kLanes);
    for (int r = 0; r < kRows; ++r) {
      const Vector weight = hn::Set(kFloats, weights[r * kTileKeys + k]);
      for (int v = 0; v < kVectors; ++v) sums[r][v] = hn::MulAdd(weight, value[v], sums[r][v]);
    }
  }
  for (int r = 0; r < kRows; ++r) {
    for (int v = 0; v < kVectors; ++v) {
      float* output = outputs + r * shape.value_dim + first + v * kLanes;
      const Vector earlier = hn::Load(kFloats, output);
      hn::Store(hn::MulAdd(earlier, hn::Set(kFloats, rescales[r]), sums[r][v]), kFloats, output);
    }
  }
}

// Attends kRows rows from `first_row` on. The first pass over a tile does the prefetching.
template <typename Format, int kRows>
void DecodePass(const BlockState& block, int first_row, const HeadTile& tile, const HeadTile& next,
                float* scores) {
  constexpr int kVectors = kDecodeAccumulators / kPassRows;
  const HeadShape& shape = block.shape;
  const HeadTile* values_ahead = first_row == 0 && !shape.latent ? &tile : nullptr;
  const HeadTile* keys_ahead = first_row == 0 ? &next : nullptr;

  ScoreKeys<Format, kRows>(shape, block.queries + first_row * shape.key_dim, tile, values_ahead,
                           scores);
  float rescales[kRows] = {};
  for (int r = 0; r < std::min(kRows, block.rows - first_row); ++r) {
    rescales[r] = WeighRow(block, first_row + r, *tile.tile, scores + r * kTileKeys);
  }
  float* outputs = block.outputs + first_row * shape.value_dim;
  int d = 0;
  for (; d + kVectors * kLanes <= shape.value_dim; d += kVectors * kLanes) {
    AddValues<Format, kRows, kVectors>(shape, scores, rescales, tile, keys_ahead, d, outputs);
  }
  for (; d < shape.value_dim; d += kLanes) {
    AddValues<Format, kRows, 1>(shape, scores, rescales, tile, keys_ahead, d, outputs);
  }
}

template <typename Format>
void DecodeFrom(const BlockState& block, const HeadTile& tile, const HeadTile& next,
                float* scratch) {
  for (int row = 0; row < block.rows; row += kPassRows) {
    if (block.rows - row == 1) {
      DecodePass<Format, 1>(block, row, tile, next, scratch);
    } else {
      DecodePass<Format, kPassRows>(block, row, tile, next, scratch);
    }
  }
}

inline void Decode(const BlockState& block, const HeadTile& tile, const HeadTile& next,
                   float* scratch) {
  QUIRE_WITH_FORMAT(block.shape.kv_element, DecodeFrom, block, tile, next, scratch);
}

}  // namespace quire::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
