#include "backend/numeric.h"

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <limits>

#include "quire/dtype.h"
#include "tests/backend/status_matchers.h"

namespace quire {
namespace {

constexpr float kInfinity = std::numeric_limits<float>::infinity();

// Every finite number of a format has the value that its fields spell and narrows to itself, and
// what lies between two of them goes to the nearer, or to the even one from the very middle.
template <typename Bits>
void CheckFormat(int mantissa_bits, int bias, int largest, float (*widen)(Bits),
                 Bits (*narrow)(float)) {
  const int sign = 1 << ((8 * sizeof(Bits)) - 1);
  for (int bits = 0; bits <= largest; ++bits) {
    const int exponent = bits >> mantissa_bits;
    const int mantissa = (bits & ((1 << mantissa_bits) - 1)) + (exponent ? 1 << mantissa_bits : 0);
    const float value = widen(bits);
    ASSERT_EQ(value, std::ldexp(mantissa, std::max(exponent, 1) - bias - mantissa_bits)) << bits;
    ASSERT_EQ(widen(bits | sign), -value);
    ASSERT_EQ(narrow(value), bits);
    ASSERT_EQ(narrow(-value), bits | sign);
    if (bits == largest) break;
    const float middle = value + ((widen(bits + 1) - value) / 2);
    ASSERT_EQ(narrow(middle), bits + (bits & 1)) << middle;
    ASSERT_EQ(narrow(std::nextafter(middle, 0.0F)), bits);
    ASSERT_EQ(narrow(std::nextafter(middle, kInfinity)), bits + 1);
  }
}

TEST(NumericTest, Float16RoundsToNearestEven) {
  CheckFormat<uint16_t>(10, 15, 0x7BFF, Float16ToFloat, FloatToFloat16);
}

TEST(NumericTest, BFloat16RoundsToNearestEven) {
  CheckFormat<uint16_t>(7, 127, 0x7F7F, BFloat16ToFloat, FloatToBFloat16);
}

TEST(NumericTest, E4M3RoundsToNearestEven) {
  CheckFormat<uint8_t>(3, 7, 0x7E, E4M3ToFloat, FloatToE4M3);
}

TEST(NumericTest, SixteenBitTypesOverflowAndFp8Saturates) {
  EXPECT_EQ(RoundTo(DType::kFloat16, 65519), 65504);
  EXPECT_EQ(RoundTo(DType::kFloat16, 65520), kInfinity);
  EXPECT_EQ(RoundTo(DType::kFloat16, -1e30), -kInfinity);
  EXPECT_EQ(RoundTo(DType::kBFloat16, std::numeric_limits<float>::max()), kInfinity);
  EXPECT_EQ(RoundTo(DType::kFloat8E4M3, 465), 448);
  EXPECT_EQ(RoundTo(DType::kFloat8E4M3, -kInfinity), -448);
}

TEST(NumericTest, RowsKeepNanAndNeedNoAlignment) {
  for (const DType type :
       {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat8E4M3}) {
    const std::array row = {1.5F, std::nanf(""), -0.25F};
    std::array<char, 16> bytes = {};
    std::array<float, 3> read = {};
    StoreElements(type, row, &bytes[1]);
    LoadElements(type, &bytes[1], read);
    EXPECT_EQ(read[0], 1.5F);
    EXPECT_TRUE(std::isnan(read[1]));
    EXPECT_EQ(read[2], -0.25F);
    EXPECT_EQ(bytes[1 + (3 * SizeOf(type))], 0);
  }
}

TEST(DTypeTest, ParsesItsOwnNamesAndThoseOfFrameworks) {
  for (const DType type :
       {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat8E4M3}) {
    EXPECT_EQ(ParseDType(DTypeName(type)).value(), type);
  }
  EXPECT_EQ(ParseDType("BFloat16").value(), DType::kBFloat16);
  EXPECT_TRUE(Invalid(ParseDType("int4").status(), "int4"));
}

}  // namespace
}  // namespace quire
