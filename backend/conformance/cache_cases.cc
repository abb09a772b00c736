// WriteKv and CopyPages, compared byte for byte with the whole pool and its surroundings.

#include <algorithm>
#include <cmath>
#include <numeric>

#include "absl/strings/str_cat.h"
#include "backend/conformance/cache_checks.h"
#include "backend/conformance/cases.h"
#include "backend/conformance/random.h"
#include "backend/conformance/trial.h"
#include "backend/kv_format.h"
#include "backend/numeric.h"
#include "util/status_macros.h"

namespace quire::conformance {
namespace {

constexpr DType kFp8 = DType::kFloat8E4M3;

struct Write {
  int64_t pages = 0;
  std::vector<int64_t> slots;  // In a Pool's numbering, or outside the pool.
  // Optional, one per token: what fills its rows, and what the cache must then hold.
  std::vector<float> given = {};
  std::vector<float> stored = {};
};

int64_t PageTokens(const AttentionConfig& config) {
  return config.table_form == PageTableForm::kRagged ? 1 : config.page_size;
}

// Makes the tokens of a write, and stores in the pool what the backend should.
class TokenSource {
 public:
  TokenSource(const Scenario& scenario, const Write& write, Pool& pool)
      : scenario_(scenario), write_(write), pool_(pool), contents_(scenario) {}

  // Elements `first` to `end` of each key or value.
  InputRows Upload(bool values, int first, int end, DeviceMemory& memory) {
    if (first == end) return {};
    const AttentionConfig& config = scenario_.config;
    // Keys and values have different strides.
    RowTensor tensor(TokenRows(scenario_), values ? RowLayout::kDense : scenario_.row_layout,
                     config.query_type, config.kv_heads, end - first);
    for (int token = 0; token < std::ssize(write_.slots); ++token) {
      for (int head = 0; head < config.kv_heads; ++head) {
        const std::vector<float> row = MakeRow(token, end - first);
        tensor.Store(0, token, head, row);
        Expect(values, token, head, first, row);
      }
    }
    return tensor.Upload<const void>(memory);
  }

 private:
  std::vector<float> MakeRow(int token, int dim) {
    std::vector<float> row(dim, write_.given.empty() ? 0 : write_.given[token]);
    if (!write_.given.empty()) return row;
    // From FP8's subnormals to beyond its largest number.
    for (float& x : row) {
      x = random_.Normal();
      x = RoundTo(scenario_.config.query_type, std::ldexp(x, random_.Between(-10, 8)));
    }
    return row;
  }

  void Expect(bool values, int token, int head, int first, std::vector<float> row) {
    const int64_t slot = write_.slots[token];
    if (slot < 0 || slot >= pool_.pages() * PageTokens(scenario_.config)) return;
    const float scale = values ? contents_.ValueScale(head) : contents_.KeyScale(head);
    for (float& x : row) x = write_.stored.empty() ? x / scale : write_.stored[token];
    const DType type = scenario_.config.kv_type;
    std::byte* const start = values ? pool_.Value(slot, head) : pool_.Key(slot, head);
    StoreElements(type, row, start + (int64_t{first} * SizeOf(type)));
  }

