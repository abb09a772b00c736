// Faults that users have met in other attention libraries, with results worked out by hand.

#include <algorithm>
#include <array>
#include <cmath>
#include <utility>

#include "absl/strings/str_cat.h"
#include "backend/conformance/cases.h"

namespace quire::conformance {
namespace {

constexpr Expected kEmptyRow = {.output = 0, .lse = -kInfinity};

float Log(int count) { return std::log(static_cast<float>(count)); }

auto Always(Expected expected) {
  return [expected](int /*sequence*/, int /*token*/, int /*head*/) { return expected; };
}

auto Constant(float value) {
  return [value](auto... /*place*/) { return value; };
}

// One number for each position.
auto Listed(std::vector<float> values) {
  return [values = std::move(values)](int position, auto... /*head*/) { return values[position]; };
}

// How many elements of a literal query and key meet in their product.
float ScoreTerms(const AttentionConfig& config) {
  return static_cast<float>(config.key_dim - (config.latent ? config.value_dim : 0));
}

void AddEmptyRows(CaseList& list, const std::string& suffix, const AttentionConfig& config) {
  Scenario s = {.config = config, .sequences = Uniform(1, {0, 17, 0})};
  s.literal = {.value = Constant(2), .expected = [](int sequence, int /*token*/, int /*head*/) {
                 return sequence == 1 ? Expected{2, Log(17)} : kEmptyRow;
               }};
  list.Add("EmptySequences" + suffix, s);

  s.sequences = {{5, 2}};
  s.literal = {.value = Listed({1, 3}), .expected = [](int /*sequence*/, int token, int /*head*/) {
                 return std::array{kEmptyRow, kEmptyRow, kEmptyRow, Expected{1, 0},
                                   Expected{2, Log(2)}}[token];
               }};
  list.Add("QueriesBeforeTheFirstKey" + suffix, s);

  s.sequences = {{1, 3}};
  s.kv_splits = 8;
  s.literal = {.value = Listed({1, 2, 6}), .expected = Always({3, Log(3)})};
  list.Add("EmptySplits" + suffix, s);
}

void AddWindows(CaseList& list, const std::string& suffix, const AttentionConfig& config) {
  for (const int keys : {8, 9, 1, 64}) {
    Scenario s = {.config = config, .sequences = {{1, 40}, {40, 40}}};
    s.config.window.left = keys - 1;
    s.literal = {.value = [](int position, int /*head*/) { return static_cast<float>(position); },
                 .expected =
                     [keys](int sequence, int token, int /*head*/) {
                       const int last = sequence == 0 ? 39 : token;
                       const int first = std::max(0, last - keys + 1);
                       return Expected{static_cast<float>(first + last) / 2, Log(last - first + 1)};
                     }};
    list.Add(absl::StrCat("WindowOf", keys, suffix), s);
  }
}

void AddSinks(CaseList& list, const std::string& suffix, const AttentionConfig& config) {
  for (const int splits : {1, 2, 16}) {
    Scenario s = {.config = config, .sequences = {{1, 4096}}, .sinks = true, .kv_splits = splits};
    s.literal = {.value = Constant(1), .expected = Always({0.5, Log(8192)}), .sink = Log(4096)};
    list.Add(absl::StrCat("SinkWithSplits", splits, suffix), s);
    s.config.window.left = 3;
    s.literal = {.value = Constant(1), .expected = Always({0.5, Log(8)}), .sink = Log(4)};
    list.Add(absl::StrCat("WindowedSinkWithSplits", splits, suffix), s);
  }
}

void AddScores(CaseList& list, const std::string& suffix, const AttentionConfig& config) {
  const float terms = ScoreTerms(config);
  Scenario s = {.config = config, .sequences = {{2, 2}}, .scale = 100 / terms, .soft_cap = 2};
  s.literal = {.query = 1,
               .key = Constant(-1),
               .value = Listed({1, 100}),
               .expected = [](int /*sequence*/, int token, int /*head*/) {
                 return token == 0 ? Expected{1, -2} : Expected{50.5, Log(2) - 2};
               }};
  list.Add("CapBeforeMask" + suffix, s);

  s = {.config = config, .sequences = {{1, 1}}, .scale = 2000 / terms, .soft_cap = 30};
  s.literal = {.query = 1, .key = Constant(1), .value = Constant(1), .expected = Always({1, 30})};
  list.Add("CapOfHugeScore" + suffix, s);

  s = {.config = config, .sequences = {{1, 8}}};
  s.literal = {.value = Constant(1), .expected = Always({1, 2.0794})};
  list.Add("NaturalLogarithm" + suffix, s);

  for (const float key : {-64.0F, 64.0F}) {
    s = {.config = config, .sequences = {{1, 3}}, .scale = 1};
    s.literal = {.query = 64,
                 .key = Constant(key),
                 .value = Listed({1, 2, 3}),
                 .expected = Always({2, 64 * key * terms})};
    list.Add(absl::StrCat("Huge", key < 0 ? "Negative" : "Positive", "Scores", suffix), s);
  }

  s = {.config = config, .sequences = {{1, 1}}, .scale = 1 / std::sqrt(192.0F)};
  s.literal = {.query = 1,
               .key = Constant(24 / terms),
               .value = Constant(1),
               .expected = Always({1, 1.7321})};
  list.Add("CallersScale" + suffix, s);
}

// The product of a score and log2(e) is rounded by far more than exp's range here.
void AddHugeEqualScores(CaseList& list, const std::string& suffix, const AttentionConfig& config) {
  const auto add = [&](const char* name, DType kv_type, float query, float key) {
    Scenario s = {.config = config, .sequences = {{1, 700}, {3, 7}}, .scale = 7.3F};
    s.config.kv_type = kv_type;
    s.config.causal = false;
    s.literal = {
        .query = query,
        .key = Constant(key),
        .value = [](int position, int /*head*/) { return static_cast<float>(position % 7); },
        .expected = Always({3, 7.3F * query * key * ScoreTerms(config)})};
    list.Add(absl::StrCat("HugeEqualScores", name, suffix), s);
  };
  const float largest = config.query_type == DType::kFloat16 ? 0x1.ccp15F : 0x1.04p40F;
  add("", config.kv_type, 0x1.ccp15F, 0x1.ccp15F);
  add("BelowZero", config.kv_type, largest, -largest);
  add("OverFp8", DType::kFloat8E4M3, largest, 448);
  if (config.query_type == DType::kBFloat16) add("Of1e27", config.kv_type, largest, largest);
}

void AddFp8Scales(CaseList& list, const std::string& suffix, const AttentionConfig& config) {
  for (const int splits : {1, 2}) {
    Scenario s = {.config = config, .sequences = {{1, 2}}, .scale = 1, .kv_splits = splits};
    s.config.kv_type = DType::kFloat8E4M3;
    s.literal = {.query = 1,
                 .key = Listed({0, 4 / ScoreTerms(config)}),
                 .value = Listed({0, config.latent ? 4.0F : 2.0F}),  // One scale serves both roles.
                 .expected = Always({0.7311, 1.3133}),
                 .key_scale = 0.25,
                 .value_scale = 0.5};
    list.Add(absl::StrCat("Fp8ScalesWithSplits", splits, suffix), s);
  }
}

void AddHeadsAndSequences(CaseList& list) {
  const std::vector<std::pair<int, int>> heads = {{24, 8}, {40, 8}, {24, 4},
                                                  {28, 4}, {64, 4}, {71, 1}};
  for (const auto& [query_heads, kv_heads] : heads) {
    Scenario s = {.config = Gqa(query_heads, kv_heads, 64), .sequences = {{1, 17}, {17, 17}}};
    s.literal = {.value = [](int /*position*/, int head) { return static_cast<float>(head); },
                 .expected =
                     [group = query_heads / kv_heads](int sequence, int token, int head) {
                       const int kv_head = head / group;
                       return Expected{static_cast<float>(kv_head),
                                       Log(sequence == 0 ? 17 : token + 1)};
                     }};
    list.Add(absl::StrCat("Heads", query_heads, "Over", kv_heads), s);
  }
  list.Add("UnevenGroups", {Gqa(8, 4, 64)}, [](Harness& harness, const Scenario& /*s*/) {
    return ExpectRefusal(harness.backend().Supports(Gqa(10, 4, 64)), "kv_heads");
  });

  Scenario s = {.config = Gqa(1, 1, 64)};
  s.sequences.assign(65'537, {.q_len = 1, .kv_len = 1, .prefix_len = 16});
  s.literal = {.value = Constant(2), .expected = Always({2, 0})};
  list.Add("MoreSequencesThanAGridAxis", s);
}

}  // namespace

void AddLiteralCases(CaseList& list) {
  // A single query token has 4, 32 and 160 rows here, so each case meets each kernel.
  std::vector<std::pair<std::string, AttentionConfig>> shapes = {
      {"_FewRows", Gqa(8, 2, 128)},
      {"_SomeRows", Gqa(32, 1, 64)},
      {"_ManyRows", Gqa(160, 1, 128, DType::kBFloat16)},
      {"_Latent", Latent(16)},
      {"_WideLatent", Latent(128, DType::kFloat16)}};
  for (auto& [suffix, config] : shapes) {
    config.page_size = 16;
    for (const auto add :
         {AddEmptyRows, AddWindows, AddSinks, AddScores, AddHugeEqualScores, AddFp8Scales}) {
      add(list, suffix, config);
    }
  }
  AddHeadsAndSequences(list);
}

}  // namespace quire::conformance
