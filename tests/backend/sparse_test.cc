// What is refused of selections, key ranges, packed formats and TopKeys, and small results that can
// be worked out by hand. The conformance suite has the rest.

#include <gtest/gtest.h>

#include <array>
#include <cmath>
#include <cstddef>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <memory>
#include <string>
#include <vector>

#include "backend/kv_format.h"
#include "quire/interrupt.h"
#include "quire/registry.h"
#include "tests/backend/status_matchers.h"
#include "tests/backend/valid_call.h"

namespace quire {
namespace {

// Slot i holds the value i, and every score is 0. The sequences' pages start at slots 0 and 8.
struct SparseCall : ValidCall {
  SparseCall() {
    for (size_t i = 0; i < pool.size(); ++i) pool[i] = std::floor(static_cast<float>(i) / 8);
  }

  void Select() {
    config.selection.max_entries = 4;
    args.selection.entries = DenseRows<const int32_t>(lists.data(), 1, 4);
  }

  void SelectSlots() {
    Select();
    config.selection.slots = true;
    batch.kv_lens = {};
    batch.pages = {};
  }

  void AddExtra() {
    Select();
    config.selection.max_extra_entries = 1;
    args.extra = {cache, 4, {DenseRows<const int32_t>(lasts.data(), 1, 1)}};
  }

  void UseRanges() { batch.key_ranges = {firsts.data(), lasts.data()}; }

  void Pack(CacheFormat format) {
    const PackedFormat& row = *FindPackedFormat(format);
    config.key_dim = row.key.elements();
    config.value_dim = row.value_dim;
    config.latent = true;
    config.kv_type = DType::kFloat8E4M3;
    config.kv_format = format;
    const int64_t size = row.key.bytes();
    cache = {.keys = {bytes.data(), 4 * size, size, size}, .num_pages = 4};
    args = {.query = DenseRows<const void>(wide.data(), 0, 0),
            .cache = cache,
            .output = DenseRows<void>(wide.data(), 2, 512),
            .scale = 1};
  }

  void Index() {
    Pack(CacheFormat::kIndex132);
    config.selection.max_entries = 4;
    top = {.query = {wide.data()},
           .weights = {input.data()},
           .cache = cache,
           .entries = DenseRows(lists.data(), 1, 4)};
    runs_top_keys = true;
  }

  absl::Status Run(const std::string& name = "reference") const {
    const std::unique_ptr<AttentionBackend> backend = CreateBackend(name).value();
    std::vector<std::byte> workspace(backend->WorkspaceBytes(config, limits).value_or(0));
    const auto plan = backend->Prepare(config, limits, {workspace.data(), workspace.size()}, {});
    if (!plan.ok()) return plan.status();
    if (const absl::Status status = (*plan)->Schedule(batch, {}); !status.ok()) return status;
    return runs_top_keys ? (*plan)->TopKeys(top, {}) : (*plan)->Attend(args, {});
  }

  std::array<float, 3> Means() const { return {output[0], output[16], output[32]}; }

