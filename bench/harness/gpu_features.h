// The names that flags and results give to the members of GpuFeatures.

#pragma once

#include <array>

#include "quire/registry.h"

namespace quire {

struct NamedGpuFeature {
  const char* name;
  bool GpuFeatures::* member;
};

inline constexpr auto kGpuFeatures =
    std::to_array<NamedGpuFeature>({{"wgmma", &GpuFeatures::wgmma},
                                    {"tensor_copies", &GpuFeatures::tensor_copies},
                                    {"clusters", &GpuFeatures::clusters},
                                    {"early_launch", &GpuFeatures::early_launch},
                                    {"fp8_conversion", &GpuFeatures::fp8_conversion}});

}  // namespace quire
