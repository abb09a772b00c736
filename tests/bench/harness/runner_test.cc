#include "bench/harness/runner.h"

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <unistd.h>

#include <cmath>
#include <csignal>
#include <set>

#include "bench/harness/isolation.h"
#include "quire/registry.h"

namespace quire {
namespace {

using testing::HasSubstr;

Workload Small(const std::string& fields = R"("page": 16)") {
  return ParseWorkloads(R"([{"name": "small", "heads_q": 4, "heads_kv": 2, "dim_qk": 32,
      "batch": 3, "q_len": [1, 5, 2], "kv_len": [33, 70, 50], )" +
                        fields + "}]")
      .value()
      .at(0);
}

// The reference, with a hook that sees or spoils each call.
class HookedBackend final : public AttentionBackend {
 public:
  std::function<absl::Status(Plan&, AttendArgs)> attend = [](Plan& plan, const AttendArgs& args) {
    return plan.Attend(args, {});
  };
  std::function<void(AttentionConfig&)> prepare = [](AttentionConfig&) {};
  absl::Status support;
  int schedules = 0;

  std::string_view name() const override { return "hooked"; }
  Device& device() const override { return inner_->device(); }
  absl::Status Supports(const AttentionConfig&) const override { return support; }
  absl::StatusOr<size_t> WorkspaceBytes(const AttentionConfig& config,
                                        const BatchLimits& limits) const override {
    return inner_->WorkspaceBytes(config, limits);
  }
  absl::StatusOr<std::unique_ptr<Plan>> Prepare(const AttentionConfig& config,
                                                const BatchLimits& limits, Workspace workspace,
                                                Stream stream) override {
    AttentionConfig changed = config;
    prepare(changed);
    return std::make_unique<HookedPlan>(
        *this, inner_->Prepare(changed, limits, workspace, stream).value());
  }
  absl::Status WriteKv(const WriteKvArgs& args, Stream s) override {
    return inner_->WriteKv(args, s);
  }
  absl::Status CopyPages(const CopyPagesArgs& args, Stream s) override {
    return inner_->CopyPages(args, s);
  }
  absl::Status Merge(const MergeArgs& args, Stream s) override { return inner_->Merge(args, s); }

 private:
  struct HookedPlan final : Plan {
    HookedPlan(HookedBackend& owner, std::unique_ptr<Plan> plan)
        : owner(owner), plan(std::move(plan)) {}
    absl::Status Schedule(const Batch& batch, Stream s) override {
      ++owner.schedules;
      return plan->Schedule(batch, s);
    }
    absl::Status Attend(const AttendArgs& args, Stream) override {
      return owner.attend(*plan, args);
    }
    absl::Status TopKeys(const TopKeysArgs& args, Stream s) override {
      return plan->TopKeys(args, s);
    }
    std::string Describe() const override { return "hooked"; }

    HookedBackend& owner;
    std::unique_ptr<Plan> plan;
  };

  std::unique_ptr<AttentionBackend> inner_ = CreateBackend("reference").value();
};

class RunnerTest : public testing::Test {
 protected:
  bool Passes(const Workload& workload) {
    const CaseResult result = runner_.Run(workload);
    EXPECT_TRUE(result.measured()) << FormatResult(result);
    return result.check.value().ok;
  }

  HookedBackend backend_;
  CaseRunner runner_{backend_, {.check = true, .quick = true, .rounds = 1, .kv_limit = 200}};
};

TEST(EveryBackendTest, PassesTheCheckInEveryForm) {
  for (const std::string& name : BackendNames()) {
    const auto backend = CreateBackend(name);
    if (absl::IsUnavailable(backend.status())) continue;
    CaseRunner runner(*backend.value(), {.check = true, .quick = true, .rounds = 1});
    for (const char* fields : {
             R"("page": 1, "dtype": "fp16")",
             R"("layout": "ragged", "causal": false)",
             R"("layout": "latent", "heads_kv": 1, "dim_qk": 576, "dim_v": 512, "append": true)",
             R"("table": "pointers", "dtype": "fp32", "kv_dtype": "fp16", "append": true)",
             R"("kv_dtype": "fp8", "append": true, "shared_prefix": 32)",
             R"("window": [7, 0], "soft_cap": 2, "sinks": true, "batch_invariant": true)",
             R"("prefix_levels": [{"tokens": 16}, {"tokens": 16, "groups": 2, "but": 1}])",
             R"("window": [20, 0], "shared_prefix": 32, "one_call": true)",
             R"("causal": false, "window": [7, 2], "q_len": [40, 5, 2])",
         }) {
      const CaseResult result = runner.Run(Small(fields));
      EXPECT_TRUE(result.measured() && result.check->ok) << name << fields << FormatResult(result);
    }
  }
}

constexpr char kIndexer[] = R"("layout": "latent", "heads_q": 32, "heads_kv": 1, "dim_qk": 128,
    "kv_format": "index132", "max_entries": 40)";

