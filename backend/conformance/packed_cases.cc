// Packed formats without a selection. Every name starts with "Packed". The bytes that a write must
// leave are worked out here from docs/sparse.md, and not by the table that the backends read.

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <numeric>
#include <span>

#include "absl/strings/str_cat.h"
#include "backend/conformance/cache_checks.h"
#include "backend/conformance/cases.h"
#include "backend/conformance/random.h"
#include "backend/conformance/trial.h"
#include "backend/numeric.h"
#include "util/status_macros.h"

namespace quire::conformance {
namespace {

constexpr DType kFp16 = DType::kFloat16;
constexpr DType kBf16 = DType::kBFloat16;
constexpr CacheFormat k656 = CacheFormat::kLatent656;
constexpr CacheFormat k584 = CacheFormat::kLatent584;
constexpr CacheFormat k132 = CacheFormat::kIndex132;
constexpr int64_t kPages = 7;

struct Layout {
  size_t group;
  size_t narrow;  // Elements in e4m3.
  int64_t bytes;
};

Layout LayoutOf(CacheFormat format) {
  if (format == k656) return {128, 512, 656};
  return format == k584 ? Layout{64, 448, 584} : Layout{128, 128, 132};
}

float ScaleFor(CacheFormat format, std::span<const float> group) {
  double largest = 0;
  for (const double x : group)
    largest = std::isfinite(x) ? std::max(largest, std::abs(x)) : largest;
  const double bound =
      format == k656 ? std::max(largest / 448, 1e-4) : std::max(largest, 1e-4) / 448;
  double scale = 0x1p-30;
  while (scale < bound) scale *= 2;
  return static_cast<float>(scale);
}

int64_t PageTokens(const AttentionConfig& config) {
  return config.table_form == PageTableForm::kRagged ? 1 : config.page_size;
}

void Encode(const AttentionConfig& config, std::span<const float> row, int64_t slot, Pool& pool) {
  const CacheFormat format = config.kv_format;
  const Layout layout = LayoutOf(format);
  const int64_t size = PageTokens(config);
  const int64_t t = slot % size;
  std::byte* const page = pool.Key(slot - t, 0);
  std::byte* narrow = page + (t * pool.key_strides().token_stride);
  std::byte* scales = narrow + 512;
  std::byte* tail = narrow + 528;
  if (format == k584) {
    narrow = page + (576 * t);
    tail = narrow + 448;
    scales = page + (576 * size) + (8 * t);
    scales[7] = std::byte{0};
  } else if (format == k132) {
    narrow = page + (128 * t);
    scales = page + (128 * size) + (4 * t);
  }
  for (size_t index = 0; index < layout.narrow / layout.group; ++index) {
    const std::span<const float> group = row.subspan(index * layout.group, layout.group);
    const float scale = ScaleFor(format, group);
    if (format == k584) {
      scales[index] = static_cast<std::byte>(std::ilogb(scale) + 127);
    } else {
      std::memcpy(scales + (index * sizeof(scale)), &scale, sizeof(scale));
    }
    for (const float x : group) *narrow++ = std::byte{FloatToE4M3(x / scale)};
  }
  if (row.size() > layout.narrow) StoreElements(kBf16, row.subspan(layout.narrow), tail);
}

// Groups of every magnitude, with some on each side of a change of scale, and some not finite.
std::vector<float> MakeRow(const AttentionConfig& config, Random& random) {
  const Layout layout = LayoutOf(config.kv_format);
  std::vector<float> row(config.key_dim);
  for (float& x : row) x = random.Normal();
  const int reach = config.query_type == kFp16 ? 6 : 40;
  for (size_t first = 0; first < layout.narrow; first += layout.group) {
    const std::span<float> group = std::span(row).subspan(first, layout.group);
    const int exponent = random.Between(-26, random.OneIn(4) ? reach : 6);
    const bool zeros = random.OneIn(12);
    for (float& x : group) x = zeros ? 0 : std::ldexp(x, exponent + random.Between(-6, 6));
    const float odd =
        random.Pick<float>({448, -448, 450, -452, 224, 1, 1, kInfinity, -kInfinity, NAN});
    if (!zeros)
      group[random.Between(0, static_cast<int>(layout.group) - 1)] = std::ldexp(odd, exponent);
  }
  for (float& x : row) x = RoundTo(config.query_type, x);
  return row;
}

// Two thirds of a pool's slots in a seeded order, and some that lie outside it.
absl::Status CheckWrite(Harness& harness, Scenario scenario) {
  const AttentionConfig& config = scenario.config;
  const int64_t pages = std::max(kPages, 120 / PageTokens(config));
  std::vector<int64_t> slots(pages * PageTokens(config));
  const int64_t end = std::ssize(slots);
  std::iota(slots.begin(), slots.end(), 0);
  Random random(scenario.seed);
  random.Shuffle(slots);
  slots.resize(end * 2 / 3);
  slots.insert(slots.begin() + 1, {-1, end, -77, end + 1'000'000});
  scenario.sequences = {{static_cast<int>(slots.size()), 0}};

  DeviceMemory memory(harness);
  Pool pool(scenario, pages);
  WriteKvArgs args = {
      .config = config, .cache = pool.Upload(memory), .num_tokens = scenario.LongestQuery()};
  const int cut = scenario.separate_rope ? config.value_dim : config.key_dim;
  RowTensor keys(TokenRows(scenario), scenario.row_layout, config.query_type, 1, cut);
  RowTensor rope(TokenRows(scenario), RowLayout::kDense, config.query_type, 1,
                 config.key_dim - cut);
  for (int token = 0; token < args.num_tokens; ++token) {
    const std::vector<float> row = MakeRow(config, random);
    keys.Store(0, token, 0, std::span(row).first(cut));
    if (scenario.separate_rope) rope.Store(0, token, 0, std::span(row).subspan(cut));
    int64_t& slot = slots[token];
    if (slot >= 0 && slot < end) Encode(config, row, slot, pool);
    if (slot >= 0) slot = pool.SlotId(slot);
  }
  args.source.keys = keys.Upload<const void>(memory);
  if (scenario.separate_rope) args.source.key_rope = rope.Upload<const void>(memory);
  args.slots = memory.UploadIndices(slots, scenario.int64_indices);
  QUIRE_RETURN_IF_ERROR(memory.Finish());
  QUIRE_RETURN_IF_ERROR(harness.backend().WriteKv(args, harness.stream()));
  return Explained(scenario, pool.Compare(memory));
}

absl::Status CheckCopy(Harness& harness, const Scenario& scenario) {
  const AttentionConfig& config = scenario.config;
  return CheckPageCopies(harness, scenario, kPages, [&](Pool& pool, int64_t page) {
    PageRuns runs;
    std::byte* start = pool.Key(page * config.page_size, 0);
    for (int64_t t = 0; t < config.page_size; ++t) {
      runs.emplace_back(start + (t * pool.key_strides().token_stride),
                        LayoutOf(config.kv_format).bytes);
    }
    return runs;
  });
}

void AddWrites(CaseList& list, CacheFormat format) {
  const int64_t bytes = LayoutOf(format).bytes;
  const auto add = [&](const std::string& name, const Scenario& scenario) {
    list.Add(absl::StrCat("PackedWriteKv", bytes, name), scenario, CheckWrite);
    if (scenario.config.table_form == PageTableForm::kRagged) return;
    list.Add(absl::StrCat("PackedCopyPages", bytes, name), scenario, CheckCopy);
  };
  const auto config = [&](DType type, int page_size) {
    AttentionConfig result = format == k132 ? Indexer(16, 8) : Packed(16, format);
    result.query_type = type;
    result.page_size = page_size;
    return result;
  };
  add("Smoke", {config(kBf16, 16)});
  add("Fp16", {config(kFp16, 16)});
  add("PagesOf1", {.config = config(kBf16, 1), .seed = 2, .int64_indices = true});
  add("PagesOf2",
      {.config = config(kBf16, 2), .seed = 3, .cache_layout = CacheLayout::kInterleaved});
  add("PagesOf48", {.config = config(kBf16, 48),
                    .seed = 4,
                    .cache_layout = CacheLayout::kHeadsOutermost,
                    .row_layout = RowLayout::kSliced,
                    .separate_rope = format == k656});
  add("Beyond4GiB", {.config = config(kBf16, 64), .seed = 5, .distant_pages = true});
  if (format != k656) return;
  Scenario ragged = {.config = config(kBf16, 1), .seed = 6, .separate_rope = true};
  ragged.config.table_form = PageTableForm::kRagged;
  add("Ragged", ragged);
}

// A page of three tokens with no padding is aligned to only 8 bytes, which a backend may refuse.
absl::Status CheckTightPages(Harness& harness, const Scenario& scenario) {
  const absl::Status status = Run(harness, scenario).status();
  return ExpectRefusal(status, "cache.keys").ok() ? absl::OkStatus() : status;
}

void AddAttention(CaseList& list, CacheFormat format) {
  const int64_t bytes = LayoutOf(format).bytes;
  list.Add(absl::StrCat("PackedSmoke", bytes),
           {.config = Packed(16, format), .sequences = {{1, 140}, {3, 5}}, .append = true});
  constexpr std::array kPageSizes = {64, 1, 2, 16, 48};
  int turn = 0;
  for (const int heads : {1, 8, 12, 16, 32, 48, 64, 96, 128}) {
    AttentionConfig config = Packed(heads, format, turn == 7 ? kFp16 : kBf16);
    config.page_size = kPageSizes[turn % kPageSizes.size()];
    list.Add(absl::StrCat("Packed", bytes, "Heads", heads),
             {.config = config,
              .sequences = Uniform(1 + (turn % 3), {700, 64, 3, 193}),
              .append = turn % 2 == 0,
              .separate_rope = format == k656 && turn % 4 < 2});
    ++turn;
  }
  const std::string name = absl::StrCat("Packed", bytes);
  list.Add(name + "LongQueries", {.config = Packed(16, format),
                                  .sequences = {{150, 150}, {1, 2000}, {40, 700}},
                                  .append = true});
  list.Add(name + "OneLong", {Packed(16, format), Uniform(1, {20'000})});
  list.Add(name + "Decodes150", {Packed(64, format), Crowd(150, 1, 200)});
  list.Add(name + "Beyond4GiB", {.config = Packed(16, format),
                                 .sequences = {{1, 300}, {4, 200}},
                                 .append = true,
                                 .distant_pages = true});
}

}  // namespace

void AddPackedCases(CaseList& list) {
  for (const CacheFormat format : {k656, k584, k132}) AddWrites(list, format);
  for (const CacheFormat format : {k656, k584}) AddAttention(list, format);
  for (const int heads : {16, 128}) {
    list.Add(
        absl::StrCat("PackedFreeScalesHeads", heads),
        {.config = Packed(heads, k656), .sequences = {{1, 300}, {2, 70}}, .free_scales = true});
  }
  Scenario tight = {.config = Packed(16, k584),
                    .sequences = {{1, 100}, {3, 20}},
                    .append = true,
                    .cache_layout = CacheLayout::kHeadMajor};
  tight.config.page_size = 3;
  list.Add("PackedTightPages", tight, CheckTightPages);

  std::vector<Option> options = Options();
  std::erase_if(options, [](const Option& option) { return option.name.starts_with("Fp8"); });
  AddOptionsInTurn(list, "Packed",
                   {{"656Decode", {Packed(16, k656), Uniform(1, {400, 1, 65, 0, 256})}},
                    {"584Mixed", {Packed(16, k584), {{17, 150}, {1, 200}, {0, 9}, {3, 70}}}},
                    {"656Draft", {Packed(64, k656), {{2, 230}, {1, 64}, {2, 129}}}}},
                   options);
}

}  // namespace quire::conformance
