#include "bench/harness/case_layout.h"

#include <algorithm>
#include <map>
#include <numeric>
#include <random>
#include <span>
#include <utility>

#include "backend/kv_format.h"

namespace quire {
namespace {

constexpr int32_t kModelContext = 128 * 1024;  // What an engine prepares its steps for.

std::vector<int32_t> Offsets(const std::vector<int32_t>& lengths) {
  std::vector<int32_t> offsets(lengths.size() + 1);
  std::partial_sum(lengths.begin(), lengths.end(), offsets.begin() + 1);
  return offsets;
}

int64_t CountPages(KeySpan keys, int32_t page_size) {
  return keys.begin == keys.end ? 0 : (keys.end - 1) / page_size + 1 - keys.begin / page_size;
}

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
    table_width = static_cast<int32_t>(CountPages({0, limits.max_kv_len}, page_size));
  }
  if (workload.as_step && !workload.one_call) {
    limits.max_kv_len = std::max(limits.max_kv_len, kModelContext);
  }
  if (table_width == 0) {
    num_pages = kv_offsets.back();
  } else {
    for (const auto& [owner, keys] : KeysInUse(workload)) num_pages += CountPages(keys, page_size);
  }
  const int64_t rows = num_pages * page_size * config.kv_heads;
  const KvFormat format = FormatOf(config);
  key_elements = rows * format.key.bytes() / format.stride_bytes;
  value_elements = rows * format.value.bytes() / format.stride_bytes;
}

void CaseLayout::ShufflePages(const Workload& workload) {
  if (table_width == 0) return;
  std::vector<int32_t> pages(num_pages);
  std::iota(pages.begin(), pages.end(), 0);
  std::ranges::shuffle(pages, std::mt19937(num_pages));

  const std::map<std::pair<int, int>, KeySpan> in_use = KeysInUse(workload);
  std::map<std::pair<int, int>, std::span<const int32_t>> pages_of;
  std::span<const int32_t> unused = pages;
  for (const auto& [owner, keys] : in_use) {
    pages_of[owner] = unused.first(CountPages(keys, page_size));
    unused = unused.subspan(pages_of[owner].size());
  }
  table.assign(int64_t{limits.max_sequences} * table_width, -1);
  for (int s = 0; s < limits.max_sequences; ++s) {
    for (const KeyRun& run : KeyRuns(workload, s)) {
      const int64_t first = int64_t{s} * table_width + in_use.at(run.owner).begin / page_size;
      std::ranges::copy(pages_of[run.owner], table.begin() + first);
    }
  }
}

int64_t CaseLayout::Slot(int sequence, int64_t position) const {
  if (table_width == 0) return kv_offsets[sequence] + position;
  const int64_t page = table[int64_t{sequence} * table_width + position / page_size];
  return page * page_size + position % page_size;
}

}  // namespace quire
