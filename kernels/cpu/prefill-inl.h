// The body for many rows, where arithmetic is the cost.
//
// Each lane is a query row, and the products are the transposed ones: S^T = K Q^T and
// O^T = V^T P^T. Elements of K and V are then broadcast from rows as the cache stores them, so
// neither is transposed, and softmax needs no sum across lanes.

// Highway's include guard, which opens once for each target.
#if defined(QUIRE_CPU_PREFILL_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef QUIRE_CPU_PREFILL_INL_H_
#undef QUIRE_CPU_PREFILL_INL_H_
#else
#define QUIRE_CPU_PREFILL_INL_H_
#endif

#include <algorithm>
#include <cstdint>

#include "hwy/highway.h"
#include "kernels/cpu/convert-inl.h"
#include "kernels/cpu/mask.h"
#include "kernels/cpu/prefetch.h"
#include "kernels/cpu/tile.h"
#include "kernels/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quire::cpu::HWY_NAMESPACE {

// A product keeps kStrip x kPanelVectors sums in registers: three quarters of them.
inline constexpr int kPanelVectors = 3;
inline constexpr int kPanelRows = kPanelVectors * kLanes;
inline constexpr int kStrip = kRegisters / 4;
static_assert(kMaxPanelRows % kPanelRows == 0 && kDimMultiple % kStrip == 0);

// Rows of floats.
struct Matrix {
  const float* data = nullptr;
  int64_t stride = 0;

  const float* row(int index) const { return data + index * stride; }
};

// Some of a block's rows, and the keys of a tile that any of them sees.
struct Panel {
  int first_row = 0;
  int rows = 0;
  int begin = 0;
  int end = 0;

  int count() const { return end - begin; }
  int vectors() const { return (rows + kLanes - 1) / kLanes; }
};

template <int kMostRows>
Panel PanelAt(const BlockState& block, int first_row, const KeyTile& tile) {
  const int rows = std::min(kMostRows, block.rows - first_row);
  const RowMask* masks = block.masks + first_row;
  const auto [begin, end] = KeysSeen({masks, masks + rows}, tile);
  return {.first_row = first_row, .rows = rows, .begin = begin, .end = end};
}

template <int kVectors>
struct Strip {
  Vector sums[kStrip][kVectors];

  // sums[i] = the sum over k < depth of scalars[i * i_stride + k * k_stride] * panel[k].
  HWY_INLINE void Multiply(const float* HWY_RESTRICT scalars, int64_t i_stride, int64_t k_stride,
                           const float* HWY_RESTRICT panel, int depth) {
    QUIRE_UNROLL
    for (auto& row : sums) {
      QUIRE_UNROLL
      for (Vector& sum : row) sum = hn::Zero(kFloats);
    }
    for (int k = 0; k < depth; ++k, scalars += k_stride, panel += kPanelRows) {
      Vector rows[kVectors];
      for (int v = 0; v < kVectors; ++v) rows[v] = hn::Load(kFloats, panel + v * kLanes);
      QUIRE_UNROLL
      for (int i = 0; i < kStrip; ++i) {
        const Vector scalar = hn::Set(kFloats, scalars[i * i_stride]);
        QUIRE_UNROLL
        for (int v = 0; v < kVectors; ++v) sums[i][v] = hn::MulAdd(scalar, rows[v], sums[i][v]);
      }
    }
  }
};

// scores[key][row] = key . query, up to a whole strip of keys.
template <int kVectors>
void ScorePanel(const float* queries, Matrix keys, int count, int key_dim, float* scores) {
  for (int first = 0; first < count; first += kStrip) {
    Strip<kVectors> strip;
    strip.Multiply(keys.row(first), keys.stride, 1, queries, key_dim);
    QUIRE_UNROLL
    for (int i = 0; i < kStrip; ++i) {
      QUIRE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        hn::Store(strip.sums[i][v], kFloats, scores + (first + i) * kPanelRows + v * kLanes);
      }
    }
  }
}

// Turns the scores of one vector of rows into weights, and returns the factor for what those rows
// have summed so far.
template <int kStride>
HWY_INLINE Vector WeighRows(int count, float* scores, float* maxima, float* sums) {
  const Vector old_maximum = hn::Load(kFloats, maxima);
  Vector maximum = old_maximum;
  for (int k = 0; k < count; ++k) {
    maximum = hn::Max(maximum, hn::Load(kFloats, scores + k * kStride));
  }
  const Vector origin = SoftmaxOrigin(maximum);
  Vector sum = hn::Zero(kFloats);
  for (int k = 0; k < count; ++k) {
    float* score = scores + k * kStride;
    const Vector weight = ExpOfNonPositive(hn::Sub(hn::Load(kFloats, score), origin));
    hn::Store(weight, kFloats, score);
    sum = hn::Add(sum, weight);
  }
  const Vector rescale = ExpOfNonPositive(hn::Sub(old_maximum, origin));
  hn::Store(maximum, kFloats, maxima);
  hn::Store(hn::MulAdd(hn::Load(kFloats, sums), rescale, sum), kFloats, sums);
  return rescale;
}

