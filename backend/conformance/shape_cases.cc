// Sizes: rows, heads, dimensions, types, lengths and numbers of sequences.

#include <algorithm>
#include <utility>

#include "absl/strings/str_cat.h"
#include "backend/conformance/cases.h"
#include "quire/dtype.h"

namespace quire::conformance {
namespace {

constexpr DType kFp16 = DType::kFloat16;
constexpr DType kBf16 = DType::kBFloat16;
constexpr DType kFp32 = DType::kFloat32;
constexpr DType kFp8 = DType::kFloat8E4M3;

// Both sides of every tile's edge, each alone in its plan so that the limits choose for it.
void AddRows(CaseList& list) {
  for (const int rows : {1,  2,  7,  8,   9,   15,  16,  17,  31,  32,  33,  48,
                         63, 64, 65, 127, 128, 129, 191, 192, 193, 256, 257, 385}) {
    list.Add(absl::StrCat("Rows", rows),
             {Gqa(2, 2, 128), Uniform(rows, {rows, rows + 1, rows + 255})});
  }
  for (const int group : {1, 2, 3, 4, 5, 6, 7, 8, 12, 16, 17, 32, 48, 64, 71, 128, 130}) {
    const AttentionConfig config = Gqa(group * 2, 2, 128, group % 2 == 0 ? kBf16 : kFp16);
    list.Add(absl::StrCat("Group", group, "Decode"), {config, Uniform(1, {700, 33, 128})});
    list.Add(absl::StrCat("Group", group, "Mixed"),
             {config, {{2, 200}, {1, 77}, {5, 64}, {(300 / group) + 2, 310}}});
  }
}

// A decode alone, and beside drafts and a prompt.
void AddDecodeAndMixed(CaseList& list, const std::string& name, const AttentionConfig& config) {
  list.Add(name + "Decode", {config, Uniform(1, {900, 31, 130})});
  list.Add(name + "Mixed", {config, {{1, 500}, {3, 90}, {6, 150}, {13, 13}, {75, 270}}});
}

void AddDimsAndTypes(CaseList& list) {
  const std::vector<std::pair<int, int>> dims = {
      {8, 8},     {16, 16},   {32, 32},   {40, 40},   {64, 64},   {72, 72},
      {80, 80},   {96, 96},   {112, 112}, {128, 128}, {136, 136}, {160, 160},
      {192, 192}, {248, 248}, {256, 256}, {192, 128}, {64, 128},  {256, 72}};
  for (const auto& [key_dim, value_dim] : dims) {
    AttentionConfig config = Gqa(8, 2, key_dim);
    config.value_dim = value_dim;
    const std::string name = absl::StrCat("Dim", key_dim, "x", value_dim);
    AddDecodeAndMixed(list, name + "fp16", config);
    config.query_type = config.kv_type = kBf16;
    AddDecodeAndMixed(list, name + "bf16", config);
    config.query_type = key_dim % 16 == 0 ? kBf16 : kFp16;
    config.kv_type = kFp8;
    AddDecodeAndMixed(list, name + "fp8", config);
  }
  for (const int dim : {40, 64, 128, 256}) {
    AttentionConfig config = Gqa(8, 2, dim);
    config.query_type = kFp32;
    AddDecodeAndMixed(list, absl::StrCat("Dim", dim, "fp32Overfp16"), config);
  }
  for (const DType query_type : {kFp16, kBf16, kFp32}) {
    for (const DType kv_type : {kFp16, kBf16, kFp32, kFp8}) {
      AttentionConfig config = Gqa(4, 1, 128, query_type);
      config.kv_type = kv_type;
      list.Add(absl::StrCat("Types", DTypeName(query_type), "Over", DTypeName(kv_type)),
               {.config = config, .sequences = {{1, 300}, {5, 40}, {40, 140}}, .append = true});
    }
  }
}

void AddLengths(CaseList& list) {
  std::vector<int> lengths;
  for (int length = 0; length <= 260; ++length) lengths.push_back(length);
  list.Add("EveryLengthDecode", {Gqa(2, 1, 64), Uniform(1, lengths)});
  list.Add("EveryLengthDraft", {Gqa(8, 1, 128), Uniform(4, lengths)});
  list.Add("EveryLengthChunk", {Gqa(4, 1, 128), Uniform(20, lengths)});
  list.Add("EveryLengthLatent", {Latent(16, kFp16), Uniform(1, lengths)});
  list.Add("EveryLengthWideLatent", {Latent(64, kFp16), Uniform(1, lengths)});

  for (auto [name, scenario] : Workloads()) {
    const int q_len = scenario.LongestQuery();
    scenario.sequences = Uniform(q_len, {0, 0});
    list.Add(name + "WithoutKeys", scenario);
    scenario.sequences = {{0, 50}, {0, 0}};
    scenario.capacity.tokens = q_len;
    list.Add(name + "WithoutQueries", scenario);
    scenario.sequences = {{q_len + 1, 1}, {q_len, q_len / 2}, {q_len, q_len - 1}};
    scenario.append = true;
    list.Add(name + "MoreQueriesThanKeys", scenario);
  }
}

void AddBatchSizes(CaseList& list) {
  for (const int kv_len : {1, 100, 4096, 33'000}) {
    list.Add(absl::StrCat("OneSequenceOf", kv_len), {Gqa(16, 4, 128), Uniform(1, {kv_len})});
    list.Add(absl::StrCat("OneDraftOf", kv_len), {Gqa(8, 1, 128), Uniform(4, {kv_len})});
    list.Add(absl::StrCat("OneLatentOf", kv_len), {Latent(16), Uniform(1, {kv_len})});
    list.Add(absl::StrCat("OneWideLatentOf", kv_len), {Latent(128), Uniform(1, {kv_len})});
  }
  for (const int count : {33, 133, 300, 1100}) {
    const int context = 60'000 / count;
    list.Add(absl::StrCat("Decodes", count), {Gqa(16, 4, 128, kBf16), Crowd(count, 1, context)});
    list.Add(absl::StrCat("Drafts", count), {Gqa(16, 2, 64), Crowd(count, 8, context)});
    list.Add(absl::StrCat("LatentDecodes", count), {Latent(16), Crowd(count, 1, context)});
  }
  list.Add("Prompts200", {Gqa(8, 2, 128, kBf16), Crowd(200, 90, 30)});
  list.Add("WideLatentDrafts150", {Latent(128), Crowd(150, 2, 400)});
  list.Add("ManyKvHeads", {Gqa(40, 40, 128), {{1, 700}, {1, 90}, {20, 100}}});

  std::vector<Sequence> skewed = Crowd(90, 1, 60);
  skewed[41].kv_len = 40'000;
  list.Add("OneLongAmongShort", {Gqa(8, 2, 128), skewed});
  list.Add("OneLongAmongShortLatent", {Latent(64), skewed});

  std::vector<Sequence> step = Crowd(150, 1, 600);
  for (int i = 0; i < 150; i += 7) step[i] = {2 + (i % 11), 20 + (i * 9)};
  step[30] = {700, 700};
  step[31] = {0, 0};
  step[149] = {333, 3000};
  list.Add("EngineStep", {.config = Gqa(16, 4, 128, kBf16), .sequences = step, .append = true});
}

void AddLongPrompts(CaseList& list) {
  for (const int dim : {64, 128, 192, 256}) {
    AttentionConfig config = Gqa(4, dim == 192 ? 4 : 2, dim, dim == 64 ? kFp16 : kBf16);
    if (dim == 192) config.value_dim = 128;
    const std::vector<Sequence> prompts = {{2500, 2500}, {1, 1}, {1024, 1024}, {777, 3000}};
    list.Add(absl::StrCat("LongPagedPrefillDim", dim), {config, prompts});
    config.table_form = PageTableForm::kRagged;
    list.Add(absl::StrCat("LongRaggedPrefillDim", dim),
             {.config = config, .sequences = prompts, .omit_kv_lens = true});
    config.causal = false;
    list.Add(absl::StrCat("LongUnmaskedPrefillDim", dim), {config, {{1100, 1300}, {300, 129}}});
  }
  list.Add("MorePrefillTilesThanProcessors", {Gqa(32, 8, 128, kBf16), Uniform(700, {700, 900})});
  list.Add("ChunkOverLongContext", {Gqa(8, 2, 128), {{130, 40'000}}});
  AttentionConfig windowed = Gqa(4, 1, 128);
  windowed.window.left = 1023;
  list.Add("LongWindowedPrefill", {windowed, {{3000, 5000}, {1, 9000}, {6, 7000}}});
  // The largest tiles, which a card with little shared memory must still find room for.
  list.Add("PrefillDim256", {Gqa(2, 2, 256, kBf16), {{256, 256}}});
  list.Add("LatentDecode", {Latent(128), Uniform(1, {256})});
}

void AddLatent(CaseList& list) {
  for (const int heads : {1, 3, 8, 16, 20, 32, 63, 64, 96, 128}) {
    for (const int q_len : {1, 2, 4}) {
      list.Add(absl::StrCat("Latent", heads, "Heads", q_len, "Tokens"),
               {.config = Latent(heads, q_len == 2 ? kFp16 : kBf16),
                .sequences = Uniform(q_len, {1000, 64, 4, 193}),
                .separate_rope = (heads + q_len) % 2 == 0});
    }
  }
  list.Add("LatentLongQueries", {Latent(16), {{300, 300}, {1, 2000}, {150, 1200}}});
  list.Add("WideLatentLongQueries", {Latent(128), {{40, 500}, {1, 100}}});
  AttentionConfig small = Latent(4);
  small.key_dim = 48;
  small.value_dim = 32;
  list.Add("LatentOfOtherWidth", {small, {{1, 100}, {30, 60}}});
}

// A backend may read pages that several sequences share only once.
void AddSharedPrefixes(CaseList& list) {
  const std::vector<std::pair<const char*, int (*)(int)>> patterns = {
      {"All", [](int /*s*/) { return 1; }},
      {"Some", [](int s) { return s % 3 == 0 ? 0 : 1; }},
      {"TwoRuns", [](int s) { return s < 11 ? 1 : 2; }},
      {"Alternating", [](int s) { return 1 + (s % 2); }},
  };
  for (const auto& [pattern, prefix_of] : patterns) {
    Scenario s = {.config = Gqa(8, 2, 128), .sequences = Crowd(24, 1, 150)};
    for (int i = 0; i < s.size(); ++i) {
      s.sequences[i].prefix = prefix_of(i);
      s.sequences[i].prefix_len = prefix_of(i) == 0 ? 0 : 1000 + (1048 * prefix_of(i));
      s.sequences[i].kv_len += s.sequences[i].prefix_len;
    }
    const std::string name = absl::StrCat("SharedPrefix", pattern);
    list.Add(name, s);
    Scenario latent = s;
    latent.config = Latent(16);
    list.Add(name + "Latent", latent);
    s.append = s.sinks = true;
    s.config.kv_type = kFp8;
    list.Add(name + "Fp8AppendSinks", s);
    s.config.kv_type = kFp16;
    s.config.window.left = 1500;
    s.alibi = Sharing::kSeparate;
    list.Add(name + "WindowAlibi", s);
  }

  // Forks of one another: some end inside the prefix, and some have queries that lie within it.
  Scenario s = {.config = Gqa(8, 2, 64),
                .sequences = {{1, 2100}, {1, 2048}, {4, 2050}, {1, 1000}, {90, 2300}, {0, 2100}}};
  for (Sequence& sequence : s.sequences) sequence.prefix_len = 2048;
  list.Add("SharedPrefixOfUnevenSequences", s);
  s.sequences = Crowd(200, 2, 40);
  for (int i = 0; i < s.size(); ++i) {
    s.sequences[i].prefix_len = 1024 - (16 * (i % 4));
    s.sequences[i].kv_len += 1024;
  }
  list.Add("SharedPrefixOfHundreds", s);
}

// Every sequence reads the cache as it is after all of the call's appends.
void AddReadsOfAppends(CaseList& list) {
  for (auto [name, scenario] : std::vector<NamedScenario>{
           {"Decode", {Gqa(8, 2, 128), Uniform(1, {12, 9, 16, 10, 70, 11, 64, 15})}},
           {"Latent", {Latent(16), Uniform(1, {130, 9, 10, 64, 65, 129})}},
           {"Mixed", {Gqa(4, 1, 64), {{1, 200}, {128, 128}, {4, 132}, {60, 260}}}},
           {"LongDecode", {Gqa(4, 1, 128), Uniform(1, {2100, 2048, 2047, 1000, 2200})}}}) {
    for (Sequence& sequence : scenario.sequences) sequence.prefix_len = 4096;
    scenario.append = true;
    list.Add(name + "ReadsWhatOthersAppend", scenario);
  }
}

void AddLargest(CaseList& list) {
  constexpr int kMillion = 1 << 20;
  list.Add("MillionTokenDecode", {Gqa(8, 1, 64, kBf16), Uniform(1, {kMillion + 3, 5})});
  list.Add("QuarterMillionTokenLatent", {Latent(16), Uniform(1, {kMillion / 4})});
  for (auto [name, scenario] : Workloads()) {
    scenario.distant_pages = scenario.append = true;
    if (name == "Draft") scenario.config.kv_type = kFp8;
    list.Add(name + "Beyond4GiB", scenario);
  }
}

}  // namespace

void AddShapeCases(CaseList& list) {
  for (const auto add : {AddRows, AddDimsAndTypes, AddLengths, AddBatchSizes, AddLongPrompts,
                         AddLatent, AddSharedPrefixes, AddReadsOfAppends, AddLargest}) {
    add(list);
  }
}

}  // namespace quire::conformance
