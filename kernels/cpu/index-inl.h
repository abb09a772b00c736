// An indexer's scores. Each lane is a head, and the products are those of prefill-inl.h.

// Highway's include guard, which opens once for each target.
#if defined(QUIRE_CPU_INDEX_INL_H_) == defined(HWY_TARGET_TOGGLE)
#ifdef QUIRE_CPU_INDEX_INL_H_
#undef QUIRE_CPU_INDEX_INL_H_
#else
#define QUIRE_CPU_INDEX_INL_H_
#endif

#include <algorithm>
#include <cstdint>

#include "hwy/highway.h"
#include "kernels/cpu/convert-inl.h"
#include "kernels/cpu/prefill-inl.h"
#include "kernels/cpu/tile.h"
#include "kernels/cpu/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quire::cpu::HWY_NAMESPACE {

template <int kVectors>
void AddIndexPanel(const IndexQuery& query, int first_head, Matrix keys, int count, float* dots,
                   float* sums) {
  ScorePanel<kVectors>(query.panels + int64_t{first_head} * query.dim, keys, count, query.dim,
                       dots);
  for (int k = 0; k < count; ++k) {
    Vector sum = hn::Zero(kFloats);
    for (int v = 0; v < kVectors; ++v) {
      const Vector dot = hn::Load(kFloats, dots + k * kPanelRows + v * kLanes);
      sum = hn::MulAdd(hn::IfThenZeroElse(hn::Lt(dot, hn::Zero(kFloats)), dot),
                       hn::Load(kFloats, query.weights + first_head + v * kLanes), sum);
    }
    sums[k] += hn::GetLane(hn::SumOfLanes(kFloats, sum));
  }
}

inline void ScoreIndex(const IndexQuery& query, const KeyTile& tile, float* scratch, float* sums) {
  const int stride = query.dim + kRowPadding;
  float* keys = scratch + kPaddedTileKeys * kMaxPanelRows;
  for (int k = 0; k < tile.count; ++k) {
    WidenFrom<Float8>(tile.keys.first_head[k], query.dim, keys + k * stride);
  }
  std::fill_n(sums, tile.count, 0.0F);
  for (int head = 0; head < query.heads; head += kPanelRows) {
    const int heads = query.heads - head;
    const auto add = heads > 2 * kLanes ? &AddIndexPanel<3>
                     : heads > kLanes   ? &AddIndexPanel<2>
                                        : &AddIndexPanel<1>;
    add(query, head, {keys, stride}, tile.count, scratch, sums);
  }
}

}  // namespace quire::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
