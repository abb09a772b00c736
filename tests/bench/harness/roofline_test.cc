#include "bench/harness/roofline.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <algorithm>

namespace quire {
namespace {

constexpr DevicePeaks kPeaks = {.gb_per_s = 4000, .tflop_per_s = 800};

// A device that sits exactly on its roofline.
CaseResult Ideal(const Workload& point, int /*curve*/) {
  return {.us = std::max(CacheBytesRead(point) / kPeaks.gb_per_s / 1e3,
                         Flops(point) / kPeaks.tflop_per_s / 1e6)};
}

TEST(RooflineTest, MeasuresTheHost) {
  const DevicePeaks peaks = MeasurePeaks(*OpenHostDevice(), 2, 1 << 20, {.rounds = 1}).value();
  EXPECT_GT(peaks.gb_per_s, 0);
  EXPECT_GT(peaks.tflop_per_s, 0);
}

TEST(RooflineTest, ExtendsTheSweepUntilEachKneeIsBracketed) {
  const Roofline roofline = SweepRoofline(
      {.shapes = {{false, 128}, {true, 128}, {true, 16}}, .lengths = {8192}, .blocks = {1, 2, 4}},
      kPeaks, Ideal);
  const std::vector<double> knees = {200, 0.827, 6.62};
  for (size_t i = 0; i < knees.size(); ++i) {
    EXPECT_NEAR(roofline.curves[i].predicted_knee, knees[i], knees[i] / 100);
    EXPECT_NEAR(roofline.curves[i].measured_knee.value(), knees[i], knees[i] / 100);
  }
  EXPECT_EQ(roofline.curves[0].points.back().block, 512);
  EXPECT_EQ(roofline.curves[1].points.front().block, 0.5);
  EXPECT_EQ(roofline.curves[0].free_tokens, 128);
  EXPECT_EQ(roofline.curves[1].free_tokens, 1);
}

TEST(RooflineTest, GivesNoKneeThatItDidNotSee) {
  const Roofline roofline = SweepRoofline(
      {.shapes = {{false, 128}}, .lengths = {512}, .blocks = {1, 2}}, kPeaks,
      [](const Workload& point, int) {
        return point.q_lens[0] > 8 ? CaseResult{.skipped = "too large"} : Ideal(point, 0);
      });
  EXPECT_FALSE(roofline.curves[0].measured_knee);
  EXPECT_THAT(FormatRoofline(roofline), testing::HasSubstr("skipped: too large"));
  EXPECT_THAT(RooflineJson({}, roofline), testing::HasSubstr(R"("measured_knee": null)"));
}

TEST(RooflineTest, FitsLatencyAgainstLength) {
  const Roofline roofline = SweepRoofline(
      {.shapes = {{false, 8}}, .lengths = {512, 2048, 8192}, .blocks = {1}}, kPeaks,
      [](const Workload& point, int) { return CaseResult{.us = 5 + 0.002 * point.kv_lens[0]}; });
  ASSERT_EQ(roofline.fits.size(), 1);
  EXPECT_NEAR(roofline.fits[0].fixed_us, 5, 1e-9);
  EXPECT_NEAR(roofline.fits[0].ns_per_key, 2, 1e-9);
  EXPECT_NEAR(roofline.fits[0].r_squared, 1, 1e-9);
}

}  // namespace
}  // namespace quire
