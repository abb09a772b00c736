// GQA at head dim 512, and the latent shapes 512/512 and 320/256. Every name starts with "Shape".

#include "absl/strings/str_cat.h"
#include "backend/conformance/cases.h"

namespace quire::conformance {
namespace {

constexpr DType kFp16 = DType::kFloat16;
constexpr DType kBf16 = DType::kBFloat16;

std::vector<NamedScenario> Dim512Workloads() {
  return {{"Decode", {Gqa(16, 2, 512, kBf16), Uniform(1, {700, 1, 17, 0, 130})}},
          {"Draft", {Gqa(8, 1, 512), {{8, 300}, {3, 3}, {5, 130}}}},
          {"Prefill", {Gqa(4, 2, 512, kBf16), {{150, 150}, {65, 330}}}},
          {"Mixed", {Gqa(4, 1, 512), {{1, 300}, {70, 70}, {4, 131}, {0, 20}, {9, 100}, {5, 2}}}}};
}

void AddDim512(CaseList& list) {
  list.Add("ShapeSmokeDim512", {.config = Gqa(4, 1, 512, kBf16),
                                .sequences = {{1, 100}, {5, 70}, {35, 70}},
                                .append = true});
  for (auto [name, scenario] : Dim512Workloads()) {
    name.insert(0, "ShapeDim512");
    for (const DType type : {kFp16, kBf16}) {
      const std::string typed = name + (type == kFp16 ? "Fp16" : "Bf16");
      scenario.config.query_type = scenario.config.kv_type = type;
      scenario.config.window.left = type == kFp16 ? 63 : -1;
      list.Add(typed, scenario);
      scenario.config = WithFp8(scenario.config);
      scenario.config.window.left = type == kFp16 ? -1 : 100;
      scenario.append = true;
      list.Add(typed + "OverFp8", scenario);
      scenario.append = false;
    }
  }
  for (const int group : {1, 2, 4, 8, 12, 16, 32, 48}) {
    list.Add(absl::StrCat("ShapeDim512Group", group),
             {Gqa(2 * group, 2, 512, kBf16), Uniform(1, {600, 33, 128})});
  }
  for (const int rows : {15, 17, 33, 63, 64, 65, 128, 129, 257}) {
    list.Add(absl::StrCat("ShapeDim512Rows", rows),
             {Gqa(1, 1, 512), Uniform(rows, {rows, rows + 1, rows + 127})});
  }
  list.Add("ShapeDim512OneLong", {Gqa(8, 1, 512, kBf16), Uniform(1, {20'000})});
  list.Add("ShapeDim512Decodes150", {Gqa(8, 1, 512, kBf16), Crowd(150, 1, 200)});
  list.Add("ShapeDim512LongPrefill", {Gqa(8, 2, 512, kBf16), {{1100, 1100}, {300, 2000}}});
  list.Add("ShapeDim512Beyond4GiB", {.config = Gqa(4, 2, 512),
                                     .sequences = {{1, 300}, {40, 200}},
                                     .append = true,
                                     .distant_pages = true});
  AddOptionsInTurn(list, "ShapeDim512", Dim512Workloads(), Options());
}

void AddLatentShape(CaseList& list, int key_dim, int value_dim, std::vector<NamedScenario>& bases) {
  const std::string name = absl::StrCat("Latent", key_dim);
  const auto latent = [&](int heads, DType type) {
    return Latent(heads, key_dim, value_dim, type);
  };
  list.Add("ShapeSmoke" + name,
           {.config = latent(32, kBf16), .sequences = {{1, 140}, {3, 5}}, .append = true});
  int turn = 0;
  for (const int heads : {1, 8, 12, 16, 32, 48, 64, 96, 128}) {
    for (const int q_len : {1, 3}) {
      AttentionConfig config = latent(heads, turn % 4 < 2 ? kBf16 : kFp16);
      if (++turn % 3 == 0) config = WithFp8(config);
      list.Add(absl::StrCat("Shape", name, "Heads", heads, "Tokens", q_len),
               {.config = config,
                .sequences = Uniform(q_len, {700, 64, 3, 193}),
                .append = turn % 5 == 0,
                .separate_rope = key_dim > value_dim && turn % 4 > 1});
    }
  }
  list.Add("Shape" + name + "LongQueries", {latent(16, kBf16), {{200, 200}, {1, 2000}, {90, 700}}});
  list.Add("Shape" + name + "OneLong", {latent(32, kBf16), Uniform(1, {20'000})});
  list.Add("Shape" + name + "Decodes150", {latent(64, kBf16), Crowd(150, 1, 200)});
  bases.push_back({name + "Decode", {latent(16, kBf16), Uniform(1, {500, 1, 65, 0, 256})}});
  bases.push_back({name + "Mixed", {latent(32, kFp16), {{11, 150}, {1, 200}, {0, 9}, {2, 70}}}});
}

}  // namespace

void AddLargeShapeCases(CaseList& list) {
  AddDim512(list);
  std::vector<NamedScenario> latents;
  AddLatentShape(list, 512, 512, latents);
  AddLatentShape(list, 320, 256, latents);
  // They share a loader and masks with 576/512, so every other option will do.
  std::vector<Option> options;
  bool take = false;
  for (const Option& option : Options()) {
    take = !take;
    if (take) options.push_back(option);
  }
  AddOptionsInTurn(list, "Shape", latents, options);
}

}  // namespace quire::conformance
