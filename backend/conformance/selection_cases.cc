// Attention over lists of keys. Every name starts with "Selection".

#include <array>
#include <utility>

#include "absl/strings/str_cat.h"
#include "backend/conformance/cases.h"
#include "backend/conformance/random.h"

namespace quire::conformance {
namespace {

constexpr DType kFp16 = DType::kFloat16;
constexpr DType kBf16 = DType::kBFloat16;
constexpr CacheFormat k656 = CacheFormat::kLatent656;
constexpr CacheFormat k584 = CacheFormat::kLatent584;
constexpr std::array kHeads = {1, 8, 12, 16, 32, 48, 64, 96, 128};
constexpr std::array kPageSizes = {64, 1, 16, 2, 48};
constexpr int kRandomCases = 48;

struct Cache {
  const char* name;
  AttentionConfig config;
};

std::vector<Cache> LatentCaches(int heads) {
  return {{"Bf16", Latent(heads)},
          {"Fp16", Latent(heads, kFp16)},
          {"Fp8", WithFp8(Latent(heads, heads % 32 == 0 ? kBf16 : kFp16))},
          {"Packed656", Packed(heads, k656, heads == 48 ? kFp16 : kBf16)},
          {"Packed584", Packed(heads, k584, heads == 96 ? kFp16 : kBf16)},
          {"Dim512", Latent(heads, 512, 512)},
          {"Dim320", heads % 3 == 0 ? WithFp8(Latent(heads, 320, 256)) : Latent(heads, 320, 256)}};
}

// Eight lists in a row take every form that a rough one has.
std::vector<Sequence> Decodes() { return Uniform(1, {900, 300, 64, 500, 410, 7, 333, 0}); }
std::vector<Sequence> Mixed() { return {{1, 500}, {9, 260}, {0, 20}, {3, 3}, {2, 130}}; }

void AddHeadsAndCaches(CaseList& list) {
  int turn = 0;
  for (const int heads : kHeads) {
    for (auto [name, config] : LatentCaches(heads)) {
      config.selection = {.max_entries = 130 + (turn % 3 * 31), .slots = turn % 4 == 3};
      config.page_size = kPageSizes[turn % kPageSizes.size()];
      list.Add(absl::StrCat("Selection", name, "Heads", heads),
               {.config = config,
                .sequences = turn % 2 == 0 ? Decodes() : Mixed(),
                .sinks = turn % 3 == 0,
                .separate_rope = config.key_dim > config.value_dim && turn % 5 < 2});
      ++turn;
    }
  }
}

// Both sides of a tile's edge, for one token, whose keys a backend may split, and for several.
void AddListLengths(CaseList& list) {
  int turn = 0;
  for (const int entries : {1, 2, 15, 31, 33, 63, 64, 65, 127, 129, 512, 1000, 2048, 2051}) {
    for (const int heads : {16, 64}) {
      const bool alone = turn % 4 == 1 || turn % 4 == 2;
      const AttentionConfig config = LatentCaches(heads)[turn % 5].config;
      list.Add(absl::StrCat("SelectionOf", entries, "Heads", heads),
               {.config = Selecting(config, {entries}),
                .sequences = alone ? Uniform(1, {entries + 300})
                                   : std::vector<Sequence>{{3, entries + 99}, {2, entries / 2}},
                .lists = {.form = alone ? ListForm::kShuffled : ListForm::kRough}});
      ++turn;
    }
  }
}

// The sizes that models have, from one token to more than a GPU has processors.
void AddBatchSizes(CaseList& list) {
  const Lists ascending = {.form = ListForm::kAscending};
  for (const int heads : {8, 16, 64, 128}) {
    const std::string name = absl::StrCat("SelectionHeads", heads);
    const auto add = [&](const char* batch, const AttentionConfig& config, int entries,
                         const std::vector<Sequence>& sequences, const Lists& lists) {
      list.Add(name + batch,
               {.config = Selecting(config, {entries}), .sequences = sequences, .lists = lists});
    };
    add("OneDecode", Packed(heads, k656), 2048, Uniform(1, {9000}), ascending);
    add("ThreeDrafts", Latent(heads), 2048, Uniform(2, {3000, 2049, 700}), ascending);
    add("Decodes33", Packed(heads, k656), 512, Crowd(33, 1, 900), {});
    add("Decodes150", Latent(heads), 100, Crowd(150, 1, 200), {.counts = Sharing::kSeparate});
    add("Prefill", Latent(heads), 256, {{heads > 16 ? 150 : 300, 400}}, ascending);
    add("PackedPrefill", Packed(heads, k584), 192, {{70, 70}, {1, 900}, {80, 600}}, {});
  }
}

// As DeepSeek V4 calls it.
void AddSecondCaches(CaseList& list) {
  int turn = 0;
  for (const int heads : {8, 64, 128}) {
    for (auto [name, config] : LatentCaches(heads)) {
      config.selection = {.max_entries = turn % 3 == 0 ? 70 : 128,
                          .slots = turn % 4 != 1,
                          .max_extra_entries = std::array{128, 1, 200, 33}[turn % 4]};
      list.Add(absl::StrCat("SelectionTwoCaches", name, "Heads", heads),
               {.config = config,
                .sequences = turn % 2 == 0 ? Mixed() : Decodes(),
                .sinks = true,
                .empty_lse = kInfinity,
                .lists = {.counts = static_cast<Sharing>(turn % 3),
                          .max_scores = turn % 5 == 0,
                          .lse_omits_sinks = turn % 3 != 1,
                          .extra_page_size = kPageSizes[(turn + 3) % kPageSizes.size()]}});
      ++turn;
    }
  }
  list.Add("SelectionTwoCachesOneDecode",
           {.config = Selecting(Packed(128, k584),
                                {.max_entries = 128, .slots = true, .max_extra_entries = 1024}),
            .sequences = Uniform(1, {200}),
            .sinks = true,
            .lists = {.form = ListForm::kShuffled, .lse_omits_sinks = true, .extra_page_size = 2}});
}

void AddGqa(CaseList& list) {
  int turn = 0;
  for (const int dim : {64, 128, 256}) {
    for (const auto& [span, entries] : {std::pair{1, 200}, {4, 50}, {128, 5}}) {
      for (const bool shared : {false, true}) {
        const int group = std::array{8, 16, 1, 4, 12, 32, 48}[turn % 7];
        AttentionConfig config = Gqa(2 * group, 2, dim, turn % 3 == 0 ? kFp16 : kBf16);
        if (turn % 5 == 2) config = WithFp8(config);
        config.page_size = span == 128 && shared ? 128 : kPageSizes[turn % kPageSizes.size()];
        list.Add(absl::StrCat("SelectionGqaDim", dim, "Span", span, shared ? "Shared" : ""),
                 {.config = Selecting(config, {entries, span}),
                  .sequences = {{1, 1500}, {1, 129}, {20, 650}, {4, 4}, {1, 0}},
                  .lists = {.shared = shared}});
        ++turn;
      }
    }
  }
  const Lists shuffled = {.form = ListForm::kShuffled};
  AttentionConfig blocks = Selecting(Gqa(64, 4, 128, kBf16), {16, 128});
  blocks.page_size = 128;
  list.Add("SelectionGqaBlocksDecode",
           {.config = blocks, .sequences = Uniform(1, {5000, 2049, 100}), .lists = shuffled});
  list.Add("SelectionGqaBlocksPrefill",
           {.config = blocks, .sequences = {{140, 2600}}, .lists = shuffled});
  list.Add("SelectionGqa2051Tokens", {.config = Selecting(Gqa(16, 2, 256, kBf16), {2051}),
                                      .sequences = {{1, 5000}, {4, 2100}},
                                      .lists = {.form = ListForm::kShuffled, .shared = true}});
  list.Add("SelectionGqaSlotsBy4",
           {Selecting(Gqa(8, 2, 128), {.max_entries = 40, .span = 4, .slots = true}),
            {{1, 400}, {9, 132}, {2, 4}}});
  list.Add("SelectionLatentBy4",
           {Selecting(Latent(64, 512, 512), {50, 4}), {{1, 601}, {9, 130}, {2, 2}}});
  list.Add("SelectionLatentBy3",
           {Selecting(Packed(16, k656), {50, 3}), {{1, 601}, {9, 130}, {2, 2}}});
}

std::vector<Option> ListOptions() {
  return {
      {"Counts", [](Scenario& s) { s.lists.counts = Sharing::kSeparate; }},
      {"CountsBySequence", [](Scenario& s) { s.lists.counts = Sharing::kShared; }},
      {"Ascending", [](Scenario& s) { s.lists.form = ListForm::kAscending; }},
      {"MaxScores", [](Scenario& s) { s.lists.max_scores = s.sinks = true; }},
      {"CappedMaxScoresSplit",
       [](Scenario& s) {
         s.lists.max_scores = true;
         s.lse = false;
         s.soft_cap = 5;
         s.kv_splits = 3;
       }},
      {"LseOmitsSinks",
       [](Scenario& s) {
         s.lists.lse_omits_sinks = s.sinks = true;
         s.empty_lse = kInfinity;
       }},
      {"SecondCache", [](Scenario& s) { s.config.selection.max_extra_entries = 70; }},
      {"StridedLists",
       [](Scenario& s) {
         s.row_layout = RowLayout::kPerSequence;
         s.query_index = QueryIndex::kLengths;
         s.lists.counts = Sharing::kSeparate;
         s.lists.max_scores = true;
       }},
      {"KeyRanges", [](Scenario& s) { s.ranges = {RangeRule::kSweep, 150}; }},
      {"Beyond4GiB", [](Scenario& s) { s.distant_pages = true; }},
  };
}

std::vector<NamedScenario> Bases() {
  return {{"Decode", {Selecting(Latent(16), {200}), Decodes()}},
          {"Wide", {Selecting(Packed(64, k656), {150}), Mixed()}},
          {"Gqa", {Selecting(Gqa(16, 2, 128), {40, 4}), Mixed()}},
          {"Slots",
           {Selecting(Latent(128), {.max_entries = 130, .slots = true}),
            {{1, 300}, {4, 130}, {2, 9}}}}};
}

void AddOptions(CaseList& list) {
  AddOptionsInTurn(list, "Selection", Bases(), ListOptions(), 4);
  AddOptionsInTurn(list, "Selection", Bases(), Options(), 2);
  for (auto [name, scenario] : Bases()) {
    LoosenLimits(scenario, name == "Decode" ? 1 : 2048);
    list.Add("Selection" + name + "_LooseLimits", scenario);
    if (scenario.limits) scenario.limits->max_kv_len = 0;
    list.Add("Selection" + name + "_KeysBeyondTheLimit", scenario);
  }
  for (const int heads : {16, 128}) {
    list.Add(absl::StrCat("SelectionFreeScalesHeads", heads),
             {.config = Selecting(Packed(heads, k656), {130}),
              .sequences = Mixed(),
              .free_scales = true});
  }
  // As flash_mla_sparse_fwd calls it. The cache's first and last slots both hold keys.
  Scenario ragged = {
      .config = Selecting(Latent(64), {.max_entries = 256, .slots = true}),
      .sequences = {{140, 300}},
      .sinks = true,
      .empty_lse = kInfinity,
      .lists = {.counts = Sharing::kSeparate, .max_scores = true, .lse_omits_sinks = true},
      .query_index = QueryIndex::kNeither,
      .omit_kv_lens = true};
  ragged.config.table_form = PageTableForm::kRagged;
  list.Add("SelectionRaggedSlotsPrefill", ragged);
}

Scenario RandomScenario(int seed, const std::vector<Option>& options) {
  Random random(Hash(seed, kRandomCases));
  AttentionConfig config = LatentCaches(kHeads[random.Between(0, 8)])[random.Between(0, 6)].config;
  config.selection = {.max_entries = random.Between(1, 300), .slots = random.OneIn(3)};
  if (random.OneIn(4)) {
    const int kv_heads = random.Pick({1, 2, 3});
    const int group = random.Pick({1, 4, 7, 16});
    config = Selecting(Gqa(kv_heads * group, kv_heads, random.Pick({64, 128, 256})),
                       {random.Between(1, 70)});
    config.selection.span = random.Pick({1, 4, 16});
  }
  Scenario s = {.config = config, .seed = static_cast<uint64_t>(seed)};
  s.lists.shared = random.OneIn(2);
  const int longest_query = random.Pick({1, 4, 12});
  s.sequences.resize(random.Pick({1, 3, 9}));
  for (Sequence& sequence : s.sequences) {
    sequence.q_len = random.Between(1, longest_query);
    sequence.kv_len = random.Between(0, 700);
  }
  for (int count = random.Between(3, 8); count > 0; --count) {
    TryOption(options[random.Between(0, static_cast<int>(options.size()) - 1)], s);
  }
  return s;
}

}  // namespace

void AddSelectionCases(CaseList& list) {
  const std::vector<Sequence> few = {{1, 150}, {4, 70}};
  list.Add("SelectionSmoke", {Selecting(Latent(16), {70}), few});
  list.Add("SelectionSmokeWide",
           {.config = Selecting(Packed(64, k656), {70}), .sequences = few, .append = true});
  list.Add("SelectionSmokeTwoCaches",
           {.config = Selecting(Packed(16, k584),
                                {.max_entries = 70, .slots = true, .max_extra_entries = 20}),
            .sequences = few,
            .sinks = true,
            .lists = {.counts = Sharing::kSeparate, .max_scores = true, .lse_omits_sinks = true}});
  list.Add("SelectionSmokeGqa", {Selecting(Gqa(8, 2, 128), {20, 4}), few});
  for (const auto add :
       {AddHeadsAndCaches, AddListLengths, AddBatchSizes, AddSecondCaches, AddGqa, AddOptions}) {
    add(list);
  }
  std::vector<Option> options = Options();
  for (int copies = 0; copies < 3; ++copies) {
    for (const Option& option : ListOptions()) {
      if (option.name != "Beyond4GiB") options.push_back(option);
    }
  }
  for (int seed = 0; seed < kRandomCases; ++seed) {
    list.Add(absl::StrCat("SelectionRandom", seed), RandomScenario(seed, options));
  }
}

}  // namespace quire::conformance
