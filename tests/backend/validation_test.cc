#include "quire/validation.h"

#include <gtest/gtest.h>

#include <cmath>
#include <initializer_list>

#include "tests/backend/status_matchers.h"
#include "tests/backend/valid_call.h"

namespace quire {
namespace {

struct Fault {
  const char* words;  // That the refusal must contain.
  void (*spoil)(ValidCall&);
};

void ExpectRefusals(absl::Status (*validate)(const ValidCall&),
                    std::initializer_list<Fault> faults) {
  EXPECT_EQ(validate(ValidCall()), absl::OkStatus());
  for (const Fault& fault : faults) {
    ValidCall call;
    fault.spoil(call);
    EXPECT_TRUE(Invalid(validate(call), fault.words));
  }
}

absl::Status CheckBatch(const ValidCall& c) {
  return ValidateBatch(*OpenHostDevice(), c.config, c.limits, c.batch, c.cache.num_pages, {});
}

void UseOffsets(ValidCall& c, PageTableForm form, std::array<int32_t, 3> offsets) {
  c.config.table_form = form;
  c.other = offsets;
  c.batch.pages = {.entries = c.entries.data(), .offsets = c.other.data(), .num_entries = 4};
}

TEST(ValidationTest, Config) {
  ExpectRefusals([](const ValidCall& c) { return ValidateConfig(c.config); },
                 {{"kv_heads is 0", [](auto& c) { c.config.kv_heads = 0; }},
                  {"query_heads is 2", [](auto& c) { c.config.kv_heads = 4; }},
                  {"key_dim is 12", [](auto& c) { c.config.key_dim = 12; }},
                  {"value_dim is -8", [](auto& c) { c.config.value_dim = -8; }},
                  {"query_type is fp8", [](auto& c) { c.config.query_type = DType::kFloat8E4M3; }},
                  {"page_size is 0", [](auto& c) { c.config.page_size = 0; }},
                  {"window.left is -2", [](auto& c) { c.config.window.left = -2; }},
                  {"value_dim is 16", [](auto& c) {
                     c.config.latent = true;
                     c.config.value_dim = 16;
                   }}});
}

TEST(ValidationTest, Limits) {
  ExpectRefusals([](const ValidCall& c) { return ValidateLimits(c.limits); },
                 {{"max_sequences is -1", [](auto& c) { c.limits.max_sequences = -1; }},
                  {"max_kv_len is -1", [](auto& c) { c.limits.max_kv_len = -1; }}});
}

TEST(ValidationTest, BatchShape) {
  ExpectRefusals(
      [](const ValidCall& c) { return ValidateBatchShape(c.config, c.limits, c.batch); },
      {{"num_sequences is 3", [](auto& c) { c.batch.num_sequences = 3; }},
       {"num_tokens is 4", [](auto& c) { c.batch.num_tokens = 4; }},
       {"pass q_offsets", [](auto& c) { c.batch.q_offsets = {}; }},
       {"kv_lens is null", [](auto& c) { c.batch.kv_lens = {}; }},
       {"pages.entries is null", [](auto& c) { c.batch.pages.entries = {}; }},
       {"pages.width is -1", [](auto& c) { c.batch.pages.width = -1; }},
       {"pages.num_rows is 0", [](auto& c) { c.batch.pages.rows = c.other.data(); }},
       {"pages.offsets is null", [](auto& c) { c.config.table_form = PageTableForm::kCsr; }},
       {"pages.key_pages is null", [](auto& c) { c.config.table_form = PageTableForm::kPointers; }},
       {"shard.rank is 1", [](auto& c) { c.batch.shard.rank = 1; }},
       {"shard.total_lens is null", [](auto& c) { c.batch.shard.world_size = 2; }},
       {"tree_mask is set", [](auto& c) {
          c.batch.shard = {.world_size = 2, .total_lens = c.other.data()};
          c.batch.tree_mask = &c.tree_word;
        }}});
}

TEST(ValidationTest, BatchValues) {
  ExpectRefusals(
      CheckBatch,
      {{"q_offsets[2] is 4", [](auto& c) { c.q_offsets[2] = 4; }},
       {"must ascend", [](auto& c) { c.q_offsets = {0, 2, 1}; }},
       {"max_query_len", [](auto& c) { c.q_offsets[1] = 0; }},
       {"q_lens[0] is 5", [](auto& c) { c.batch.q_lens = c.kv_lens.data(); }},
       {"kv_lens[0] is -1", [](auto& c) { c.kv_lens[0] = -1; }},
       {"kv_lens[1] gives 9 keys", [](auto& c) { c.batch.kv_len_offset = 1; }},
       {"holds -1 for page 1 of sequence 0", [](auto& c) { c.entries[1] = -1; }},
       {"holds 3 for page 1 of sequence 1", [](auto& c) { c.cache.num_pages = 3; }},
       {"has room for 4", [](auto& c) { UseOffsets(c, PageTableForm::kCsr, {0, 1, 4}); }},
       {"pages.offsets[2] is 5", [](auto& c) { UseOffsets(c, PageTableForm::kCsr, {0, 2, 5}); }},
       {"cache.num_pages", [](auto& c) { UseOffsets(c, PageTableForm::kRagged, {0, 5, 13}); }},
       {"rank 0's share",
        [](auto& c) { c.batch.shard = {.world_size = 2, .total_lens = c.kv_lens.data()}; }},
       {"pages.rows[0] is 5", [](auto& c) {
          c.batch.pages.rows = c.kv_lens.data();
          c.batch.pages.num_rows = 2;
        }}});
}

TEST(ValidationTest, EntriesThatNoQuerySeesMayHoldAnything) {
  ValidCall call;
  call.kv_lens[0] = 4;
  call.config.window.left = 2;
  call.entries = {0, 99, -1, 3};
  EXPECT_EQ(CheckBatch(call), absl::OkStatus());
  call.config.window.left = 3;
  EXPECT_TRUE(Invalid(CheckBatch(call), "page 0 of sequence 1"));
}

TEST(ValidationTest, AttendArgs) {
  ExpectRefusals(
      [](const ValidCall& c) { return ValidateAttendArgs(c.config, c.batch, c.args); },
      {{"query.data is null", [](auto& c) { c.args.query.data = nullptr; }},
       {"query.token_stride is -16", [](auto& c) { c.args.query.token_stride = -16; }},
       {"align it", [](auto& c) { c.args.query.data = reinterpret_cast<char*>(&c.input) + 2; }},
       {"output.head_stride is 4", [](auto& c) { c.args.output.head_stride = 4; }},
       {"lse.token_stride is 0", [](auto& c) { c.args.lse.data = c.output.data(); }},
       {"cache.values.data is null", [](auto& c) { c.args.cache.values.data = nullptr; }},
       {"cache.key_scales is set", [](auto& c) { c.args.cache.key_scales.data = c.input.data(); }},
       {"cache.pointer_offset is 64", [](auto& c) { c.args.cache.pointer_offset = 64; }},
       {"query_rope needs a latent", [](auto& c) { c.args.query_rope = c.rows; }},
       {"scale is required", [](auto& c) { c.config.latent = true; }},
       {"scale is nan", [](auto& c) { c.args.scale = std::nanf(""); }},
       {"soft_cap is -1", [](auto& c) { c.args.soft_cap = -1; }},
       {"append.values.data is null", [](auto& c) { c.args.append.keys = c.rows; }},
       {"append is set", [](auto& c) {
          c.args.append = c.write.source;
          c.batch.shard.world_size = 2;
        }}});
}

TEST(ValidationTest, WriteKvArgs) {
  ExpectRefusals(
      [](const ValidCall& c) { return ValidateWriteKvArgs(c.write); },
      {{"slots is null", [](auto& c) { c.write.slots = {}; }},
       {"num_tokens is -1", [](auto& c) { c.write.num_tokens = -1; }},
       {"source.values.data is null", [](auto& c) { c.write.source.values = {}; }},
       {"source.keys.sequence_stride", [](auto& c) { c.write.source.keys.sequence_stride = 8; }},
       {"kPointers", [](auto& c) { c.write.config.table_form = PageTableForm::kPointers; }}});
}

TEST(ValidationTest, CopyPagesArgs) {
  ExpectRefusals(
      [](const ValidCall& c) { return ValidateCopyPagesArgs(c.copy); },
      {{"destinations is null", [](auto& c) { c.copy.destinations = {}; }},
       {"count is -1", [](auto& c) { c.copy.count = -1; }},
       {"table_form", [](auto& c) { c.copy.config.table_form = PageTableForm::kRagged; }}});
}

TEST(ValidationTest, MergeArgs) {
  ExpectRefusals([](const ValidCall& c) { return ValidateMergeArgs(c.merge); },
                 {{"type is fp8", [](auto& c) { c.merge.type = DType::kFloat8E4M3; }},
                  {"heads is 0", [](auto& c) { c.merge.heads = 0; }},
                  {"second.lse.data is null", [](auto& c) { c.merge.second.lse = {}; }},
                  {"output.token_stride is 0", [](auto& c) { c.merge.output.token_stride = 0; }}});
}

}  // namespace
}  // namespace quire
