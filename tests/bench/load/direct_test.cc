// The whole loop over a real cache and backend, and proof that its check can fail.

#include <gtest/gtest.h>

#include <memory>
#include <string>
#include <utility>

#include "bench/load/direct_target.h"
#include "bench/load/runner.h"
#include "bench/load/synthetic.h"
#include "quire/registry.h"

namespace quire::load {
namespace {

struct Case {
  const char* name;
  const char* model;
  ModelOptions options = {};
};

constexpr int32_t kBudget = 96;

absl::StatusOr<std::unique_ptr<Target>> Open(const char* backend_name, const Case& spec,
                                             int32_t pages) {
  absl::StatusOr<std::unique_ptr<AttentionBackend>> backend = CreateBackend(backend_name);
  if (!backend.ok()) return backend.status();
  const ModelShape shape = *LoadModel(spec.model, spec.options);
  CacheOptions cache = {.max_sequences = 16,
                        .max_sequence_length = 1024,
                        .max_step_tokens = 256,
                        .share_prefixes = true};
  for (const ModelGroup& group : shape.groups) {
    cache.groups.push_back({group.config, group.layers, pages, group.chunk});
  }
  return OpenDirectTarget(*std::move(backend), shape, cache);
}

std::vector<Request> Sharing() {
  return SyntheticRequests(
      {.requests = 12, .input = {50, 150}, .output = {20, 60}, .shared_prefix = 40});
}

Summary RunOn(Target& target, const std::vector<Request>& requests, RunOptions options,
              int32_t clients = 1) {
  Clock clock;
  options.engine.token_budget = kBudget;
  return Runner::Create(target, clients, kBudget, clock)->Run(requests, options);
}

class ModelsTest : public testing::TestWithParam<std::tuple<const char*, Case>> {};

TEST_P(ModelsTest, RowsAreRightThroughHitsAndPreemptions) {
  const auto [backend, spec] = GetParam();
  const auto target = Open(backend, spec, 20);
  if (absl::IsUnavailable(target.status())) GTEST_SKIP() << target.status().message();
  ASSERT_TRUE(target.ok()) << target.status();
  const Summary summary = RunOn(**target, Sharing(), {.engine = {.concurrency = 6, .check = true}});
  EXPECT_TRUE(summary.Verdict().ok()) << summary.Verdict() << summary.wrong_rows.example;
  EXPECT_EQ(summary.succeeded, 12);
  EXPECT_GT(summary.checked_rows, 48);
  EXPECT_GT(summary.cached_tokens, 0);
  EXPECT_GT(summary.preemptions, 0);
}

INSTANTIATE_TEST_SUITE_P(
    Shapes, ModelsTest,
    testing::Combine(testing::Values("cpu", "cuda"),
                     testing::Values(Case{"Gqa", "tiny"},
                                     Case{"Fp16", "tiny", {.query_type = DType::kFloat16}},
                                     Case{"Fp8", "tiny", {.kv_type = DType::kFloat8E4M3}},
                                     Case{"WindowAndSinks", "tiny-hybrid"},
                                     Case{"LayersWithoutAttention", "tiny-linear"},
                                     Case{"BorrowedKeys", "tiny-shared"}, Case{"Mla", "tiny-mla"})),
    [](const auto& info) {
      return std::string(std::get<0>(info.param)) + std::get<1>(info.param).name;
    });

TEST(DirectTest, SeveralClientsShareATightCache) {
  const auto target = *Open("cpu", {"", "tiny"}, 16);
  const Summary summary =
      RunOn(*target, Sharing(), {.engine = {.concurrency = 6, .check = true}}, /*clients=*/3);
  EXPECT_TRUE(summary.Verdict().ok()) << summary.Verdict() << summary.wrong_rows.example;
  EXPECT_EQ(summary.succeeded, 12);
  EXPECT_LE(*summary.peak_pages, 16);
}

TEST(DirectTest, ARunStartsColdUnlessItsSaltSaysOtherwise) {
  const auto target = *Open("cpu", {"", "tiny"}, 1024);
  const std::vector<Request> requests =
      SyntheticRequests({.requests = 8, .input = {256, 256}, .output = {2, 2}});
  const auto cached = [&](const char* salt) {
    const Summary summary =
        RunOn(*target, requests, {.engine = {.check = true, .salt = salt}, .warmup = 8});
    EXPECT_TRUE(summary.Verdict().ok()) << summary.Verdict();
    EXPECT_EQ(summary.input_tokens, 8 * 256);
    return summary.cached_tokens;
  };
  EXPECT_EQ(cached(""), 0);
  EXPECT_EQ(cached(""), 0);
  EXPECT_EQ(cached("warm"), 0);
  EXPECT_EQ(cached("warm"), 8 * 240);
}

// Names every first page alike, so that the cache hands one request the page of another.
class ConfusedConnection final : public Connection {
 public:
  explicit ConfusedConnection(std::unique_ptr<Connection> inner) : inner_(std::move(inner)) {}

  absl::StatusOr<int32_t> Admit(uint64_t sequence, absl::Span<const TokenId> prompt,
                                std::string_view salt) override {
    return inner_->Admit(sequence, Confuse(prompt), salt);
  }
  absl::Status BeginStep(absl::Span<const Chunk> chunks) override {
    Chunk chunk = chunks[0];
    const std::vector<TokenId> tokens = Confuse(chunk.tokens, chunk.begin);
    chunk.tokens = tokens;
    return inner_->BeginStep({chunk});
  }
  absl::Status FinishStep(absl::Span<const Chunk> chunks, absl::Span<Sample> samples) override {
    return inner_->FinishStep(chunks, samples);
  }
  void Free(uint64_t sequence) override { inner_->Free(sequence); }
  absl::Status Flush() override { return inner_->Flush(); }
  absl::Status health() const override { return inner_->health(); }

 private:
  static std::vector<TokenId> Confuse(absl::Span<const TokenId> tokens, int32_t begin = 0) {
    std::vector<TokenId> confused(tokens.begin(), tokens.end());
    for (int32_t at = begin; at < 16; ++at) confused.at(at - begin) = 0;
    return confused;
  }

  std::unique_ptr<Connection> inner_;
};

class ConfusedTarget final : public Target {
 public:
  const StandInModel& model() const override { return inner_->model(); }
  const TargetInfo& info() const override { return inner_->info(); }
  absl::StatusOr<std::unique_ptr<Connection>> Connect(int32_t step_tokens) override {
    return std::make_unique<ConfusedConnection>(*inner_->Connect(step_tokens));
  }
  absl::StatusOr<CacheTotals> Totals() override { return inner_->Totals(); }

 private:
  std::unique_ptr<Target> inner_ = *Open("cpu", {"", "tiny"}, 256);
};

TEST(DirectTest, TheCheckCatchesAHitOnOneWrongPage) {
  ConfusedTarget target;
  const Summary summary =
      RunOn(target, SyntheticRequests({.requests = 2, .input = {1000, 1000}, .output = {2, 2}}),
            {.engine = {.concurrency = 1, .check = true}});
  EXPECT_EQ(summary.cached_tokens, 16);
  EXPECT_GT(summary.wrong_rows.count, summary.checked_rows / 4);
  EXPECT_TRUE(summary.wrong_rows.example.starts_with("request 2, position 16"))
      << summary.wrong_rows.example;
  EXPECT_FALSE(summary.Verdict().ok());
}

}  // namespace
}  // namespace quire::load
