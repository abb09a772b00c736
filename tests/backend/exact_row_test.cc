#include "backend/reference/exact_row.h"

#include <gtest/gtest.h>

#include <array>
#include <cmath>

namespace quire {
namespace {

// Scores of 0 and ln 3, so weights of 1/4 and 3/4.
class ExactRowTest : public testing::Test {
 protected:
  bool Accepts(DType type, float output, float lse = std::log(4.0F)) const {
    return JudgeRow(problem_, type, {&output, 1}, lse).ok();
  }

  std::array<float, 1> query_ = {1};
  std::array<float, 4> numbers_ = {0, 1, 4, 8};
  std::array<const float*, 2> keys_ = {numbers_.data(), &numbers_[1]};
  std::array<const float*, 2> values_ = {&numbers_[2], &numbers_[3]};
  RowProblem problem_ = {
      .query = query_, .keys = keys_, .values = values_, .value_dim = 1, .scale = std::log(3.0)};
};

TEST_F(ExactRowTest, WeighsValuesAndCountsTheSink) {
  EXPECT_DOUBLE_EQ(ExactRow(problem_).output[0], 7);
  EXPECT_DOUBLE_EQ(ExactRow(problem_).lse, std::log(4.0));
  problem_.sink = std::log(4.0);
  EXPECT_DOUBLE_EQ(ExactRow(problem_).output[0], 3.5);
  EXPECT_DOUBLE_EQ(ExactRow(problem_).lse, std::log(8.0));
}

TEST_F(ExactRowTest, AddsBiasesAfterTheCap) {
  const std::array biases = {0.0, -5.0};
  problem_.scale = 1000;
  problem_.soft_cap = 5;
  problem_.biases = biases;
  EXPECT_DOUBLE_EQ(ExactRow(problem_).output[0], 6);
}

TEST_F(ExactRowTest, TheRuleFollowsTheOutputType) {
  EXPECT_TRUE(Accepts(DType::kBFloat16, 7.03125));
  EXPECT_FALSE(Accepts(DType::kBFloat16, 7.25));
  EXPECT_TRUE(Accepts(DType::kFloat16, 7.004));
  EXPECT_FALSE(Accepts(DType::kFloat16, 7.03125));
  EXPECT_FALSE(Accepts(DType::kFloat32, 7.004));
}

TEST_F(ExactRowTest, TheRuleRejectsNanAndALogarithmOfBaseTwo) {
  EXPECT_FALSE(Accepts(DType::kBFloat16, std::nanf("")));
  EXPECT_FALSE(Accepts(DType::kBFloat16, 7, std::nanf("")));
  EXPECT_FALSE(Accepts(DType::kBFloat16, 7, 2));
}

TEST_F(ExactRowTest, AnEmptyRowMustBeExact) {
  problem_.keys = problem_.values = {};
  EXPECT_TRUE(Accepts(DType::kBFloat16, 0, -INFINITY));
  EXPECT_FALSE(Accepts(DType::kBFloat16, 1e-20, -INFINITY));
  EXPECT_FALSE(Accepts(DType::kBFloat16, 0, -1e30));
}

}  // namespace
}  // namespace quire