// Turns a panel's scores, [key][kStride], into weights. Gives WeighRows' factor for each vector.
template <int kStride>
HWY_INLINE void WeighPanel(const BlockState& block, const Panel& panel, const KeyTile& tile,
                           float* scores, Vector* rescales) {
  for (int k = 0; block.soft_cap > 0 && k < panel.count(); ++k) {
    for (int v = 0; v < panel.vectors(); ++v) {
      float* score = scores + k * kStride + v * kLanes;
      hn::Store(SoftCap(hn::Load(kFloats, score), block.soft_cap), kFloats, score);
    }
  }
  for (int r = 0; r < panel.rows; ++r) {
    BiasAndMask(block.masks[panel.first_row + r], tile, panel.begin, panel.end, scores + r,
                kStride);
  }
  for (int v = 0; v < panel.vectors(); ++v) {
    const int row = panel.first_row + v * kLanes;
    rescales[v] = WeighRows<kStride>(panel.count(), scores + v * kLanes, block.maxima + row,
                                     block.sums + row);
  }
}

// outputs = outputs * rescales + weights . values. Summing each tile from zero keeps the rounding
// error of a long sequence small.
template <int kVectors>
void AddPanelValues(const float* weights, const Vector* rescales, Matrix values, int count,
                    int value_dim, float* outputs) {
  for (int first = 0; first < value_dim; first += kStrip) {
    Strip<kVectors> strip;
    strip.Multiply(values.data + first, 1, values.stride, weights, count);
    QUIRE_UNROLL
    for (int i = 0; i < kStrip; ++i) {
      QUIRE_UNROLL
      for (int v = 0; v < kVectors; ++v) {
        float* output = outputs + (first + i) * kPanelRows + v * kLanes;
        const Vector earlier = hn::Load(kFloats, output);
        hn::Store(hn::MulAdd(earlier, rescales[v], strip.sums[i][v]), kFloats, output);
      }
    }
  }
}

// Attends the panel that starts at `first_row` to the keys of the tile that any of its rows sees.
template <int kVectors>
void AttendPanel(const BlockState& block, int first_row, const KeyTile& tile, Matrix keys,
                 Matrix values, float* scores) {
  const HeadShape& shape = block.shape;
  const Panel panel = PanelAt<kPanelRows>(block, first_row, tile);
  if (panel.count() <= 0) return;
  ScorePanel<kVectors>(block.queries + int64_t{first_row} * shape.key_dim,
                       {keys.row(panel.begin), keys.stride}, panel.count(), shape.key_dim, scores);
  Vector rescales[kPanelVectors];
  WeighPanel<kPanelRows>(block, panel, tile, scores, rescales);
  AddPanelValues<kVectors>(scores, rescales, {values.row(panel.begin), values.stride},
                           panel.count(), shape.value_dim,
                           block.outputs + int64_t{first_row} * shape.value_dim);
}

inline void Prefill(const BlockState& block, const KeyTile& tile, const KeyTile& next,
                    float* scratch) {
  const HeadShape& shape = block.shape;
  const int key_stride = shape.key_dim + kRowPadding;
  const int value_stride = shape.latent ? key_stride : shape.value_dim + kRowPadding;
  float* scores = scratch;
  float* keys = scores + kPaddedTileKeys * kMaxPanelRows;
  float* values = shape.latent ? keys : keys + kPaddedTileKeys * key_stride;

  const int bytes = BytesOf(shape.kv_element);
  for (int k = 0; k < tile.count; ++k) {
    PrefetchRow<CacheLevel::kSecond>(next.keys.first_head[k], shape.key_dim * bytes);
    Widen(shape.kv_element, tile.keys.first_head[k], shape.key_dim, keys + k * key_stride);
    if (shape.latent) continue;
    PrefetchRow<CacheLevel::kSecond>(next.values.first_head[k], shape.value_dim * bytes);
    Widen(shape.kv_element, tile.values.first_head[k], shape.value_dim, values + k * value_stride);
  }
  for (int row = 0; row < block.rows; row += kPanelRows) {
    const int rows = block.rows - row;
    const auto attend = rows > 2 * kLanes ? &AttendPanel<3>
                        : rows > kLanes   ? &AttendPanel<2>
                                          : &AttendPanel<1>;
    attend(block, row, tile, {keys, key_stride}, {values, value_stride}, scores);
  }
}

}  // namespace quire::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
