// AMX and AVX512-BF16 in plain code, as Intel's manual describes their instructions.

#pragma once

#include "kernels/cpu/pair_unit.h"

namespace quire::cpu {

extern const PairUnit kEmulatedTiles;
extern const PairUnit kEmulatedVectors;

}  // namespace quire::cpu
