// Arithmetic on single rows: finishing and merging softmax results, and writing to a cache.

#pragma once

#include <limits>

#include "kernels/cpu/element.h"
#include "kernels/cpu/simd.h"

namespace quire::cpu {

// The softmax denominator of some keys: the sum of e^score is `sum` * e^`maximum`.
struct Mass {
  float maximum = -std::numeric_limits<float>::infinity();
  float sum = 0;

  bool empty() const { return sum == 0; }
  float LogSumExp() const;
};

// Adds the result of other keys to `total` and `mass`. Both rows are weighted sums of values, not
// yet divided by their mass. A null `part` has the value 0, as a sink does. Neither row is read
// while its mass is empty.
void Accumulate(Mass part_mass, const float* part, int dim, Mass& mass, float* total);

// Stores total * scale / mass.sum, or zeros if the mass is empty. Overwrites `total`.
void StoreOutput(const Simd& simd, Mass mass, float scale, int dim, float* total, Element element,
                 void* destination);

// Stores source / scale in another format. REQUIRES: dim <= kMaxDim.
void ConvertRow(const Simd& simd, Element from, const void* source, int dim, float scale,
                Element to, void* destination);

}  // namespace quire::cpu
