// Scalar conversions between float and the element types. Widening is exact, and narrowing rounds
// to nearest even. NaN stays NaN.

#pragma once

#include <cstdint>
#include <span>

#include "quire/types.h"

namespace quire {

float Float16ToFloat(uint16_t bits);
float BFloat16ToFloat(uint16_t bits);
float E4M3ToFloat(uint8_t bits);

// These overflow to infinity.
uint16_t FloatToFloat16(float value);
uint16_t FloatToBFloat16(float value);

// Saturates at +-448, infinities included.
uint8_t FloatToE4M3(float value);

// The value of `type` that is nearest to `value`.
float RoundTo(DType type, float value);

// Convert consecutive elements of `type`, which need no alignment.
void LoadElements(DType type, const void* source, std::span<float> destination);
void StoreElements(DType type, std::span<const float> source, void* destination);

}  // namespace quire
