// Prints docs/support.md, by asking each built-in backend about each configuration.

#include <algorithm>
#include <iostream>
#include <string>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "backend/cuda/support.h"
#include "backend/kv_format.h"
#include "quire/dtype.h"
#include "quire/registry.h"

namespace quire {
namespace {

constexpr char kPreface[] = R"(# Support by backend

<!-- Written by `./dev docs` from scripts/support_page.cc. Change that, not this page. -->

Each entry is the answer of the backend's `Supports`. A backend that cannot do something refuses it
with the reason, and never passes it to another. A row differs in what it names, and in nothing
else, from causal bf16 attention with 32 query heads, 8 KV heads, head dim 128 and a 2-D table of
16-token pages.

`cuda` needs compute capability 8.0 or later. `reference` computes in float64 and is slow: it is
there to check the others. All three have every feature of [semantics.md](semantics.md). On `cuda`, tensors
and their strides must be multiples of 16 bytes, or of 8 for an FP8 cache.
)";

constexpr const char* kBackends[] = {"cuda", "cpu", "reference"};

std::string Cards() {
  std::string text = R"(
## Cards

Wheels and installs have machine code for each of these, and PTX for later cards. Built with CUDA 13,
they need driver 580 or later on any card; built with CUDA 12.8, 570. Only Hopper has been run. Every
other row's kernels pass the conformance suite on a Hopper card that is held to that row's features
and shared memory. There is no kernel for Blackwell's own tensor instructions, so expect its prefill
to be far from the card's best.

| Card | Such as | Features | Kernels | Run on that card |
|---|---|---|---|---|
)";
  for (const CardSupport& card : CudaCards()) {
    absl::StrAppend(&text, "| sm_", card.capability, " | ", card.names, " | ",
                    card.features.empty() ? "none" : absl::StrJoin(card.features, ", "), " | ",
                    absl::StrJoin(card.kernels, ", "), " | ", card.has_been_run ? "yes" : "no",
                    " |\n");
  }
  return text;
}

class Page {
 public:
  void Section(const std::string& title) {
    absl::StrAppend(&text_, "\n## ", title, "\n\n| |");
    for (const char* backend : kBackends) absl::StrAppend(&text_, " `", backend, "` |");
    text_ += "\n|---|---|---|---|\n";
  }

  template <typename Change>
  void Row(const std::string& label, Change change) {
    AttentionConfig config = {.query_heads = 32, .kv_heads = 8, .key_dim = 128, .value_dim = 128};
    change(config);
    absl::StrAppend(&text_, "| ", label, " |");
    for (const char* backend : kBackends) {
      absl::StrAppend(&text_, " ", Answer(BackendSupports(backend, config)), " |");
    }
    text_ += "\n";
  }

  void Print() const {
    std::cout << kPreface << text_ << Cards() << "\n## Reasons\n\n";
    for (size_t i = 0; i < reasons_.size(); ++i) std::cout << i + 1 << ". " << reasons_[i] << "\n";
  }

 private:
  std::string Answer(const absl::Status& status) {
    if (status.ok()) return "yes";
    const std::string reason(status.message());
    const size_t index = std::ranges::find(reasons_, reason) - reasons_.begin();
    if (index == reasons_.size()) reasons_.push_back(reason);
    return absl::StrCat("**no** (", index + 1, ")");
  }

  std::string text_;
  std::vector<std::string> reasons_;
};

void SetDims(AttentionConfig& config, int key_dim, int value_dim, bool latent = false) {
  config.key_dim = key_dim;
  config.value_dim = value_dim;
  config.latent = latent;
  if (latent) config.kv_heads = 1;
}

void AddTypes(Page& page) {
  page.Section("Types");
  for (const DType query : {DType::kFloat16, DType::kBFloat16, DType::kFloat32}) {
    for (const DType kv :
         {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat8E4M3}) {
      page.Row(absl::StrCat(DTypeName(query), " queries over ", DTypeName(kv), " KV"),
               [&](auto& c) {
                 c.query_type = query;
                 c.kv_type = kv;
               });
    }
  }
}

