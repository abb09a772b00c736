#include "backend/conformance/options.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "backend/conformance/row_tensor.h"
#include "backend/kv_format.h"

namespace quire::conformance {
namespace {

constexpr int kModelContext = 128 * 1024;

void SetMask(Scenario& s, bool causal, Window window) {
  s.config.causal = causal;
  s.config.window = window;
}

void UseTree(Scenario& s, bool causal, Window window) {
  SetMask(s, causal, window);
  s.tree_mask = true;
}

void PadOnTheLeft(Scenario& s) {
  for (int i = 0; i < s.size(); ++i) {
    Sequence& sequence = s.sequences[i];
    sequence.kv_start = i % 4 == 2 ? sequence.kv_len : sequence.kv_len * (1 + (i % 3)) / 4;
  }
}

void UseFp8(Scenario& s, Sharing scales, bool append) {
  s.config.kv_type = DType::kFloat8E4M3;
  s.fp8_scales = scales;
  s.append = append;
}

void UseForm(Scenario& s, PageTableForm form, bool append) {
  s.config.table_form = form;
  s.append = append;
}

std::vector<Option> ScoreOptions() {
  return {
      {"Plain", [](Scenario& /*s*/) {}},
      {"Flat", [](Scenario& s) { s.scores = Scores::kFlat; }},
      {"Peaked", [](Scenario& s) { s.scores = Scores::kPeaked; }},
      {"Scale", [](Scenario& s) { s.scale = 0.31; }},
      {"SoftCap", [](Scenario& s) { s.soft_cap = 5; }},
      {"WideSoftCap", [](Scenario& s) { s.soft_cap = 50; }},
      {"Sinks", [](Scenario& s) { s.sinks = true; }},
      {"Alibi", [](Scenario& s) { s.alibi = Sharing::kShared; }},
      {"AlibiPerSequence", [](Scenario& s) { s.alibi = Sharing::kSeparate; }},
      {"NoLse", [](Scenario& s) { s.lse = false; }},
      {"EmptyLse", [](Scenario& s) { s.empty_lse = kInfinity; }},
      {"Invariant", [](Scenario& s) { s.config.batch_invariant = true; }},
      {"NonCausal", [](Scenario& s) { SetMask(s, false, {}); }},
      {"WindowOfOne", [](Scenario& s) { SetMask(s, true, {0, -1}); }},
      {"Window", [](Scenario& s) { SetMask(s, true, {37, -1}); }},
      {"WindowOfOneTile", [](Scenario& s) { SetMask(s, true, {127, 0}); }},
      {"TwoSidedWindow", [](Scenario& s) { SetMask(s, false, {70, 2}); }},
      {"RightWindow", [](Scenario& s) { SetMask(s, false, {-1, 19}); }},
      {"Tree", [](Scenario& s) { s.tree_mask = true; }},
      {"TreeWindow", [](Scenario& s) { UseTree(s, true, {2, 0}); }},
      {"TreeWideWindow", [](Scenario& s) { UseTree(s, true, {70, -1}); }},
      {"TreeTwoSidedWindow", [](Scenario& s) { UseTree(s, false, {5, 1}); }},
      {"TreeAlibiAppend",
       [](Scenario& s) {
         s.tree_mask = s.append = true;
         s.alibi = Sharing::kShared;
       }},
      {"LeftPadding", PadOnTheLeft},
      {"Shard", [](Scenario& s) { s.shard = {.rank = 1, .world_size = 2}; }},
      {"ShardInRuns",
       [](Scenario& s) { s.shard = {.rank = 2, .world_size = 3, .interleave = 16}; }},
      {"ShardWindowAlibi",
       [](Scenario& s) {
         s.shard = {.rank = 0, .world_size = 4, .interleave = 3};
         s.alibi = Sharing::kShared;
         SetMask(s, true, {90, -1});
       }},
      {"CapSinksAlibiUnmasked",
       [](Scenario& s) {
         s.soft_cap = 8;
         s.sinks = true;
         s.alibi = Sharing::kShared;
         SetMask(s, false, {});
       }},
  };
}

std::vector<Option> CacheOptions() {
  return {
      {"Append", [](Scenario& s) { s.append = true; }},
      {"Fp8", [](Scenario& s) { UseFp8(s, Sharing::kSeparate, false); }},
      {"Fp8Append", [](Scenario& s) { UseFp8(s, Sharing::kSeparate, true); }},
      {"Fp8OneScale", [](Scenario& s) { UseFp8(s, Sharing::kShared, true); }},
      {"Fp8NoScale", [](Scenario& s) { UseFp8(s, Sharing::kNone, false); }},
      {"Csr", [](Scenario& s) { UseForm(s, PageTableForm::kCsr, true); }},
      {"Pointers", [](Scenario& s) { UseForm(s, PageTableForm::kPointers, false); }},
      {"PointersAppend", [](Scenario& s) { UseForm(s, PageTableForm::kPointers, true); }},
      {"Ragged", [](Scenario& s) { UseForm(s, PageTableForm::kRagged, false); }},
      {"RaggedAppend", [](Scenario& s) { UseForm(s, PageTableForm::kRagged, true); }},
      {"CsrWithoutLengths",
       [](Scenario& s) {
         s.config.table_form = PageTableForm::kCsr;
         s.omit_kv_lens = true;
       }},
      {"RaggedWithoutLengths",
       [](Scenario& s) {
         s.config.table_form = PageTableForm::kRagged;
         s.omit_kv_lens = true;
       }},
      {"IndirectRows", [](Scenario& s) { s.indirect_rows = true; }},
      {"Int64", [](Scenario& s) { s.int64_indices = true; }},
      {"TableOfSlots", [](Scenario& s) { s.holds_slots = s.indirect_rows = s.append = true; }},
      {"TableOfSingleSlots",
       [](Scenario& s) {
         s.config.page_size = 1;
         s.holds_slots = s.indirect_rows = s.int64_indices = true;
       }},
      {"LengthOffset", [](Scenario& s) { s.kv_len_offset = 3; }},
      {"HeadMajorCache", [](Scenario& s) { s.cache_layout = CacheLayout::kHeadMajor; }},
      {"InterleavedCache", [](Scenario& s) { s.cache_layout = CacheLayout::kInterleaved; }},
      {"HeadsOutermostCache", [](Scenario& s) { s.cache_layout = CacheLayout::kHeadsOutermost; }},
  };
}

std::vector<Option> RowOptions() {
  const auto layout = [](RowLayout value) {
    return [value](Scenario& s) {
      s.row_layout = value;
      s.append = s.separate_rope = true;
    };
  };
  return {
      {"SlicedRows", layout(RowLayout::kSliced)},
      {"SlicedRowsSplit",
       [](Scenario& s) {
         s.row_layout = RowLayout::kSliced;
         s.kv_splits = 4;
       }},
      {"HeadMajorRows", layout(RowLayout::kHeadMajor)},
      {"SequenceStrides", layout(RowLayout::kPerSequence)},
      {"NoQueryOffsets", [](Scenario& s) { s.query_index = QueryIndex::kNeither; }},
      {"QueryLengths", [](Scenario& s) { s.query_index = QueryIndex::kLengths; }},
      {"QueryOffsetsAndLengths", [](Scenario& s) { s.query_index = QueryIndex::kBoth; }},
      {"PaddingTokens", [](Scenario& s) { s.capacity.tokens = (s.size() * s.LongestQuery()) + 9; }},
  };
}

bool SuitsSlots(const Scenario& s) {
  const AttentionConfig& config = s.config;
  const int span = config.selection.span;
  const bool ragged = config.table_form == PageTableForm::kRagged;
  const bool has_table = s.holds_slots || s.indirect_rows || s.kv_len_offset != 0 ||
                         config.table_form == PageTableForm::kPointers;
  const bool padded =
      std::ranges::any_of(s.sequences, [](const Sequence& q) { return q.kv_start > 0; });
  return !has_table && !padded && !s.append && !s.has_ranges() && config.window == Window{} &&
         (ragged ? span == 1 : config.page_size % span == 0);
}

bool IsAllowed(const Scenario& s) {
  const AttentionConfig& config = s.config;
  const bool is_sparse = config.selection.max_entries > 0 || FormatOf(config).packed();
  if ((is_sparse || s.has_ranges()) && (s.tree_mask || s.shard.world_size > 1)) return false;
  if (is_sparse && s.alibi != Sharing::kNone) return false;
  if (config.selection.slots && !SuitsSlots(s)) return false;
  if (s.free_scales && s.append) return false;
  if (!FormatOf(config).splits_tokens()) return true;
  // Tight pages need not be aligned, and have cases of their own.
  return config.table_form != PageTableForm::kRagged && s.cache_layout != CacheLayout::kHeadMajor;
}

}  // namespace

bool TryOption(const Option& option, Scenario& scenario) {
  Scenario changed = scenario;
  option.apply(changed);
  Reconcile(changed);
  if (!IsAllowed(changed)) return false;
  scenario = changed;
  return true;
}

void LoosenLimits(Scenario& s, int max_query_len) {
  const auto tokens = static_cast<int>(TokenRows(s).count);
  s.limits = {.max_sequences = s.size() + 59,
              .max_tokens = std::max(tokens + 59, max_query_len),
              .max_query_len = max_query_len,
              .max_kv_len = kModelContext};
  if (!s.holds_slots) s.capacity.table_width = kModelContext / std::max(s.config.page_size, 16);
}

std::vector<Option> Options() {
  std::vector<Option> options;
  for (const auto& group : {ScoreOptions(), CacheOptions(), RowOptions()}) {
    options.insert(options.end(), group.begin(), group.end());
  }
  for (const int size : {1, 3, 8, 16, 32, 48, 64, 256}) {
    options.push_back(
        {absl::StrCat("PagesOf", size), [size](Scenario& s) { s.config.page_size = size; }});
  }
  for (const int splits : {1, 2, 7, 64}) {
    options.push_back(
        {absl::StrCat("Splits", splits), [splits](Scenario& s) { s.kv_splits = splits; }});
  }
  return options;
}

void Reconcile(Scenario& s) {
  const PageTableForm form = s.config.table_form;
  const bool has_rows = form == PageTableForm::kTable || form == PageTableForm::kPointers;
  const bool sharded = s.shard.world_size > 1;
  if (!s.config.latent || s.config.key_dim == s.config.value_dim) s.separate_rope = false;
  if (form != PageTableForm::kTable) s.holds_slots = false;
  if (!has_rows) s.indirect_rows = false;
  if (has_rows || sharded) s.omit_kv_lens = false;
  if (s.omit_kv_lens) s.kv_len_offset = 0;
  if (sharded) s.append = s.tree_mask = false;
  if (s.config.query_type == DType::kFloat32) s.config.kv_type = DType::kFloat16;
  for (Sequence& sequence : s.sequences) {
    if (sharded) sequence.kv_start = 0;
    if (s.tree_mask) sequence.q_len = std::min(sequence.q_len, kMaxTreeTokens);
    if (s.query_index == QueryIndex::kNeither) sequence.q_len = s.sequences.front().q_len;
    if (s.omit_kv_lens && form == PageTableForm::kCsr) {
      const int page_size = s.config.page_size;
      sequence.kv_len = (sequence.kv_len + page_size - 1) / page_size * page_size;
    }
  }
}

}  // namespace quire::conformance