  const Scenario& scenario_;
  const Write& write_;
  Pool& pool_;
  Contents contents_;
  Random random_{1};
};

absl::Status CheckWrite(Harness& harness, Scenario scenario, const Write& write) {
  const AttentionConfig& config = scenario.config;
  const auto tokens = static_cast<int>(write.slots.size());
  scenario.sequences = {{tokens, 0}};
  DeviceMemory memory(harness);
  Pool pool(scenario, write.pages);
  WriteKvArgs args = {.config = config, .cache = pool.Upload(memory), .num_tokens = tokens};
  UploadScales(scenario, Contents(scenario), args.cache, memory);

  TokenSource source(scenario, write, pool);
  const int cut = scenario.separate_rope ? config.value_dim : config.key_dim;
  args.source.keys = source.Upload(false, 0, cut, memory);
  args.source.key_rope = source.Upload(false, cut, config.key_dim, memory);
  if (!config.latent) args.source.values = source.Upload(true, 0, config.value_dim, memory);
  std::vector<int64_t> slots = write.slots;
  for (int64_t& slot : slots) slot = slot < 0 ? slot : pool.SlotId(slot);
  args.slots = memory.UploadIndices(slots, scenario.int64_indices);

  QUIRE_RETURN_IF_ERROR(memory.Finish());
  QUIRE_RETURN_IF_ERROR(harness.backend().WriteKv(args, harness.stream()));
  return Explained(scenario, pool.Compare(memory));
}

// Half of a pool's slots in a seeded order, and some that lie outside it.
absl::Status CheckScatteredWrite(Harness& harness, const Scenario& scenario) {
  Write write = {.pages = scenario.capacity.pages};
  const int64_t slots = write.pages * PageTokens(scenario.config);
  write.slots.resize(slots);
  std::iota(write.slots.begin(), write.slots.end(), 0);
  Random(scenario.seed).Shuffle(write.slots);
  write.slots.resize(slots / 2);
  write.slots.insert(write.slots.begin() + 1, {-1, slots, -77, slots + 1'000'000});
  if (scenario.int64_indices) write.slots.push_back((int64_t{1} << 32) + 1);
  return CheckWrite(harness, scenario, write);
}

absl::Status CheckCopy(Harness& harness, const Scenario& scenario) {
  const AttentionConfig& config = scenario.config;
  const KvFormat format = FormatOf(config);
  return CheckPageCopies(harness, scenario, scenario.capacity.pages, [&](Pool& pool, int64_t page) {
    PageRuns runs;
    for (int64_t slot = page * config.page_size; slot < (page + 1) * config.page_size; ++slot) {
      for (int head = 0; head < config.kv_heads; ++head) {
        runs.emplace_back(pool.Key(slot, head), format.key.bytes());
        if (!config.latent) runs.emplace_back(pool.Value(slot, head), format.value.bytes());
      }
    }
    return runs;
  });
}

std::vector<NamedScenario> Caches() {
  const auto typed = [](AttentionConfig config, DType query_type, DType kv_type, int page_size) {
    config.query_type = query_type;
    config.kv_type = kv_type;
    config.page_size = page_size;
    return config;
  };
  constexpr DType kFp16 = DType::kFloat16;
  constexpr DType kBf16 = DType::kBFloat16;
  AttentionConfig uneven = Gqa(3, 3, 192);
  uneven.value_dim = 128;
  return {
      {"Smoke", {Gqa(2, 2, 128)}},
      {"Fp8Smoke", {typed(Gqa(3, 3, 72), kBf16, kFp8, 3)}},
      {"Bf16", {.config = Gqa(8, 8, 128, kBf16), .int64_indices = true}},
      {"Fp8", {typed(Gqa(8, 8, 128), kFp16, kFp8, 16)}},
      {"Fp8OneScale",
       {.config = typed(Gqa(2, 2, 64), kBf16, kFp8, 48), .fp8_scales = Sharing::kShared}},
      {"Fp32OverFp16", {typed(Gqa(2, 2, 128), DType::kFloat32, kFp16, 16)}},
      {"SingleTokenPages", {typed(Gqa(1, 1, 8), kFp16, kFp16, 1)}},
      {"UnevenDims", {.config = uneven, .row_layout = RowLayout::kSliced}},
      {"HeadMajor", {.config = Gqa(4, 4, 256), .cache_layout = CacheLayout::kHeadMajor}},
      {"Interleaved", {.config = Gqa(4, 4, 80), .cache_layout = CacheLayout::kInterleaved}},
      {"HeadsOutermost", {.config = Gqa(4, 4, 64), .cache_layout = CacheLayout::kHeadsOutermost}},
      {"Latent", {Latent(16)}},
      {"LatentFp8", {.config = typed(Latent(16), kBf16, kFp8, 16), .separate_rope = true}},
      {"LatentRopeApart",
       {.config = Latent(16), .row_layout = RowLayout::kSliced, .separate_rope = true}},
      {"Beyond4GiB", {.config = Gqa(8, 8, 128, kBf16), .distant_pages = true}},
      {"LatentBeyond4GiB", {.config = Latent(16), .distant_pages = true}},
  };
}

void AddLiteralWrite(CaseList& list, std::string name, const Scenario& scenario, Write write) {
  list.Add(std::move(name), scenario,
           [write = std::move(write)](Harness& harness, const Scenario& given) {
             return CheckWrite(harness, given, write);
           });
}

}  // namespace

void AddCacheCases(CaseList& list) {
  for (auto [name, scenario] : Caches()) {
    scenario.capacity.pages = 9;
    list.Add("WriteKv" + name, scenario, CheckScatteredWrite);
    list.Add("CopyPages" + name, scenario, CheckCopy);
  }
  Scenario s = {.config = Gqa(2, 2, 64), .capacity = {.pages = 9000}};
  list.Add("WriteKvMoreTokensThanAGridAxis", {.config = Gqa(1, 1, 8), .capacity = s.capacity},
           CheckScatteredWrite);
  s.config.table_form = PageTableForm::kRagged;
  s.capacity.pages = 100;
  list.Add("WriteKvRagged", s, CheckScatteredWrite);

  s = {.config = Gqa(2, 2, 64), .poison = Poison::kZero};
  s.config.page_size = 4;
  AddLiteralWrite(list, "SlotMinusOne", s, {2, {2, -1, 5}, {1, std::nanf(""), 2}, {1, 0, 2}});
  AddLiteralWrite(list, "WriteKvDuplicateSlots", s, {2, {0, 0, 5, 0}, {3, 3, 2, 3}, {3, 3, 2, 3}});
  s.config.kv_type = kFp8;
  s.literal = Literal{};
  AddLiteralWrite(list, "Fp8Saturates", s,
                  {2, {0, 1, 2, 3}, {448, 465, 1000, -1000}, {448, 448, 448, -448}});
  AddLiteralWrite(list, "Fp8TiesGoToEven", s,
                  {2, {0, 1, 2, 3}, {17, 19, 0x1p-10, 0x3p-10}, {16, 20, 0, 0x1p-8}});
  s.literal = {.key_scale = 0.5, .value_scale = 0.5};
  AddLiteralWrite(list, "Fp8SaturatesAfterScaling", s, {2, {4}, {300}, {448}});
}

}  // namespace quire::conformance
