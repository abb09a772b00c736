#include "kernels/cpu/rows.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>

#include "kernels/cpu/tile.h"

namespace quire::cpu {

float Mass::LogSumExp() const { return maximum + std::log(sum); }

void Accumulate(Mass part_mass, const float* part, int dim, Mass& mass, float* total) {
  if (part_mass.empty()) return;
  if (mass.empty()) {
    std::fill_n(total, dim, 0.0F);
    mass.maximum = part_mass.maximum;
  }
  const float maximum = std::max(mass.maximum, part_mass.maximum);
  const float total_weight = std::exp(mass.maximum - maximum);
  const float part_weight = std::exp(part_mass.maximum - maximum);
  mass = {.maximum = maximum, .sum = mass.sum * total_weight + part_mass.sum * part_weight};
  for (int d = 0; d < dim; ++d) {
    total[d] = total[d] * total_weight + (part != nullptr ? part[d] * part_weight : 0);
  }
}

void StoreOutput(const Simd& simd, Mass mass, float scale, int dim, float* total, Element element,
                 void* destination) {
  if (mass.empty()) {
    std::fill_n(total, dim, 0.0F);
  } else {
    const float factor = scale / mass.sum;
    for (int d = 0; d < dim; ++d) total[d] *= factor;
  }
  simd.narrow(element, total, dim, destination);
}

void ConvertRow(const Simd& simd, Element from, const void* source, int dim, float scale,
                Element to, void* destination) {
  if (from == to && scale == 1) {
    std::memmove(destination, source, static_cast<size_t>(dim) * BytesOf(to));
    return;
  }
  std::array<float, kMaxDim> row;
  simd.widen(from, source, dim, row.data());
  // A product with the reciprocal would sometimes round to another byte.
  if (scale != 1) {
    for (int d = 0; d < dim; ++d) row[d] /= scale;
  }
  simd.narrow(to, row.data(), dim, destination);
}

}  // namespace quire::cpu
