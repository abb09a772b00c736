// Seeded batches of the kinds that servers run, each of which a backend may have a path for.

#include <algorithm>
#include <array>

#include "absl/strings/str_cat.h"
#include "backend/conformance/cases.h"
#include "backend/conformance/random.h"

namespace quire::conformance {
namespace {

DType SixteenBits(Random& random) { return random.Pick({DType::kFloat16, DType::kBFloat16}); }

// Each pair is the least and the most.
std::vector<Sequence> Draw(Random& random, int count, std::array<int, 2> q_lens,
                           std::array<int, 2> contexts) {
  std::vector<Sequence> sequences(count);
  for (Sequence& sequence : sequences) {
    sequence.q_len = random.Between(q_lens[0], q_lens[1]);
    sequence.kv_len = sequence.q_len + random.Between(contexts[0], contexts[1]);
  }
  return sequences;
}

AttentionConfig RandomGqa(Random& random, int group, std::initializer_list<int> dims) {
  const int kv_heads = random.Pick({1, 2, 4});
  const int dim = random.Pick(dims);
  return Gqa(kv_heads * group, kv_heads, dim, SixteenBits(random));
}

// 17 to 64 rows on a KV head in the first sequence, and no more in the others.
Scenario ManyRows(Random& random) {
  const bool latent = random.OneIn(3);
  const int group = latent ? random.Pick({16, 16, 20, 32, 64}) : random.Pick({4, 5, 8, 12, 16, 48});
  Scenario s = {.config = latent ? Latent(group, SixteenBits(random))
                                 : RandomGqa(random, group, {64, 128, 128, 256})};
  const int longest = random.Between((16 / group) + 1, 64 / group);
  const int count = random.Pick({1, 4, 9, 40});
  s.sequences = Draw(random, count, {random.OneIn(2) ? 1 : longest, longest}, {0, 12'000 / count});
  s.sequences[0].q_len = longest;
  s.tree_mask = random.OneIn(4);
  return s;
}

// A system prompt, documents behind it, and forks of those. Some leave early, or share nothing.
Scenario NestedPrefixes(Random& random) {
  const bool latent = random.OneIn(5);
  const int group = random.Pick({1, 4, 8});
  Scenario s = {.config = latent ? Latent(16) : RandomGqa(random, group, {64, 128})};
  const int count = random.Pick({3, 7, 24, 50});
  s.sequences = Draw(random, count, {1, random.Pick({1, 1, 4})}, {0, 150});
  const int documents = random.Pick({1, 2, 5});
  const int forks = random.Pick({1, 2, 3});
  const int root = random.Pick({128, 520, 1024, 2100});
  const int document = root + random.Pick({300, 1024, 2048});
  const int fork = document + random.Pick({0, 512, 1100});
  for (Sequence& sequence : s.sequences) {
    const int of_document = random.Between(1, documents);
    const int of_fork = (of_document * 10) + random.Between(1, forks);
    const int shared = random.OneIn(6) ? random.Pick({0, root / 2, root, document - 100}) : fork;
    sequence.prefix_len = std::min(root, shared);
    sequence.inner_prefixes = {
        {{of_document, std::min(document, shared)}, {of_fork, std::min(fork, shared)}}};
    sequence.kv_len += shared;
  }
  return s;
}

Scenario ShortWindowedDecodes(Random& random) {
  Scenario s = {.config = RandomGqa(random, random.Pick({4, 8}), {64, 64, 128})};
  s.config.query_heads *= 2;
  s.config.kv_heads *= 2;
  s.config.window.left = random.Pick({-1, 63, 127, 127, 200});
  const int count = random.Pick({70, 150, 260});
  s.sequences = Draw(random, count, {1, 1}, {0, s.config.window.left < 0 ? 140 : 400});
  return s;
}

Scenario ShortPrompts(Random& random) {
  Scenario s = {.config = RandomGqa(random, random.Pick({1, 4, 8}), {64, 128})};
  const int count = random.Pick({20, 64, 100});
  s.sequences = Draw(random, count, {1, random.Pick({20, 70, 130})}, {0, random.Pick({0, 0, 100})});
  s.config.window.left = random.Pick({-1, -1, 127});
  if (random.OneIn(3)) s.config.table_form = PageTableForm::kRagged;
  return s;
}

Scenario VisionEncoder(Random& random) {
  const int heads = random.Pick({2, 3, 16});
  const int dim = random.Pick({72, 80, 96});
  Scenario s = {.config = Gqa(heads, heads, dim, SixteenBits(random))};
  s.config.causal = false;
  s.config.table_form = PageTableForm::kRagged;
  const int patches = random.Pick({64, 257, 577, 729});
  s.sequences = Draw(random, 1500 / patches, {random.OneIn(3) ? 1 : patches, patches}, {0, 0});
  s.cache_layout = random.Pick({CacheLayout::kTokenMajor, CacheLayout::kHeadMajor});
  return s;
}

Scenario Fp8Prefill(Random& random) {
  const bool latent = random.OneIn(4);
  const int group = random.Pick({1, 4, 8});
  Scenario s = {.config = latent ? Latent(128) : RandomGqa(random, group, {64, 128, 128, 256})};
  s.config.kv_type = DType::kFloat8E4M3;
  s.sequences = Draw(random, random.Pick({1, 2, 5}), {1, latent ? 4 : 400}, {0, 1500});
  return s;
}

// Under the tightest limits, as a call without a plan has them.
Scenario SmallBatch(Random& random) {
  const bool latent = random.OneIn(3);
  const int group = random.Pick({1, 4, 8, 16});
  Scenario s = {.config = latent ? Latent(random.Pick({16, 64, 128}))
                                 : RandomGqa(random, group, {64, 128, 256})};
  const int q_len = random.Pick({1, 1, 1, 2, latent ? 1 : 200});
  const int count = q_len > 2 ? random.Pick({1, 2}) : random.Pick({1, 1, 2, 5, 16, 32, 33});
  s.sequences = Draw(random, count, {q_len, q_len}, {0, random.Pick({300, 9000}) / count});
  s.query_index = random.Pick({QueryIndex::kOffsets, QueryIndex::kNeither});
  return s;
}

Scenario LongInvariant(Random& random) {
  const bool latent = random.OneIn(3);
  const int group = random.Pick({1, 4, 8});
  Scenario s = {.config = latent ? Latent(16) : RandomGqa(random, group, {64, 128})};
  s.config.batch_invariant = true;
  s.sequences = Draw(random, random.Pick({1, 3, 20}), {1, 3}, {0, 500});
  s.sequences[0] = Draw(random, 1, {1, random.Pick({1, 4, 20})}, {8000, 40'000})[0];
  return s;
}

// What any of the kinds may come with.
void Vary(Random& random, Scenario& s) {
  if (random.OneIn(3)) s.config.kv_type = DType::kFloat8E4M3;
  s.config.page_size = random.Pick({16, 16, 16, 64, 64, 1});
  s.append = random.OneIn(2);
  s.sinks = random.OneIn(4);
  s.soft_cap = random.OneIn(6) ? 20 : 0;
  s.separate_rope = s.config.latent && random.OneIn(2);
}

}  // namespace

void AddStepCases(CaseList& list) {
  struct Kind {
    const char* name;
    int cases;
    Scenario (*draw)(Random&);
  };
  for (const Kind& kind : {Kind{"ManyRows", 40, ManyRows},
                           {"NestedPrefixes", 24, NestedPrefixes},
                           {"ShortWindowedDecodes", 10, ShortWindowedDecodes},
                           {"ShortPrompts", 10, ShortPrompts},
                           {"VisionEncoder", 12, VisionEncoder},
                           {"Fp8Prefill", 16, Fp8Prefill},
                           {"SmallBatch", 30, SmallBatch},
                           {"LongInvariant", 8, LongInvariant}}) {
    for (int seed = 0; seed < kind.cases; ++seed) {
      Random random(Hash(seed, kind.cases));
      Scenario scenario = kind.draw(random);
      scenario.seed = seed;
      Vary(random, scenario);
      list.Add(absl::StrCat("Step", kind.name, seed), scenario);
      if (seed % 8 != 0) continue;
      scenario.output_scale = kOutputScale;
      list.Add(absl::StrCat("Fp8OutputStep", kind.name, seed), scenario);
    }
  }
}

}  // namespace quire::conformance
