// The scheduler and its figures, against a mock on a fake clock.

#include <gtest/gtest.h>

#include <cmath>
#include <string>
#include <vector>

#include "absl/strings/match.h"
#include "bench/load/report.h"
#include "bench/load/runner.h"
#include "bench/load/sweep.h"
#include "bench/load/synthetic.h"
#include "tests/bench/load/mock_target.h"

namespace quire::load {
namespace {

using Steps = std::vector<MockTarget::Step>;

std::vector<Request> Uniform(int count, int32_t input, int32_t output, double spacing = 0) {
  std::vector<Request> requests =
      SyntheticRequests({.requests = count, .input = {input, input}, .output = {output, output}});
  for (int index = 0; index < count; ++index) requests[index].arrival = index * spacing;
  return requests;
}

Summary RunOn(MockTarget& target, const std::vector<Request>& requests, EngineOptions engine) {
  return Runner::Create(target, 1, engine.token_budget, target.clock)
      ->Run(requests, {.engine = std::move(engine)});
}

TEST(EngineTest, DecodesGoFirstAndPromptsTakeTheRestOfTheBudget) {
  MockTarget target;
  const Summary summary = RunOn(target, Uniform(2, 10, 3), {.token_budget = 8});
  EXPECT_EQ(target.steps, (Steps{{{0, 0, 8}},
                                 {{0, 8, 2}, {1, 0, 6}},
                                 {{0, 10, 1}, {1, 6, 4}},
                                 {{0, 11, 1}, {1, 10, 1}},
                                 {{1, 11, 1}}}));
  EXPECT_EQ(summary.steps, 5);
  EXPECT_EQ(summary.input_tokens, 20);
  EXPECT_EQ(summary.output_tokens, 6);
  EXPECT_TRUE(target.lengths.empty());
}

TEST(EngineTest, TheNewestSequenceIsPreemptedAndRecomputed) {
  MockTarget target;
  target.room = 10;
  const Summary summary = RunOn(target, Uniform(2, 4, 4), {});
  EXPECT_EQ(target.steps, (Steps{{{0, 0, 4}, {1, 0, 4}},
                                 {{0, 4, 1}, {1, 4, 1}},
                                 {{0, 5, 1}},
                                 {{0, 6, 1}},
                                 {{1, 0, 6}},
                                 {{1, 6, 1}}}));
  EXPECT_EQ(summary.preemptions, 1);
  EXPECT_EQ(summary.succeeded, 2);
}

TEST(EngineTest, ARequestThatNeverGetsRoomFailsInTheEnd) {
  MockTarget target;
  target.room = 5;
  const Summary summary = RunOn(target, Uniform(3, 8, 1), {.patience = 2});
  EXPECT_EQ(summary.failures.at("RESOURCE_EXHAUSTED").count, 3);
  EXPECT_TRUE(target.lengths.empty());
}

TEST(EngineTest, WhatCanNeverFitIsSkippedWithItsReason) {
  MockTarget target;
  target.limits.pages = {2};
  std::vector<Request> requests = Uniform(3, 32, 1);
  requests[1].output_tokens = 2;
  const Summary summary = RunOn(target, requests, {});
  EXPECT_EQ(summary.succeeded, 2);
  EXPECT_EQ(summary.skipped.count, 1);
  EXPECT_TRUE(absl::StrContains(summary.skipped.example, "33 tokens needs 3 pages"));
}

TEST(EngineTest, AClosedLoopStartsARequestWhenAnotherEnds) {
  MockTarget target;
  target.step_seconds = 0.01;
  const Summary summary =
      RunOn(target, Uniform(6, 4, 3, 100), {.concurrency = 2, .step_overhead = 0.015});
  for (const MockTarget::Step& step : target.steps) EXPECT_EQ(step.size(), 2U);
  EXPECT_NEAR(summary.seconds, 9 * 0.025, 1e-6);
  EXPECT_NEAR(summary.ttft->max, 25, 1e-3);
  EXPECT_NEAR(summary.tpot->p50, 25, 1e-3);
}

TEST(EngineTest, LatencyRunsFromTheScheduledTime) {
  MockTarget target;
  target.step_seconds = 0.1;
  const Summary summary = RunOn(target, Uniform(20, 4, 1, 0.01), {.max_batch = 1});
  EXPECT_NEAR(summary.ttft->max, 1810, 1e-3);
  EXPECT_NEAR(summary.ttft->p50, 910, 1e-3);
  EXPECT_NEAR(summary.send_lag->max, 1710, 1e-3);
  EXPECT_NEAR(*summary.offered_rate, 100, 1e-3);
  EXPECT_NEAR(*summary.sent_rate, 10, 1e-3);
  const std::string text = ReportText({.backend = "mock"}, summary);
  EXPECT_TRUE(absl::StrContains(text, "100.00 offered, 10.00 sent, 10.00 achieved")) << text;
  EXPECT_TRUE(absl::StrContains(text, "1710.00")) << text;
}

TEST(EngineTest, IdleTimeIsSkippedWithoutChangingAFigure) {
  MockTarget target;
  target.step_seconds = 0.1;
  const Summary summary = RunOn(target, Uniform(3, 4, 1, 60), {.longest_idle = 2});
  EXPECT_NEAR(target.clock.Now(), 4.3, 1e-3);
  EXPECT_NEAR(summary.seconds, 120.1, 1e-3);
  EXPECT_NEAR(summary.skipped_seconds, 115.8, 1e-3);
  EXPECT_NEAR(summary.ttft->max, 100, 1e-3);
}

TEST(EngineTest, FailuresAreCountedByStatusAndAddNothing) {
  MockTarget target;
  target.step_seconds = 0.01;
  target.on_admit = [](uint64_t sequence) {
    return sequence < 3 ? absl::UnavailableError("busy") : absl::OkStatus();
  };
  target.on_step = [&](const MockTarget::Step& step) {
    if (step[0].sequence < 8 || step[0].begin == 0) return absl::OkStatus();
    target.clock.Sleep(5);
    return absl::InternalError("fault\n");
  };
  const Summary summary = RunOn(target, Uniform(10, 4, 3), {.concurrency = 1});
  EXPECT_EQ(summary.succeeded, 5);
  EXPECT_EQ(summary.input_tokens, 20);
  EXPECT_EQ(summary.output_tokens, 15);
  EXPECT_NEAR(summary.latency->max, 30, 1e-3);
  EXPECT_TRUE(target.lengths.empty());
  const std::string text = ReportText({.backend = "mock"}, summary);
  const std::string json = ReportJson({.backend = "mock"}, summary);
  for (const char* part :
       {"5 succeeded, 5 failed", "3 UNAVAILABLE, first: busy", "2 INTERNAL, first: fault\\x0a"}) {
    EXPECT_TRUE(absl::StrContains(text, part)) << text;
  }
  for (const char* part : {"\"failed\": 5", "\"UNAVAILABLE\": 3", "\"INTERNAL\": 2"}) {
    EXPECT_TRUE(absl::StrContains(json, part)) << json;
  }

  target.on_admit = [](uint64_t) { return absl::ResourceExhaustedError("full"); };
  const Summary refused = RunOn(target, Uniform(10, 4, 3), {.concurrency = 1});
  EXPECT_EQ(refused.failed, 10);
  EXPECT_FALSE(refused.Verdict().ok());
  EXPECT_FALSE(absl::StrContains(ReportText({.backend = "mock"}, refused), "TTFT"));
  EXPECT_TRUE(absl::StrContains(ReportJson({.backend = "mock"}, refused), "\"ttft_ms\": null"));
}

TEST(EngineTest, ALostConnectionFailsWhatIsLeftWithoutWaitingForIt) {
  MockTarget target;
  target.on_step = [&](const MockTarget::Step& step) {
    return target.health =
               step[0].sequence == 2 ? absl::UnavailableError("gone") : absl::OkStatus();
  };
  const Summary summary = RunOn(target, Uniform(100, 4, 1, 1), {});
  EXPECT_EQ(summary.succeeded, 2);
  EXPECT_EQ(summary.failures.at("UNAVAILABLE").count, 98);
  EXPECT_LT(target.clock.Now(), 3);
}

TEST(EngineTest, AnInterruptedRunReportsWhatHadEnded) {
  MockTarget target;
  std::atomic<bool> interrupted = false;
  target.on_admit = [&](uint64_t sequence) {
    interrupted = sequence == 3;
    return absl::OkStatus();
  };
  const Summary summary =
      RunOn(target, Uniform(10, 4, 3), {.concurrency = 1, .interrupted = &interrupted});
  EXPECT_EQ(summary.succeeded, 3);
  EXPECT_EQ(summary.skipped.count, 7);
  EXPECT_TRUE(absl::IsCancelled(summary.Verdict()));
  EXPECT_TRUE(target.lengths.empty());
}

TEST(ArrivalsTest, PoissonGapsAreExponentialAtTheRateAskedFor) {
  std::vector<Request> requests = Uniform(10001, 1, 1);
  DrawArrivals(50, 7, requests);
  EXPECT_NEAR(requests.back().arrival, 200, 1e-6);
  int longer_than_mean = 0;
  for (size_t index = 1; index < requests.size(); ++index) {
    longer_than_mean += requests[index].arrival - requests[index - 1].arrival > 0.02 ? 1 : 0;
  }
  EXPECT_NEAR(longer_than_mean / 1e4, std::exp(-1), 0.02);
}

Sweep SweepOf(const Objective& objective) {
  MockTarget target;
  target.step_seconds = 0.1;
  std::vector<Request> requests = Uniform(200, 4, 1);
  return RunSweep(objective, [&](double rate) {
    DrawArrivals(rate, 0, requests);
    return RunOn(target, requests, {.max_batch = 1});
  });
}

TEST(SweepTest, BracketsTheHighestRateThatMeetsTheObjective) {
  const Sweep sweep = SweepOf({.ttft = 400});
  ASSERT_TRUE(sweep.Verdict().ok());
  EXPECT_LE(sweep.Shown().ttft->p99, 400);
  const double best = sweep.trials[*sweep.best].rate;
  double lowest_missed = 10;
  for (const Trial& trial : sweep.trials) {
    if (!trial.met) lowest_missed = std::min(lowest_missed, trial.rate);
  }
  EXPECT_GT(lowest_missed, best);
  EXPECT_LE(lowest_missed, 1.05 * best);
}

TEST(SweepTest, StopsAtTheThroughputAndSaysWhenNoRateWillDo) {
  const Sweep loose = SweepOf({.ttft = 1e9});
  EXPECT_NEAR(loose.trials[*loose.best].rate, 10, 1e-3);
  EXPECT_TRUE(absl::IsFailedPrecondition(SweepOf({.ttft = 50}).Verdict()));
}

}  // namespace
}  // namespace quire::load