void AddShapes(Page& page) {
  page.Section("Shapes");
  for (const int dim : {8, 64, 80, 100, 128, 256, 512, 2048}) {
    page.Row(absl::StrCat("Head dim ", dim), [&](auto& c) { SetDims(c, dim, dim); });
  }
  page.Row("MLA prefill, 192/128", [](auto& c) { SetDims(c, 192, 128); });
  page.Row("Absorbed MLA, 576/512", [](auto& c) { SetDims(c, 576, 512, true); });
  page.Row("Absorbed MLA, 576/512, fp8 KV", [](auto& c) {
    SetDims(c, 576, 512, true);
    c.kv_type = DType::kFloat8E4M3;
  });
  page.Row("Absorbed MLA, 512/512", [](auto& c) { SetDims(c, 512, 512, true); });
  page.Row("Absorbed MLA, 320/256", [](auto& c) { SetDims(c, 320, 256, true); });
  page.Row("One query head to a KV head", [](auto& c) { c.kv_heads = c.query_heads; });
  page.Row("71 query heads to a KV head", [](auto& c) { c.query_heads = 71 * c.kv_heads; });
}

void AddLayoutsAndMasks(Page& page) {
  page.Section("Cache layouts");
  for (const int size : {1, 16, 48, 256}) {
    page.Row(absl::StrCat("Page size ", size), [&](auto& c) { c.page_size = size; });
  }
  page.Row("CSR page table", [](auto& c) { c.table_form = PageTableForm::kCsr; });
  page.Row("A pointer for each page", [](auto& c) { c.table_form = PageTableForm::kPointers; });
  page.Row("Ragged K and V, no pages", [](auto& c) { c.table_form = PageTableForm::kRagged; });
  page.Section("Masks and repeatability");
  page.Row("No mask", [](auto& c) { c.causal = false; });
  page.Row("Sliding window", [](auto& c) { c.window = {.left = 4095, .right = 0}; });
  page.Row("`batch_invariant`", [](auto& c) { c.batch_invariant = true; });
}

void SetFormat(AttentionConfig& config, const PackedFormat& format, int max_entries) {
  SetDims(config, format.key.elements(), format.value_dim, true);
  config.kv_type = DType::kFloat8E4M3;
  config.kv_format = format.format;
  config.selection.max_entries = max_entries;
}

void AddSparse(Page& page) {
  page.Section("Selections and packed formats");
  page.Row("Selection of tokens", [](auto& c) { c.selection = {.max_entries = 2048}; });
  page.Row("Selection of blocks of 128", [](auto& c) { c.selection = {16, 128}; });
  page.Row("Selection over absorbed MLA, 576/512", [](auto& c) {
    SetDims(c, 576, 512, true);
    c.selection = {.max_entries = 2048};
  });
  page.Row("Selection of slots in two caches, 512/512", [](auto& c) {
    SetDims(c, 512, 512, true);
    c.selection = {.max_entries = 128, .slots = true, .max_extra_entries = 1024};
  });
  for (const PackedFormat& format : kPackedFormatTable) {
    const std::string name = absl::StrCat("`", format.name, "`");
    if (!format.is_index) {
      page.Row(name, [&](auto& c) { SetFormat(c, format, 0); });
      page.Row("Selection over " + name, [&](auto& c) { SetFormat(c, format, 2048); });
      continue;
    }
    for (const int k : {2048, 8192}) {
      page.Row(absl::StrCat("`TopKeys` over ", name, ", k of ", k),
               [&](auto& c) { SetFormat(c, format, k); });
    }
    page.Row("`TopKeys` with 128 heads", [&](auto& c) {
      SetFormat(c, format, 2048);
      c.query_heads = 128;
    });
  }
}

}  // namespace
}  // namespace quire

int main() {
  quire::Page page;
  quire::AddTypes(page);
  quire::AddShapes(page);
  quire::AddLayoutsAndMasks(page);
  quire::AddSparse(page);
  page.Print();
}
