// Each option alone on each workload, and seeded combinations of them on seeded shapes.

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "backend/conformance/cases.h"
#include "backend/conformance/options.h"
#include "backend/conformance/random.h"
#include "backend/conformance/row_tensor.h"

namespace quire::conformance {
namespace {

constexpr int kRandomCases = 160;

AttentionConfig RandomConfig(Random& random) {
  const DType type = random.Pick({DType::kFloat16, DType::kBFloat16});
  if (random.OneIn(5)) return Latent(random.Pick({4, 16, 16, 24, 64, 128}), type);
  const int kv_heads = random.Pick({1, 1, 2, 3, 8});
  const int group = kv_heads > 2 ? random.Pick({1, 4}) : random.Pick({1, 2, 4, 7, 8, 16, 20});
  const int dim = random.OneIn(4) ? 8 * random.Between(1, 32) : random.Pick({64, 128, 128, 256});
  AttentionConfig config = Gqa(kv_heads * group, kv_heads, dim, type);
  if (random.OneIn(10)) {
    config.key_dim = 192;
    config.value_dim = 128;
  }
  if (random.OneIn(12)) config.query_type = DType::kFloat32;
  return config;
}

Scenario RandomScenario(int seed, const std::vector<Option>& options) {
  Random random(seed);
  Scenario s = {.config = RandomConfig(random), .seed = static_cast<uint64_t>(seed)};
  const int longest_query = random.Pick({1, 1, 4, 16, s.config.latent ? 24 : 200});
  const int longest_context = random.Pick({40, 300, 300, 2500});
  s.sequences.resize(random.Pick({1, 2, 3, 5, 12}));
  for (Sequence& sequence : s.sequences) {
    sequence.q_len = random.OneIn(3) ? 1 : random.Between(1, longest_query);
    sequence.kv_len = random.Between(0, longest_context) + (random.OneIn(8) ? 0 : sequence.q_len);
  }
  if (s.size() > 1 && random.OneIn(4)) s.sequences.back().q_len = 0;
  for (int count = random.Between(2, 7); count > 0; --count) {
    options[random.Between(0, static_cast<int>(options.size()) - 1)].apply(s);
  }
  Reconcile(s);
  if (random.OneIn(3)) LoosenLimits(s, s.LongestQuery() * random.Pick({1, 5}));
  return s;
}

}  // namespace

void AddOptionCases(CaseList& list) {
  const std::vector<Option> options = Options();
  for (const auto& [workload, base] : Workloads()) {
    for (const Option& option : options) {
      Scenario scenario = base;
      option.apply(scenario);
      Reconcile(scenario);
      list.Add(workload + "_" + option.name, scenario);
    }
    for (const int max_kv_len : {1, 130}) {
      Scenario beyond = base;
      beyond.append = max_kv_len == 1;
      beyond.limits = {base.size(), static_cast<int>(TokenRows(base).count), base.LongestQuery(),
                       max_kv_len};
      list.Add(absl::StrCat(workload, "_KeysBeyondALimitOf", max_kv_len), beyond);
    }
    Scenario loose = base;
    LoosenLimits(loose, base.LongestQuery());
    list.Add(workload + "_LooseLimits", loose);
    LoosenLimits(loose, 2048);
    list.Add(workload + "_LooseQueryLimit", loose);
  }
}

void AddRandomCases(CaseList& list) {
  const std::vector<Option> options = Options();
  for (int seed = 0; seed < kRandomCases; ++seed) {
    list.Add(absl::StrCat("Random", seed), RandomScenario(seed, options));
  }
}

}  // namespace quire::conformance
