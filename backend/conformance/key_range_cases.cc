// Key ranges. Every name starts with "KeyRanges". Pages outside the ranges have wild entries.

#include <utility>

#include "absl/strings/str_cat.h"
#include "backend/conformance/cases.h"

namespace quire::conformance {
namespace {

constexpr DType kBf16 = DType::kBFloat16;

std::vector<std::pair<const char*, Ranges>> Uses() {
  return {{"Causal", {RangeRule::kCausal}},
          {"Unmasked", {RangeRule::kUnmasked}},
          {"ImagesInWindow", {RangeRule::kImagesInWindow, 50}},
          {"WholeImages", {RangeRule::kWholeImages, 24}},
          {"Chunks", {RangeRule::kChunks, 128}},
          {"CausalDocuments", {RangeRule::kCausalDocuments, 45}},
          {"Documents", {RangeRule::kDocuments, 90}},
          {"Compressed", {RangeRule::kCompressed, 4}},
          {"Sweep", {RangeRule::kSweep, 60}},
          {"Extremes", {RangeRule::kExtremes}}};
}

void AddUses(CaseList& list) {
  int turn = 0;
  for (auto [workload, scenario] : Workloads()) {
    for (const auto& [use, ranges] : Uses()) {
      scenario.ranges = ranges;
      scenario.append = ++turn % 3 == 0;
      scenario.int64_indices = turn % 4 == 0;
      list.Add(absl::StrCat("KeyRanges", workload, use), scenario);
    }
  }
}

// The options include windows and no causal mask, which the ranges must override.
void AddOptions(CaseList& list) {
  std::vector<NamedScenario> bases = Workloads();
  const std::vector<Ranges> ranges = {
      {RangeRule::kSweep, 150}, {RangeRule::kImagesInWindow, 100}, {RangeRule::kDocuments, 120}};
  for (size_t i = 0; i < bases.size(); ++i) bases[i].scenario.ranges = ranges[i % ranges.size()];
  AddOptionsInTurn(list, "KeyRanges", bases, Options());
}

// Shapes that may have kernels of their own.
void AddShapes(CaseList& list) {
  AttentionConfig uneven = Gqa(2, 2, 192, kBf16);
  uneven.value_dim = 128;
  uneven.table_form = PageTableForm::kRagged;
  AttentionConfig fp32 = Gqa(4, 1, 128);
  fp32.query_type = DType::kFloat32;
  for (const auto& [name, config] : std::vector<std::pair<const char*, AttentionConfig>>{
           {"Dim72", Gqa(3, 3, 72)},
           {"Dim192", uneven},
           {"Dim256", Gqa(4, 2, 256, kBf16)},
           {"Dim512", Gqa(4, 1, 512, kBf16)},
           {"Fp8", WithFp8(Gqa(5, 1, 128, kBf16))},
           {"Fp32", fp32},
           {"Latent512", Latent(64, 512, 512)},
           {"Latent320", Latent(32, 320, 256)},
           {"LatentFp8", WithFp8(Latent(128))},
           {"Packed584", Packed(16, CacheFormat::kLatent584)}}) {
    list.Add(absl::StrCat("KeyRanges", name, "Decode"), {.config = config,
                                                         .sequences = Uniform(1, {900, 31, 330}),
                                                         .ranges = {RangeRule::kSweep, 200}});
    list.Add(absl::StrCat("KeyRanges", name, "Mixed"),
             {.config = config,
              .sequences = {{1, 500}, {3, 90}, {13, 13}, {config.latent ? 12 : 170, 370}},
              .ranges = {RangeRule::kWholeImages, 70}});
  }
}

void AddLengths(CaseList& list) {
  const auto add = [&](const char* name, const AttentionConfig& config,
                       const std::vector<Sequence>& sequences, Ranges ranges) {
    list.Add(absl::StrCat("KeyRanges", name),
             {.config = config, .sequences = sequences, .ranges = ranges});
  };
  const std::vector<Sequence> prompts = {{1500, 1500}, {1, 1}, {600, 3000}};
  add("LongImages", Gqa(4, 2, 256, kBf16), prompts, {RangeRule::kImagesInWindow, 512});
  add("LongChunks", Gqa(5, 1, 128, kBf16), prompts, {RangeRule::kChunks, 1024});
  add("LongDocuments", Gqa(2, 2, 64), prompts, {RangeRule::kDocuments, 300});
  add("LongSweep", Gqa(2, 1, 128), prompts, {RangeRule::kSweep, 10});
  add("OneKeyEach", Gqa(4, 1, 128), {{200, 200}, {1, 77}, {4, 64}}, {RangeRule::kChunks, 1});
  add("LongDecodes", Gqa(10, 2, 128), Uniform(1, {20'000, 8192, 8193, 5}),
      {RangeRule::kChunks, 8192});
  add("LongLatentDecodes", Latent(16), Uniform(1, {9000, 300}), {RangeRule::kSweep, 3000});
  add("Decodes200", Gqa(8, 2, 64), Crowd(200, 1, 400), {RangeRule::kChunks, 100});
  add("Prompts100", Gqa(4, 1, 64), Crowd(100, 70, 100), {RangeRule::kImagesInWindow, 40});
  // A prompt has more queries than compressed keys, and its first ones see none.
  add("CompressedPrompt", Latent(8, 512, 512), {{200, 50}, {1, 300}, {3, 0}},
      {RangeRule::kCompressed, 4});
  add("CompressedBy128", Latent(8, 512, 512), {{300, 2}, {1, 70}, {60, 0}},
      {RangeRule::kCompressed, 128});

  // A backend that reads a shared prefix once must still keep each sequence to its own range.
  std::vector<Sequence> sharing = Uniform(1, {2100, 2049, 2300, 2200, 2600, 2060});
  for (Sequence& sequence : sharing) sequence.prefix_len = 2048;
  add("SharedPrefixCausal", Gqa(8, 2, 128), sharing, {RangeRule::kCausal});
  add("SharedPrefixWindow", Gqa(8, 2, 128), sharing, {RangeRule::kImagesInWindow, 1500});
  add("SharedPrefixSweep", Gqa(8, 2, 128), sharing, {RangeRule::kSweep, 500});

  for (auto [name, scenario] : Workloads()) {
    scenario.ranges = {RangeRule::kImagesInWindow, 200};
    LoosenLimits(scenario, name == "Mixed" ? 2048 : scenario.LongestQuery());
    if (scenario.limits && scenario.config.latent) scenario.limits->max_kv_len = 1;
    list.Add("KeyRanges" + name + "OtherLimits", scenario);
  }
}

}  // namespace

void AddKeyRangeCases(CaseList& list) {
  const Ranges images = {RangeRule::kImagesInWindow, 40};
  list.Add(
      "KeyRangesSmoke",
      {.config = Gqa(4, 1, 128), .sequences = {{1, 150}, {5, 70}, {35, 140}}, .ranges = images});
  list.Add("KeyRangesSmokeLatent",
           {.config = Latent(16), .sequences = {{1, 150}, {9, 140}}, .ranges = images});
  for (const auto add : {AddUses, AddOptions, AddShapes, AddLengths}) add(list);
}

}  // namespace quire::conformance
