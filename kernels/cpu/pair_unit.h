// The parts of a processor that multiply bf16 numbers in pairs and add the products in fp32.

#pragma once

#include <cstdint>
#include <vector>

namespace quire::cpu {

// Two bf16 numbers that are neighbours along the summed axis. The first is the low half.
using Pair = uint32_t;

// Every side of a product is a multiple of this many numbers.
inline constexpr int kPairBlock = 32;
constexpr int PadToPairBlock(int count) {
  return (count + kPairBlock - 1) / kPairBlock * kPairBlock;
}

// sums[i][j] = the sum over k < depth of left[i][k] . right[k][j], for i < height and j < width.
// `right` and `sums` have rows of kPairBlock, and sums beyond `width` may be written too.
//
// A sum's bits depend on nothing but its own terms, and on their places modulo kPairBlock.
struct PairProduct {
  const Pair* left = nullptr;
  int64_t left_stride = 0;
  const Pair* right = nullptr;
  float* sums = nullptr;
  int height = 0;
  int width = 0;  // Need not be a multiple.
  int depth = 0;  // In pairs.
};

struct PairUnit {
  const char* name = nullptr;
  // A thread multiplies only between these two calls.
  void (*acquire)() = [] {};
  void (*release)() = [] {};
  void (*multiply)(const PairProduct& product) = nullptr;
};

// Those that this processor has and that the system lets this process use, the fastest first.
const std::vector<const PairUnit*>& PairUnits();

// The first of them that is faster than widening to fp32, or null.
const PairUnit* BestPairUnit();

// Defined on x86-64 alone, and usable only if PairUnits has them.
extern const PairUnit kAmx;
extern const PairUnit kAvx512Bf16;

}  // namespace quire::cpu