  std::array<int32_t, 12> lists = {1, -1, 4, 5, 7, 6, 6, 0, 8, -9, 99, -1};
  std::array<int32_t, 3> firsts = {3, 0, 5};
  std::array<int32_t, 3> lasts = {9, 1, 4};
  std::vector<std::byte> bytes = std::vector<std::byte>(size_t{16} * 656);
  std::vector<float> wide = std::vector<float>(size_t{6} * 512);
  TopKeysArgs top;
  bool runs_top_keys = false;
};

struct Fault {
  const char* words;  // That the refusal must contain.
  void (*spoil)(SparseCall&);
};

void ExpectRefusals(void (*start)(SparseCall&), std::initializer_list<Fault> faults) {
  SparseCall valid;
  start(valid);
  EXPECT_EQ(valid.Run(), absl::OkStatus());
  for (const Fault& fault : faults) {
    SparseCall call;
    start(call);
    fault.spoil(call);
    EXPECT_TRUE(Invalid(call.Run(), fault.words));
  }
}

TEST(SparseValidationTest, ADensePlanRefusesWhatOnlyOthersTake) {
  ExpectRefusals(
      [](auto&) {},
      {{"selection.entries is set",
        [](auto& c) { c.args.selection.entries.data = c.lists.data(); }},
       {"selection.counts is set", [](auto& c) { c.args.selection.counts.data = c.lists.data(); }},
       {"max_scores is set", [](auto& c) { c.args.max_scores.data = c.output.data(); }},
       {"lse_omits_sinks is set", [](auto& c) { c.args.lse_omits_sinks = true; }},
       {"extra is set", [](auto& c) { c.args.extra.cache = c.cache; }},
       {"selection.slots is set", [](auto& c) { c.config.selection.slots = true; }},
       {"kv_format is plain; TopKeys", [](auto& c) { c.runs_top_keys = true; }}});
}

TEST(SparseValidationTest, Selection) {
  ExpectRefusals(
      [](auto& c) { c.AddExtra(); },
      {{"selection.max_entries is -1", [](auto& c) { c.config.selection.max_entries = -1; }},
       {"selection.span is 0", [](auto& c) { c.config.selection.span = 0; }},
       {"list at most", [](auto& c) { c.config.selection.span = 1 << 30; }},
       {"selection.entries.data is null", [](auto& c) { c.args.selection = {}; }},
       {"max_scores.token_stride is 0", [](auto& c) { c.args.max_scores.data = c.output.data(); }},
       {"alibi_slopes is set", [](auto& c) { c.args.alibi_slopes = c.input.data(); }},
       {"output_scale is set", [](auto& c) { c.args.output_scale = c.input.data(); }},
       {"tree_mask is set", [](auto& c) { c.batch.tree_mask = &c.tree_word; }},
       {"extra.selection.entries.data is null", [](auto& c) { c.args.extra = {}; }},
       {"extra.page_size is 0", [](auto& c) { c.args.extra.page_size = 0; }},
       {"extra.cache.values.data is null", [](auto& c) { c.args.extra.cache.values = {}; }}});
}

TEST(SparseValidationTest, Slots) {
  ExpectRefusals(
      [](auto& c) { c.SelectSlots(); },
      {{"kv_lens is set", [](auto& c) { c.batch.kv_lens = c.kv_lens.data(); }},
       {"pages.entries is set", [](auto& c) { c.batch.pages.entries = c.entries.data(); }},
       {"key_ranges is set", [](auto& c) { c.UseRanges(); }},
       {"window is set", [](auto& c) { c.config.window.left = 2; }},
       {"kPointers", [](auto& c) { c.config.table_form = PageTableForm::kPointers; }},
       {"append is set", [](auto& c) { c.args.append = c.write.source; }}});
}

TEST(SparseValidationTest, KeyRanges) {
  ExpectRefusals([](auto& c) { c.UseRanges(); },
                 {{"key_ranges.last is null", [](auto& c) { c.batch.key_ranges.last = {}; }},
                  {"key_ranges.first[2] is 5, after 6", [](auto& c) { c.firsts[1] = 6; }},
                  {"key_ranges.last[2] is 0, after 1", [](auto& c) { c.lasts[2] = 0; }},
                  {"tree_mask is set", [](auto& c) { c.batch.tree_mask = &c.tree_word; }},
                  {"shard is set", [](auto& c) { c.batch.shard.world_size = 2; }},
                  {"which it appends to", [](auto& c) {
                     c.lasts[2] = 3;
                     c.entries[3] = -1;
                     EXPECT_EQ(c.Run(), absl::OkStatus());
                     c.args.append = c.write.source;
                   }}});
}

TEST(SparseValidationTest, PackedFormats) {
  ExpectRefusals(
      [](auto& c) { c.Pack(CacheFormat::kLatent584); },
      {{"kv_format is latent584, but key_dim is 576", [](auto& c) { c.config.key_dim = 576; }},
       {"latent is not set", [](auto& c) { c.config.latent = false; }},
       {"kv_heads 2", [](auto& c) { c.config.kv_heads = 2; }},
       {"kv_type is bf16", [](auto& c) { c.config.kv_type = DType::kBFloat16; }},
       {"kRagged", [](auto& c) { c.config.table_form = PageTableForm::kRagged; }},
       {"token_stride is 576", [](auto& c) { c.args.cache.keys.token_stride = 576; }},
       {"page_stride is 2304", [](auto& c) { c.args.cache.keys.page_stride = 2304; }},
       {"its own scales", [](auto& c) { c.args.cache.key_scales.data = c.input.data(); }}});
  ExpectRefusals([](auto& c) { c.Pack(CacheFormat::kLatent656); },
                 {{"at least 656", [](auto& c) { c.args.cache.keys.token_stride = 576; }}});
}

TEST(SparseValidationTest, TopKeys) {
  ExpectRefusals([](auto& c) { c.Index(); },
                 {{"call TopKeys", [](auto& c) { c.runs_top_keys = false; }},
                  {"give the k", [](auto& c) { c.config.selection.max_entries = 0; }},
                  {"selection.span is set", [](auto& c) { c.config.selection.span = 2; }},
                  {"weights.data is null", [](auto& c) { c.top.weights = {}; }},
                  {"entries.token_stride is 3", [](auto& c) { c.top.entries.token_stride = 3; }},
                  {"holds 3 for page 1", [](auto& c) { c.top.cache.num_pages = 3; }},
                  {"tree_mask is set", [](auto& c) { c.batch.tree_mask = &c.tree_word; }}});
}

class SparseResultTest : public testing::TestWithParam<const char*> {
 protected:
  using Means = std::array<float, 3>;

