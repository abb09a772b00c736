#include "bench/harness/case_layout.h"

#include <algorithm>
#include <numeric>
#include <random>

namespace quire {
namespace {

std::vector<int32_t> Offsets(const std::vector<int32_t>& lengths) {
  std::vector<int32_t> offsets(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), offsets.begin() + 1);
  return offsets;
}

int32_t PagesFor(int32_t tokens, int32_t page_size) { return (tokens - 1) / page_size + 1; }

}  // namespace

CaseLayout::CaseLayout(const Workload& workload, int32_t kv_limit)
    : q_offsets(Offsets(workload.q_lens)), kv_offsets(Offsets(workload.kv_lens)) {
  const AttentionConfig& config = workload.config;
  limits = {.max_sequences = static_cast<int32_t>(workload.q_lens.size()),
            .max_tokens = q_offsets.back(),
            .max_query_len = std::ranges::max(workload.q_lens),
            .max_kv_len = std::max(kv_limit, std::ranges::max(workload.kv_lens))};
  if (config.table_form != PageTableForm::kRagged) {
    page_size = config.page_size;
    table_width = PagesFor(limits.max_kv_len, page_size);
  }
  const int32_t shared_pages = workload.shared_prefix / page_size;
  num_pages = shared_pages;
  for (const int32_t length : workload.kv_lens) {
    num_pages += PagesFor(length, page_size) - shared_pages;
  }
  const int64_t rows = num_pages * page_size * config.kv_heads;
  key_elements = rows * config.key_dim;
  value_elements = config.latent ? 0 : rows * config.value_dim;
}

void CaseLayout::ShufflePages(const Workload& workload) {
  if (table_width == 0) return;
  std::vector<int32_t> pages(num_pages);
  std::iota(pages.begin(), pages.end(), 0);
  std::ranges::shuffle(pages, std::mt19937(num_pages));

  table.assign(int64_t{limits.max_sequences} * table_width, -1);
  const int32_t shared_pages = workload.shared_prefix / page_size;
  int64_t next = shared_pages;
  for (int64_t s = 0; s < limits.max_sequences; ++s) {
    for (int32_t j = 0; j < PagesFor(workload.kv_lens[s], page_size); ++j) {
      table[s * table_width + j] = pages[j < shared_pages ? j : next++];
    }
  }
}

int64_t CaseLayout::Slot(int sequence, int64_t position) const {
  if (table_width == 0) return kv_offsets[sequence] + position;
  const int64_t page = table[int64_t{sequence} * table_width + position / page_size];
  return page * page_size + position % page_size;
}

}  // namespace quire