TEST(EveryBackendTest, PassesTheCheckInEverySparseForm) {
  for (const std::string& name : BackendNames()) {
    const auto backend = CreateBackend(name);
    if (absl::IsUnavailable(backend.status())) continue;
    CaseRunner runner(*backend.value(), {.check = true, .quick = true, .rounds = 1});
    for (const char* fields : {
             R"("key_ranges": true, "window": [20, 0], "q_len": [40, 5, 2])",
             R"("dim_qk": 128, "max_entries": 3, "span": 16)",
             R"("layout": "latent", "heads_kv": 1, "dim_qk": 512, "kv_format": "latent584",
                "max_entries": 40, "sinks": true)",
             kIndexer,
         }) {
      const CaseResult result = runner.Run(Small(fields));
      EXPECT_TRUE(result.measured() && result.check->ok) << name << fields << FormatResult(result);
    }
  }
}

TEST_F(RunnerTest, CatchesAListThatIsCutShort) {
  backend_.prepare = [](AttentionConfig& config) { --config.selection.max_entries; };
  EXPECT_FALSE(Passes(Small(R"("max_entries": 8)")));
}

TEST_F(RunnerTest, CatchesAnIndexerThatDropsAHead) {
  backend_.prepare = [](AttentionConfig& config) { --config.query_heads; };
  EXPECT_FALSE(Passes(Small(kIndexer)));
}

TEST_F(RunnerTest, CatchesAWindowThatIsOffByOne) {
  backend_.prepare = [](AttentionConfig& config) { ++config.window.left; };
  EXPECT_FALSE(Passes(Small(R"("window": [20, 0])")));
}

TEST_F(RunnerTest, CatchesEachIgnoredOption) {
  const std::vector<std::pair<const char*, std::function<void(AttendArgs&)>>> faults = {
      {R"("sinks": true)", [](AttendArgs& args) { args.sinks = nullptr; }},
      {R"("soft_cap": 2)", [](AttendArgs& args) { args.soft_cap = 0; }},
      {R"("append": true)", [](AttendArgs& args) { args.append = {}; }},
      {R"("kv_dtype": "fp8")", [](AttendArgs& args) { args.cache.value_scales = {}; }},
      {R"("table": "pointers")", [](AttendArgs& args) { args.cache.pointer_offset = 0; }},
  };
  for (const auto& [fields, spoil] : faults) {
    backend_.attend = [&spoil](Plan& plan, AttendArgs args) {
      spoil(args);
      return plan.Attend(args, {});
    };
    EXPECT_FALSE(Passes(Small(fields))) << fields;
  }
}

TEST_F(RunnerTest, CatchesAKernelThatWorksOnlyOnce) {
  int calls = 0;
  backend_.attend = [&](Plan& plan, const AttendArgs& args) {
    return calls++ == 0 ? plan.Attend(args, {}) : absl::OkStatus();
  };
  EXPECT_FALSE(Passes(Small()));
}

TEST_F(RunnerTest, RotatesThroughCopiesOfTheCache) {
  std::set<const void*> caches;
  backend_.attend = [&](Plan&, const AttendArgs& args) {
    caches.insert(args.cache.keys.data);
    return absl::OkStatus();
  };
  CaseRunner runner(backend_, {});
  runner.Run(Small(R"("batch": 1, "q_len": 1, "kv_len": 12288)"));  // 3 MiB: 86 reach 256 MiB.
  EXPECT_EQ(caches.size(), 86);
}

TEST_F(RunnerTest, OneCallSchedulesForEveryAttend) {
  int attended = 0;
  backend_.attend = [&](Plan& plan, const AttendArgs& args) {
    ++attended;
    return plan.Attend(args, {});
  };
  EXPECT_TRUE(Passes(Small(R"("one_call": true)")));
  EXPECT_GT(attended, 1);
  EXPECT_EQ(backend_.schedules, attended);
}

