// The arithmetic that the CUDA kernels share with the host.

#include <array>
#include <cmath>
#include <cstdint>
#include <set>

#include "backend/numeric.h"
#include "gtest/gtest.h"
#include "kernels/cuda/common/fp8.h"
#include "kernels/cuda/common/mask.h"
#include "kernels/cuda/common/page_walk.h"
#include "kernels/cuda/common/swizzle.h"

namespace quire::cuda {
namespace {

float Load(DType type, uint32_t bits) {
  float value = 0;
  LoadElements(type, &bits, {&value, 1});
  return value;
}

TEST(Divisor, AgreesWithDivision) {
  for (const int32_t value : {1, 2, 3, 7, 16, 48, 71, 1000, 65537, kUnbounded, INT32_MAX}) {
    const Divisor divisor(value);
    for (const int32_t n : {0, 1, value - 1, value, 123456789, INT32_MAX - 1, INT32_MAX}) {
      EXPECT_EQ(divisor.Divide(n), n / value) << n << " / " << value;
      EXPECT_EQ(divisor.Remainder(n), n % value) << n << " % " << value;
    }
  }
}

TEST(Fp8, WideningByShiftsIsExact) {
  for (uint32_t byte = 0; byte < 256; ++byte) {
    const uint32_t halves = Fp8ToScaledHalves((byte << 8) | ((byte ^ 0x80) << 24));
    if ((byte & 0x7F) == 0x7F) {
      EXPECT_TRUE(std::isnan(Load(DType::kFloat16, halves & 0xFFFF)));
      EXPECT_TRUE(std::isnan(Load(DType::kFloat16, halves >> 16)));
      continue;
    }
    EXPECT_EQ(256 * Load(DType::kFloat16, halves & 0xFFFF), Load(DType::kFloat8E4M3, byte));
    EXPECT_EQ(256 * Load(DType::kFloat16, halves >> 16), -Load(DType::kFloat8E4M3, byte));
  }
}

TEST(Fp8, StoresTheSameBytesAsTheHost) {
  for (uint32_t bits = 0; bits < 65536; ++bits) {
    const float value = Load(DType::kFloat16, bits);
    if (std::isnan(value)) continue;
    uint8_t expected = 0;
    StoreElements(DType::kFloat8E4M3, {&value, 1}, &expected);
    ASSERT_EQ(FloatToFp8(value), expected) << value;
  }
}

TEST(Swizzle, AMatrixOfEightRowsTouchesEveryBankOnce) {
  for (const auto block : {BlockDownward<32>, BlockAcross<32>}) {
    for (uint32_t first_lane = 0; first_lane < 32; first_lane += 8) {
      std::set<uint32_t> banks;
      for (uint32_t i = 0; i < 8; ++i) banks.insert(block(first_lane + i) % kPanelBytes);
      EXPECT_EQ(banks.size(), 8);
    }
  }
}

TEST(Swizzle, ChunkAfterIsChunkOffset) {
  for (uint32_t lane = 0; lane < 32; ++lane) {
    for (uint32_t chunk = 0; chunk < 72; chunk += 2) {
      EXPECT_EQ(ChunkAfter<64>(BlockDownward<64>(lane), 48, chunk),
                ChunkOffset<64>(48 + (lane % 16), chunk + (lane / 16)));
    }
  }
}

TEST(Mask, AShardsKeysAreItsPositionsInOrder) {
  const Mask mask = {.run = Divisor(3), .period = Divisor(12), .offset = 6};
  int32_t key = 0;
  for (int32_t position = 0; position < 100; ++position) {
    EXPECT_EQ(KeysBelow(mask, position), key);
    if (position / 3 % 4 == 2) {
      EXPECT_EQ(PositionOf(mask, key++), position);
    }
  }
}

TEST(Mask, AWindowCountsKeysToTheLeft) {
  const KeyRange keys = VisibleKeys({.left = 7, .right = 0}, 39, 39, {0, 40});
  EXPECT_EQ(keys.begin, 32);
  EXPECT_EQ(keys.end, 40);
}

TEST(PageWalk, FollowsOnlyEntriesInsideThePool) {
  std::array<char, 64> pool = {};
  const std::array<int32_t, 3> entries = {7, 8, -1};
  const Paging paging = {.page_size = Divisor(4), .entry_count = 8};
  const PagedTensor tensor = {
      .entries = {entries.data(), false}, .data = pool.data(), .page_stride = 8, .token_stride = 2};
  EXPECT_EQ(FindRow(paging, tensor, 0, 3, 0), &pool[(7 * 8) + (3 * 2)]);
  EXPECT_EQ(FindRow(paging, tensor, 0, 4, 0), nullptr);
  EXPECT_EQ(FindRow(paging, tensor, 0, 8, 0), nullptr);
}

}  // namespace
}  // namespace quire::cuda
