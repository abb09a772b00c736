#include "backend/conformance/paging.h"

#include <algorithm>
#include <array>
#include <map>
#include <numeric>
#include <utility>

#include "backend/conformance/key_ranges.h"
#include "backend/conformance/random.h"
#include "backend/kv_format.h"

namespace quire::conformance {
namespace {

constexpr int kSparePages = 2;
constexpr int kSpareRows = 3;
constexpr int kSpareTokens = 5;
constexpr int64_t kHugeEntry = 0x7FFFFF00;
constexpr int64_t kPointerOffset = 128;

// Without key ranges, no query sees, and no append writes, a position below this one.
int FirstNeededPosition(const Scenario& scenario, const Sequence& sequence) {
  if (sequence.q_len == 0) return sequence.kv_len;
  const int first_query = sequence.kv_len - sequence.q_len;
  const int left = scenario.config.window.left;
  const int first_seen = std::max(sequence.kv_start, left < 0 ? 0 : first_query - left);
  return scenario.append ? std::min(first_seen, first_query) : first_seen;
}

// Whether a query sees, or an append writes, any of `positions`.
bool IsNeeded(const Scenario& scenario, int s, Bounds positions) {
  const Sequence& sequence = scenario.sequences[s];
  if (!scenario.has_ranges()) return positions.last >= FirstNeededPosition(scenario, sequence);
  if (sequence.q_len == 0) return false;
  if (scenario.append && positions.last >= sequence.kv_len - sequence.q_len) return true;
  return std::max(positions.first, SeenKeys(scenario, s, 0).first) <=
         std::min(positions.last, SeenKeys(scenario, s, sequence.q_len - 1).last);
}

std::vector<int64_t> Permutation(int64_t count, uint64_t seed) {
  std::vector<int64_t> order(count);
  std::iota(order.begin(), order.end(), 0);
  Random(seed).Shuffle(order);
  return order;
}

const void* const* UploadPointers(const std::vector<int64_t>& entries, const CacheTensor& tensor,
                                  const AttentionConfig& config, DeviceMemory& memory) {
  std::vector<const void*> pointers(entries.size());
  for (size_t i = 0; i < entries.size() && tensor.data != nullptr; ++i) {
    if (entries[i] < 0 || entries[i] == kHugeEntry) continue;
    pointers[i] = static_cast<const std::byte*>(tensor.data) +
                  (entries[i] * tensor.page_stride * FormatOf(config).stride_bytes) -
                  kPointerOffset;
  }
  return memory.Upload(pointers);
}

}  // namespace

Paging::Paging(const Scenario& scenario) : scenario_(&scenario), pages_(scenario.size()) {
  if (scenario.config.table_form == PageTableForm::kRagged) {
    PackRagged();
  } else {
    AssignPages();
  }
}

void Paging::PackRagged() {
  const int spare = scenario_->omit_kv_lens ? 0 : kSpareTokens;
  ragged_offsets_ = {spare};
  for (int s = 0; s < scenario_->size(); ++s) {
    ragged_offsets_.push_back(ragged_offsets_.back() + std::ssize(scenario_->HeldPositions(s)) +
                              spare);
  }
  pool_pages_ = std::max<int64_t>(ragged_offsets_.back(), scenario_->capacity.pages);
}

void Paging::AssignPages() {
  const int64_t page_size = scenario_->config.page_size;
  std::map<std::pair<int, int64_t>, int64_t> prefix_pages;
  int64_t used = 0;
  for (int s = 0; s < scenario_->size(); ++s) {
    const Sequence& sequence = scenario_->sequences[s];
    const std::vector<int> held = scenario_->HeldPositions(s);
    for (int64_t key = 0; key < std::ssize(held); key += page_size) {
      int64_t& page = pages_[s].emplace_back(kAbsent);
      const int last = held[std::min(key + page_size, std::ssize(held)) - 1];
      if (!IsNeeded(*scenario_, s, {held[key], last})) continue;
      const std::optional<int> prefix =
          sequence.PrefixAt(((key + page_size) * scenario_->shard.world_size) - 1);
      page = prefix ? prefix_pages.try_emplace({*prefix, key}, used).first->second : used;
      if (page == used) ++used;
    }
  }
  pool_pages_ = std::max<int64_t>(used + kSparePages, scenario_->capacity.pages);
  std::vector<int64_t> order = Permutation(pool_pages_, scenario_->seed);
  // Page 0 holds poison, since a kernel that clamps a bad entry would land there.
  std::swap(*std::ranges::find(order, 0), order.back());
  spare_page_ = order.back();
  for (std::vector<int64_t>& pages : pages_) {
    for (int64_t& page : pages) page = page == kAbsent ? kAbsent : order[page];
  }
}

int64_t Paging::Slot(int sequence, int64_t key) const {
  if (!ragged_offsets_.empty()) return ragged_offsets_[sequence] + key;
  const int64_t page_size = scenario_->config.page_size;
  const int64_t page = pages_[sequence][key / page_size];
  return page == kAbsent ? kAbsent : (page * page_size) + (key % page_size);
}

int64_t Paging::TableWidth() const {
  int64_t width = std::max(scenario_->capacity.table_width, 1);
  for (const std::vector<int64_t>& pages : pages_) width = std::max(width, std::ssize(pages));
  return width;
}

int64_t Paging::Entry(const Pool& pool, int sequence, int64_t page) const {
  if (page < std::ssize(pages_[sequence]) && pages_[sequence][page] != kAbsent) {
    return pool.PageId(pages_[sequence][page]);
  }
  const std::array<int64_t, 3> garbage = {-1, kHugeEntry, pool.PageId(spare_page_)};
  return garbage[(sequence + page) % garbage.size()];
}

PageTable Paging::UploadWithOffsets(const Pool& pool, DeviceMemory& memory) const {
  const bool wide = scenario_->int64_indices;
  if (!ragged_offsets_.empty()) return {.offsets = memory.UploadIndices(ragged_offsets_, wide)};
  std::vector<int64_t> entries;
  std::vector<int64_t> offsets = {0};
  for (int s = 0; s < scenario_->size(); ++s) {
    const int64_t count = std::ssize(pages_[s]) + (scenario_->omit_kv_lens ? 0 : s % 2);
    for (int64_t page = 0; page < count; ++page) entries.push_back(Entry(pool, s, page));
    offsets.push_back(std::ssize(entries));
  }
  const size_t room = static_cast<size_t>(scenario_->capacity.table_width + 1) * scenario_->size();
  entries.resize(std::max(entries.size(), room), kHugeEntry);
  return {.entries = memory.UploadIndices(entries, wide),
          .offsets = memory.UploadIndices(offsets, wide),
          .num_entries = std::ssize(entries)};
}

PageTable Paging::UploadWithRows(const Pool& pool, KvCache& cache, DeviceMemory& memory) const {
  const Scenario& scenario = *scenario_;
  const int64_t per_page = scenario.holds_slots ? scenario.config.page_size : 1;
  const int spare_rows = scenario.indirect_rows ? kSpareRows : 0;
  PageTable table = {.row_stride = (TableWidth() * per_page) + spare_rows,
                     .width = static_cast<int32_t>(TableWidth() * per_page),
                     .holds_slots = scenario.holds_slots};
  std::vector<int64_t> rows = Permutation(scenario.size() + spare_rows, scenario.seed);
  std::vector<int64_t> entries(rows.size() * table.row_stride, kHugeEntry);
  for (int s = 0; s < scenario.size(); ++s) {
    const int64_t start = (scenario.indirect_rows ? rows[s] : s) * table.row_stride;
    for (int64_t column = 0; column < table.width; ++column) {
      const int64_t id = Entry(pool, s, column / per_page);
      const bool in_pool = id >= 0 && id != kHugeEntry;
      entries[start + column] = in_pool ? (id * per_page) + (column % per_page) : id;
    }
  }
  if (scenario.indirect_rows) {
    table.num_rows = static_cast<int32_t>(rows.size());
    rows.resize(scenario.size());
    table.rows = memory.UploadIndices(rows, scenario.int64_indices);
  }
  if (scenario.config.table_form == PageTableForm::kTable) {
    // A table of slots is int32 beside int64 rows and lengths, as in SGLang.
    table.entries = memory.UploadIndices(entries, scenario.int64_indices && !scenario.holds_slots);
    return table;
  }
  table.key_pages = UploadPointers(entries, cache.keys, scenario.config, memory);
  if (!scenario.config.latent) {
    table.value_pages = UploadPointers(entries, cache.values, scenario.config, memory);
  }
  cache.keys.data = cache.values.data = nullptr;
  cache.num_pages = 0;
  cache.pointer_offset = kPointerOffset;
  return table;
}

PageTable Paging::Upload(const Pool& pool, KvCache& cache, DeviceMemory& memory) const {
  if (scenario_->config.selection.slots) return {};
  const PageTableForm form = scenario_->config.table_form;
  if (form == PageTableForm::kCsr || form == PageTableForm::kRagged) {
    return UploadWithOffsets(pool, memory);
  }
  return UploadWithRows(pool, cache, memory);
}

}  // namespace quire::conformance
