// The indexer. Every name starts with "TopKeys", and every token of every case is judged.

#include <algorithm>
#include <set>
#include <utility>

#include "absl/strings/str_cat.h"
#include "backend/conformance/cases.h"
#include "backend/conformance/index_trial.h"
#include "util/status_macros.h"

namespace quire::conformance {
namespace {

std::vector<Sequence> Mixed() {
  return {{1, 900}, {40, 40}, {0, 20}, {4, 131}, {5, 2}, {21, 500}, {1, 0}};
}

void AddHeads(CaseList& list) {
  for (const int heads : {1, 4, 16, 24, 32, 64}) {
    for (const IndexScores scores : {IndexScores::kExact, IndexScores::kRandom}) {
      const std::string name =
          absl::StrCat("TopKeysHeads", heads, scores == IndexScores::kExact ? "" : "Random");
      list.Add(name + "Decode", {.config = Indexer(heads, 512),
                                 .sequences = Uniform(1, {6000, 513, 512, 0, 1, 1500}),
                                 .index_scores = scores});
      list.Add(name + "Mixed",
               {.config = Indexer(heads, 70), .sequences = Mixed(), .index_scores = scores});
    }
  }
}

// Contexts on both sides of k, and a prompt that passes it.
void AddCounts(CaseList& list) {
  for (const int k : {1, 2, 31, 32, 100, 513, 1024, 2047, 2048, 4096}) {
    list.Add(absl::StrCat("TopKeysOf", k),
             {Indexer(16, k), {{1, k - 1}, {1, k}, {1, k + 1}, {1, (3 * k) + 77}, {9, k + 4}}});
  }
}

void AddScores(CaseList& list) {
  for (const auto& [name, scores] :
       std::vector<std::pair<const char*, IndexScores>>{{"Exact", IndexScores::kExact},
                                                        {"NegativeWeights", IndexScores::kNegative},
                                                        {"Random", IndexScores::kRandom},
                                                        {"Equal", IndexScores::kEqual},
                                                        {"Zero", IndexScores::kZero},
                                                        {"ThreeLevels", IndexScores::kThreeLevels},
                                                        {"Ascending", IndexScores::kAscending},
                                                        {"Descending", IndexScores::kDescending},
                                                        {"Sawtooth", IndexScores::kSawtooth},
                                                        {"Close", IndexScores::kClose},
                                                        {"FarApart", IndexScores::kFarApart},
                                                        {"NotFinite", IndexScores::kNotFinite}}) {
    const auto add = [&, name = name, scores = scores](const char* batch,
                                                       const AttentionConfig& config,
                                                       const std::vector<Sequence>& sequences) {
      list.Add(absl::StrCat("TopKeys", name, batch),
               {.config = config, .sequences = sequences, .index_scores = scores});
    };
    add("Short", Indexer(4, 50), {{1, 300}, {6, 70}, {2, 51}});
    add("OneLong", Indexer(32, 2048), Uniform(1, {70'001}));
    add("Decodes", Indexer(16, 2048), Uniform(1, {2300, 33'000, 4000, 9000, 5000}));
    add("Prefill", Indexer(16, 512), {{70, 9000}, {130, 600}});
  }
}

void AddSizes(CaseList& list) {
  std::vector<int> lengths;
  for (int length = 0; length <= 260; ++length) lengths.push_back(length);
  list.Add("TopKeysEveryLength", {Indexer(16, 20), Uniform(1, lengths)});
  list.Add("TopKeysDecodes150", {Indexer(64, 256), Crowd(150, 1, 1500)});
  list.Add("TopKeysDrafts70", {Indexer(32, 256), Crowd(70, 4, 1500)});
  list.Add("TopKeysPrompts60", {Indexer(16, 32), Crowd(60, 70, 60)});
  list.Add("TopKeysPrompt", {Indexer(32, 128), {{700, 700}}});
  list.Add("TopKeysPromptPastK", {Indexer(64, 2048), {{300, 2200}}});
  list.Add("TopKeysChunkOverLongContext", {Indexer(64, 2048), {{66, 66'000}}});
  list.Add("TopKeysLongDrafts", {Indexer(64, 2048), {{2, 65'537}, {3, 20'000}}});
  std::vector<Sequence> skewed = Crowd(40, 1, 60);
  skewed[17].kv_len = 40'000;
  list.Add("TopKeysOneLongAmongShort", {Indexer(32, 1024), skewed});
  list.Add("TopKeysWithoutKeys", {Indexer(16, 64), {{1, 0}, {30, 0}}});
  list.Add("TopKeysWithoutQueries",
           {.config = Indexer(16, 64), .sequences = {{0, 50}, {0, 0}}, .capacity = {.tokens = 4}});
  list.Add("TopKeysBeyond4GiB",
           {.config = Indexer(16, 64), .sequences = Mixed(), .distant_pages = true});
}

std::vector<NamedScenario> Bases() {
  return {{"Decode", {Indexer(32, 100), Uniform(1, {3000, 1, 101, 0, 700})}},
          {"Mixed", {Indexer(16, 33), Mixed()}}};
}

void AddLimits(CaseList& list) {
  for (auto [name, scenario] : std::vector<NamedScenario>{
           {"Decode", {Indexer(32, 1024), Uniform(1, {40'000, 100, 5000})}},
           {"Prefill", {Indexer(16, 300), {{40, 9000}, {1, 12'000}, {20, 20}}}}}) {
    for (const int max_kv_len : {0, 3000}) {
      scenario.limits = {scenario.size(), static_cast<int>(TokenRows(scenario).count),
                         scenario.LongestQuery(), max_kv_len};
      scenario.index_scores = max_kv_len == 0 ? IndexScores::kExact : IndexScores::kThreeLevels;
      list.Add(absl::StrCat("TopKeys", name, "BeyondALimitOf", max_kv_len), scenario);
    }
    LoosenLimits(scenario, scenario.LongestQuery());
    list.Add("TopKeys" + name + "LooseLimits", scenario);
    LoosenLimits(scenario, 2048);
    list.Add("TopKeys" + name + "LooseQueryLimit", scenario);
  }
}

void AddOptions(CaseList& list) {
  // The rest only change what Attend computes, or are tried on it alone.
  const std::set<std::string> wanted = {"NonCausal",       "Window",
                                        "TwoSidedWindow",  "LeftPadding",
                                        "Invariant",       "Csr",
                                        "Pointers",        "CsrWithoutLengths",
                                        "IndirectRows",    "Int64",
                                        "TableOfSlots",    "TableOfSingleSlots",
                                        "LengthOffset",    "InterleavedCache",
                                        "SlicedRows",      "HeadMajorRows",
                                        "SequenceStrides", "NoQueryOffsets",
                                        "QueryLengths",    "QueryOffsetsAndLengths",
                                        "PaddingTokens",   "PagesOf1",
                                        "PagesOf16",       "PagesOf48",
                                        "PagesOf256",      "Splits1",
                                        "Splits7"};
  std::vector<Option> options = {{"PagesOf2", [](Scenario& s) { s.config.page_size = 2; }}};
  for (const Option& option : Options()) {
    if (!wanted.contains(option.name)) continue;
    options.push_back({option.name, [option](Scenario& s) {
                         option.apply(s);
                         s.append = false;
                       }});
  }
  for (const auto& [name, ranges] : std::vector<std::pair<const char*, Ranges>>{
           {"Compressed", {RangeRule::kCompressed, 4}},
           {"Documents", {RangeRule::kCausalDocuments, 250}},
           {"Sweep", {RangeRule::kSweep, 300}},
           {"Extremes", {RangeRule::kExtremes}}}) {
    options.push_back(
        {absl::StrCat("Ranges", name), [ranges = ranges](Scenario& s) { s.ranges = ranges; }});
  }
  AddOptionsInTurn(list, "TopKeys", Bases(), options, 2);
}

// Scores that are rounded decide each sequence alone, under loose limits and token by token.
absl::Status CheckIndependence(Harness& harness, Scenario scenario) {
  for (int s = 0; s < scenario.size(); ++s) scenario.sequences[s].identity = s;
  QUIRE_ASSIGN_OR_RETURN(const IndexResults together, RunTopKeys(harness, scenario));
  const int64_t k = scenario.config.selection.max_entries;
  for (int s = 0; s < scenario.size(); ++s) {
    Scenario other = scenario;
    const Sequence whole = scenario.sequences[s];
    other.sequences = {whole};
    LoosenLimits(other, 2048);
    QUIRE_ASSIGN_OR_RETURN(const IndexResults alone, RunTopKeys(harness, other));
    if (alone[0] != together[s])
      return Failure("%s\nsequence %d differs alone", scenario.ToString(), s);

    other = scenario;
    other.sequences.clear();
    for (int token = 0; token < whole.q_len; token += 3) {
      other.sequences.push_back(
          {.kv_len = whole.kv_len - whole.q_len + token + 1, .identity = s, .first_token = token});
    }
    QUIRE_ASSIGN_OR_RETURN(const IndexResults decodes, RunTopKeys(harness, other));
    for (int i = 0; i < other.size(); ++i) {
      const int token = other.sequences[i].first_token;
      if (std::equal(decodes[i].begin(), decodes[i].end(), together[s].begin() + (token * k)))
        continue;
      return Failure("%s\ntoken %d of sequence %d differs as a decode", scenario.ToString(), token,
                     s);
    }
  }
  return absl::OkStatus();
}

absl::Status CheckScratch(Harness& harness, const Scenario& scenario) {
  constexpr size_t kMostBytes = size_t{256} << 20;
  QUIRE_ASSIGN_OR_RETURN(const size_t bytes, harness.backend().WorkspaceBytes(
                                                 scenario.config, {1, 4096, 4096, 128 * 1024}));
  if (bytes < kMostBytes) return absl::OkStatus();
  return Failure("4,096 queries over 128K keys take %d bytes of workspace; want under %d", bytes,
                 kMostBytes);
}

}  // namespace

void AddTopKeysCases(CaseList& list) {
  list.Add("TopKeysSmokeDecode", {Indexer(32, 64), Uniform(1, {700, 3})});
  list.Add("TopKeysSmokeMixed", {Indexer(16, 20), {{1, 150}, {5, 70}, {35, 140}}});
  for (const auto add : {AddHeads, AddCounts, AddScores, AddSizes, AddLimits, AddOptions})
    add(list);
  list.Add("TopKeysDoNotDependOnTheBatch",
           {.config = Indexer(64, 1024),
            .sequences = {{1, 9000}, {40, 2500}, {3, 4000}},
            .index_scores = IndexScores::kRandom},
           CheckIndependence);
  list.Add("TopKeysNeedLittleScratch", {Indexer(64, 2048)}, CheckScratch);
}

}  // namespace quire::conformance