  SparseCall call_;
};

TEST_P(SparseResultTest, PositionsAreMaskedAndRepeatsCountTwice) {
  call_.Select();
  ASSERT_EQ(call_.Run(GetParam()), absl::OkStatus());
  EXPECT_EQ(call_.Means(), (Means{2.5, 12, 0}));
}

TEST_P(SparseResultTest, ASpanOfSlotsEndsWithTheCache) {
  call_.SelectSlots();
  call_.config.selection.span = 6;
  call_.lists = {2, 3, -1, -1, 0, 2, 2, -1, 3, 3, 3, 3};
  const std::array<int32_t, 3> counts = {9, 1, 4};
  call_.args.selection.counts = DenseRows(counts.data(), 1, 1);
  ASSERT_EQ(call_.Run(GetParam()), absl::OkStatus());
  EXPECT_EQ(call_.Means(), (Means{13.5, 2.5, 0}));
}

TEST_P(SparseResultTest, KeyRangesReplaceTheWindow) {
  call_.UseRanges();
  call_.config.window.left = 0;
  ASSERT_EQ(call_.Run(GetParam()), absl::OkStatus());
  EXPECT_EQ(call_.Means(), (Means{3.5, 8.5, 0}));
}

TEST_P(SparseResultTest, TopKeysReadsEachPagesScalesAfterItsKeys) {
  call_.Index();
  constexpr std::byte kOne{0x38};
  constexpr std::array<float, 16> kScales = {5, 1, 4, 3, 2, 9, 9, 9, 1, 7, 1, 1, 6, 0, 8, 9};
  for (size_t slot = 0; slot < kScales.size(); ++slot) {
    std::byte* page = &call_.bytes[slot / 4 * 4 * 132];
    page[slot % 4 * 128] = kOne;
    std::memcpy(page + 512 + (slot % 4 * sizeof(float)), &kScales[slot], sizeof(float));
  }
  std::memcpy(call_.wide.data(), &kOne, 1);
  call_.input[0] = 1;
  ASSERT_EQ(call_.Run(GetParam()), absl::OkStatus());
  EXPECT_EQ(call_.lists, (std::array<int32_t, 12>{0, 2, 3, 4, 0, 1, 4, 6, 1, 4, 6, 7}));
}

TEST_P(SparseResultTest, AnInterruptEndsTopKeysOverAHugeSequence) {
  call_.Index();
  const std::vector<int32_t> same_page(1 << 22);
  call_.kv_lens = {1 << 24, 1 << 24};
  call_.batch.pages = {.entries = same_page.data(), .width = 1 << 22};
  const InterruptScope scope([] { return true; });
  EXPECT_TRUE(Fails(call_.Run(GetParam()), absl::StatusCode::kCancelled, "interrupt"));
}

INSTANTIATE_TEST_SUITE_P(Each, SparseResultTest, testing::Values("reference", "cpu"),
                         [](const auto& info) { return std::string(info.param); });

}  // namespace
}  // namespace quire
