// The kernels' conversions against those of the reference backend, which share no code with them.

#include <bit>
#include <cmath>
#include <cstdint>
#include <cstring>
#include <limits>
#include <vector>

#include "backend/cpu/tensors.h"
#include "backend/numeric.h"
#include "gtest/gtest.h"
#include "kernels/cpu/simd.h"
#include "quire/dtype.h"
#include "tests/kernels/cpu/instruction_sets.h"

namespace quire::cpu {
namespace {

constexpr DType kNarrowTypes[] = {DType::kFloat16, DType::kBFloat16, DType::kFloat8E4M3};

std::vector<std::byte> EveryCode(DType type) {
  const size_t size = SizeOf(type);
  std::vector<std::byte> codes(size << (8 * size));
  for (uint32_t code = 0; code < codes.size() / size; ++code) {
    std::memcpy(&codes[code * size], &code, size);
  }
  return codes;
}

std::vector<float> Decode(DType type, const std::vector<std::byte>& codes) {
  std::vector<float> values(codes.size() / SizeOf(type));
  LoadElements(type, codes.data(), values);
  return values;
}

bool Same(float a, float b) {
  return std::bit_cast<uint32_t>(a) == std::bit_cast<uint32_t>(b) ||
         (std::isnan(a) && std::isnan(b));
}

using ConvertTest = InstructionSetTest;

TEST_P(ConvertTest, WidensEveryCodeExactly) {
  for (const DType type : kNarrowTypes) {
    const std::vector<std::byte> codes = EveryCode(type);
    const std::vector<float> expected = Decode(type, codes);
    std::vector<float> whole(expected.size());
    BestSimd().widen(ElementOf(type), codes.data(), static_cast<int>(whole.size()), whole.data());
    for (size_t code = 0; code < expected.size(); ++code) {
      float alone = 0;  // Shorter than a vector, so it takes the other path.
      BestSimd().widen(ElementOf(type), &codes[code * SizeOf(type)], 1, &alone);
      ASSERT_TRUE(Same(whole[code], expected[code]) && Same(alone, expected[code]))
          << DTypeName(type) << " code " << code;
    }
  }
}

TEST_P(ConvertTest, RoundsEveryTieToEvenAndItsNeighboursToNearest) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  for (const DType type : kNarrowTypes) {
    const std::vector<float> exact = Decode(type, EveryCode(type));
    std::vector<float> inputs = {465, -1000, 65519, 65520, 3.4e38F, 1e-45F, kInfinity, -kInfinity};
    for (size_t code = 1; code < exact.size(); ++code) {
      const auto tie = static_cast<float>((double{exact[code - 1]} + exact[code]) / 2);
      inputs.insert(inputs.end(), {exact[code], tie, std::nextafter(tie, kInfinity),
                                   std::nextafter(tie, -kInfinity)});
    }
    std::vector<std::byte> codes(inputs.size() * SizeOf(type));
    BestSimd().narrow(ElementOf(type), inputs.data(), static_cast<int>(inputs.size()),
                      codes.data());
    const std::vector<float> stored = Decode(type, codes);
    for (size_t i = 0; i < inputs.size(); ++i) {
      ASSERT_TRUE(Same(stored[i], RoundTo(type, inputs[i])))
          << DTypeName(type) << " of " << inputs[i] << " is " << stored[i];
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Each, ConvertTest, testing::ValuesIn(InstructionSets()),
                         ConvertTest::Name);

}  // namespace
}  // namespace quire::cpu