TEST(TimingTest, ASpacerRunsBeforeEachCallAndThenAlone) {
  std::string order;
  const auto note = [&](const char* kind) {
    return [&order, kind](int number) {
      order += kind + std::to_string(number);
      return absl::OkStatus();
    };
  };
  const TimingMethod method = {.rounds = 1, .graph_us = 0, .spacer = note("s")};
  ASSERT_TRUE(TimeCalls(*OpenHostDevice(), {}, 2, note("c"), method).ok());
  const std::string spaced = "s0c0s1c1";
  EXPECT_EQ(order, spaced + spaced + "s0s1s0s1" + spaced + spaced);
}

TEST_F(RunnerTest, GoesOnAfterARefusalOrAFailure) {
  backend_.support = absl::UnimplementedError("no such type");
  EXPECT_EQ(runner_.Run(Small()).skipped, "no such type");
  backend_.support = absl::InternalError("broken");
  EXPECT_EQ(runner_.Run(Small()).failed, "broken");
  backend_.support = absl::OkStatus();
  EXPECT_THAT(runner_.Run(Small(R"("q_len": 999999, "kv_len": 999999)")).skipped,
              HasSubstr("too large for this CPU"));
  EXPECT_TRUE(Passes(Small()));
}

TEST_F(RunnerTest, HonoursAMemoryLimitAndCancellation) {
  EXPECT_THAT(CaseRunner(backend_, {.max_bytes = 1 << 20}).Run(Small()).skipped, HasSubstr("MiB"));
  EXPECT_EQ(
      CaseRunner(backend_, {.quick = true, .cancelled = [] { return true; }}).Run(Small()).failed,
      "cancelled");
}

TEST(IsolationTest, ACrashOrAHangFailsOnlyItsOwnCase) {
  std::vector<Workload> cases;
  for (const char* cap : {"0", "1", "0", "2", "0"}) {
    cases.push_back(Small(std::string(R"("soft_cap": )") + cap));
  }
  int openings = 0;
  std::vector<std::string> outcomes;
  const IsolatedRun run = {
      .open_backend =
          [] {
            auto backend = std::make_unique<HookedBackend>();
            backend->attend = [](Plan&, const AttendArgs& args) {
              if (args.soft_cap == 1) std::raise(SIGKILL);
              if (args.soft_cap == 2) pause();
              return absl::OkStatus();
            };
            return backend;
          },
      .options = {.quick = true},
      .timeout = std::chrono::seconds(4),
      .observer = {
          .on_open = [&](const std::string& name,
                         const std::string&) { openings += name == "hooked"; },
          .on_result = [&](const CaseResult& r) { outcomes.push_back(r.kernel + r.failed); }}};
  EXPECT_TRUE(RunIsolated(run, cases).ok());
  EXPECT_EQ(openings, 1);
  EXPECT_THAT(outcomes, testing::ElementsAre("hooked", HasSubstr("crashed"), "hooked",
                                             HasSubstr("still running after 4 s"), "hooked"));
}

TEST(IsolationTest, SaysWhyTheBackendDidNotOpen) {
  const Workload cases[] = {Small()};
  const IsolatedRun run = {.open_backend = [] { return CreateBackend("abacus"); }};
  EXPECT_THAT(std::string(RunIsolated(run, cases).message()), HasSubstr("abacus"));
}

TEST(ResultTest, NamesStayTextAndAWrongCaseHasNoSpeed) {
  const CaseResult fast = {.name = "a\n\"b", .suite = "s", .us = 1, .recorded_peer = {{"p", 4}}};
  const CaseResult even = {.suite = "s", .us = 3, .recorded_peer = {{"p", 3}}};
  const CaseResult wrong = {
      .suite = "s", .us = 1, .check = {{INFINITY, false}}, .recorded_peer = {{"p", 99}}};
  EXPECT_THAT(FormatResult(fast), HasSubstr("a\\x0a\"b"));
  EXPECT_THAT(FormatSummary({fast, even, wrong}), HasSubstr("mean 2.00x, slowest 1.00x, 2 cases"));
  EXPECT_THAT(FormatSummary({fast, even, wrong}), HasSubstr("1 wrong"));
  EXPECT_THAT(BenchJson({}, {fast}), HasSubstr(R"("name": "a\n\"b")"));
  EXPECT_THAT(BenchJson({}, {wrong}), HasSubstr(R"("error": null)"));
}

}  // namespace
}  // namespace quire
