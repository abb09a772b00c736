// Every kind of kernel at a size that a memory or race checker can afford.

#include "absl/strings/str_cat.h"
#include "backend/conformance/cases.h"

namespace quire::conformance {
namespace {

constexpr DType kBf16 = DType::kBFloat16;

// With a group of 4, these have 4, 20 and 140 rows.
std::vector<Sequence> OneOfEach() { return {{1, 150}, {5, 70}, {35, 140}}; }

void AddGqa(CaseList& list) {
  for (const int dim : {64, 128, 256, 72}) {
    list.Add(absl::StrCat("SmokeDecodeDim", dim), {Gqa(4, 1, dim), Uniform(1, {150, 3})});
    list.Add(absl::StrCat("SmokeMixedDim", dim), {Gqa(4, 1, dim, kBf16), OneOfEach()});
  }
  list.Add("SmokeDraft", {Gqa(8, 1, 128), {{4, 150}, {7, 7}}});
  list.Add("SmokeSplit", {.config = Gqa(4, 1, 128), .sequences = OneOfEach(), .kv_splits = 3});

  Scenario ragged = {.config = Gqa(2, 2, 192, kBf16), .sequences = {{140, 140}, {3, 9}}};
  ragged.config.value_dim = 128;
  ragged.config.table_form = PageTableForm::kRagged;
  list.Add("SmokeRagged192", ragged);

  Scenario s = {.config = Gqa(4, 1, 128), .sequences = OneOfEach()};
  s.config.page_size = 128;
  list.Add("SmokeLargePages", s);
  s.config.page_size = 1;
  s.config.window.left = 40;
  s.append = s.sinks = s.tree_mask = true;
  s.soft_cap = 5;
  s.alibi = Sharing::kShared;
  list.Add("SmokeEveryOption", s);

  s = {.config = Gqa(4, 1, 128, kBf16), .sequences = OneOfEach(), .append = true};
  s.config.kv_type = DType::kFloat8E4M3;
  list.Add("SmokeFp8", s);

  s = {.config = Gqa(4, 1, 128), .sequences = {{1, 150, 20}, {2, 40}}};
  s.config.query_type = DType::kFloat32;
  s.config.table_form = PageTableForm::kPointers;
  list.Add("SmokeFp32Pointers", s);

  s = {.config = Gqa(4, 1, 128), .sequences = Uniform(1, {530, 513, 600, 520})};
  for (Sequence& sequence : s.sequences) sequence.prefix_len = 512;
  list.Add("SmokeSharedPrefix", s);
}

void AddLatent(CaseList& list) {
  for (const int heads : {16, 64, 128}) {
    list.Add(absl::StrCat("SmokeLatent", heads), {Latent(heads), Uniform(1, {140, 3})});
  }
  Scenario s = {.config = Latent(16), .sequences = {{9, 140}, {2, 5}}, .append = true};
  s.config.page_size = 16;
  s.separate_rope = true;
  s.kv_splits = 2;
  list.Add("SmokeLatentMixed", s);
  s.config.kv_type = DType::kFloat8E4M3;
  list.Add("SmokeLatentFp8", s);
}

}  // namespace

void AddSmokeCases(CaseList& list) {
  AddGqa(list);
  AddLatent(list);
}

}  // namespace quire::conformance
