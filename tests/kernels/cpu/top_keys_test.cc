// The indexer's two parts: its scores on each instruction set, and the choice of the best.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include "backend/numeric.h"
#include "gtest/gtest.h"
#include "kernels/cpu/best_keys.h"
#include "kernels/cpu/row_block.h"
#include "tests/kernels/cpu/instruction_sets.h"

namespace quire::cpu {
namespace {

constexpr int kDim = 128;
constexpr int kMostHeads = 2 * kMaxPanelRows;

float KeyAt(int key, int d) { return static_cast<float>((key * 7 + d * d) % 9 - 4); }
float QueryAt(int head, int d) { return static_cast<float>((head * head + d * 3) % 7 - 3); }
float WeightOf(int head) { return static_cast<float>(head % 5 - 1); }

float ExactSum(int heads, int key) {
  float sum = 0;
  for (int head = 0; head < heads; ++head) {
    float dot = 0;
    for (int d = 0; d < kDim; ++d) dot += QueryAt(head, d) * KeyAt(key, d);
    sum += WeightOf(head) * std::max(dot, 0.0F);
  }
  return sum;
}

class IndexScoreTest : public InstructionSetTest {};

TEST_P(IndexScoreTest, IntegersSumExactlyForAnyNumberOfHeads) {
  const Simd& simd = BestSimd();
  std::array<std::array<uint8_t, kDim>, 13> keys;
  KeyTile tile = {.count = keys.size()};
  for (int key = 0; key < tile.count; ++key) {
    for (int d = 0; d < kDim; ++d) keys[key][d] = FloatToE4M3(KeyAt(key, d));
    tile.keys.first_head[key] = reinterpret_cast<const std::byte*>(keys[key].data());
  }
  alignas(kScratchAlignment) std::array<float, TileScratchFloats({.key_dim = kDim})> scratch;
  for (const int heads : {1, 4, 9, 17, 24, 33, 48, 64, kMostHeads}) {
    scratch.fill(NAN);
    alignas(kScratchAlignment) std::array<float, size_t{kMostHeads} * kDim> panels = {};
    alignas(kScratchAlignment) std::array<float, kMostHeads> weights = {};
    for (int head = 0; head < heads; ++head) {
      const int lane = head % simd.panel_rows;
      for (int d = 0; d < kDim; ++d) {
        panels[(head - lane) * kDim + d * simd.panel_rows + lane] = QueryAt(head, d);
      }
      weights[head] = WeightOf(head);
    }
    std::array<float, kTileKeys> sums;
    simd.score_index({heads, kDim, panels.data(), weights.data()}, tile, scratch.data(),
                     sums.data());
    for (int key = 0; key < tile.count; ++key) {
      EXPECT_EQ(sums[key], ExactSum(heads, key)) << heads << " heads, key " << key;
    }
  }
}

INSTANTIATE_TEST_SUITE_P(Each, IndexScoreTest, testing::ValuesIn(InstructionSets()),
                         InstructionSetTest::Name);

using Positions = std::vector<int32_t>;

Positions Best(int32_t k, const std::vector<float>& scores) {
  std::vector<uint64_t> memory(BestKeys::Bytes(k) / sizeof(uint64_t));
  BestKeys best(k, memory.data());
  for (size_t i = 0; i < scores.size(); ++i) best.Offer(static_cast<int32_t>(i), scores[i]);
  Positions positions(k);
  best.Finish(positions.data());
  return positions;
}

TEST(BestKeysTest, TiesGoToTheLowerPositionAndNanRanksLast) {
  constexpr float kInfinity = std::numeric_limits<float>::infinity();
  EXPECT_EQ(Best(2, {1, 3, 2, 2, 0, 2, 1}), (Positions{1, 2}));
  EXPECT_EQ(Best(1, {-1, -0.0F, 0}), (Positions{1}));
  EXPECT_EQ(Best(3, {NAN, -NAN, -kInfinity, NAN, kInfinity}), (Positions{0, 2, 4}));
  EXPECT_EQ(Best(3, {-5}), (Positions{0, -1, -1}));
}

}  // namespace
}  // namespace quire::cpu
