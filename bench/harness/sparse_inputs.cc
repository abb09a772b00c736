#include "bench/harness/sparse_inputs.h"

#include <algorithm>
#include <random>
#include <span>
#include <utility>

#include "backend/kv_format.h"
#include "util/status_macros.h"

namespace quire {
namespace {

// Over 32K of an indexer's keys, so that few of a sequence's scores tie.
constexpr int64_t kBlockElements = 8 << 20;

}  // namespace

PackedPages::PackedPages(const AttentionConfig& config, int64_t num_pages, const NormalData& data)
    : key_dim_(config.key_dim) {
  const KvFormat format = FormatOf(config);
  const int64_t page_size = config.page_size;
  const int64_t pages = std::min(kBlockElements / (page_size * key_dim_), num_pages + 1) | 1;
  stored_.resize(pages * page_size * format.head_bytes());
  keys_.resize(pages * page_size * key_dim_);
  for (int64_t slot = 0; slot < pages * page_size; ++slot) {
    std::byte* page = &stored_[(slot - slot % page_size) * format.head_bytes()];
    const TokenPlace place = format.Place(slot % page_size, format.head_bytes(), page_size);
    const std::span key = std::span(keys_).subspan(slot * key_dim_, key_dim_);
    format.key.Store({data.Row(slot * key_dim_), key.size()}, page + place.row,
                     page + place.scales);
    format.key.Load(page + place.row, key, page + place.scales);
  }
}

absl::Status PackedPages::Fill(std::byte* destination, size_t bytes, Device& device,
                               Stream stream) const {
  QUIRE_RETURN_IF_ERROR(
      device.Copy(destination, stored_.data(), std::min(bytes, stored_.size()), stream));
  for (size_t done = stored_.size(); done < bytes; done *= 2) {
    QUIRE_RETURN_IF_ERROR(
        device.Copy(destination + done, destination, std::min(done, bytes - done), stream));
  }
  return absl::OkStatus();
}

std::vector<int32_t> RandomEntries(const Workload& workload) {
  const SelectionShape& shape = workload.config.selection;
  std::vector<int32_t> entries(QueryTokens(workload) * shape.max_entries, -1);
  std::mt19937 random(shape.max_entries);
  int32_t* list = entries.data();
  for (int s = 0; s < std::ssize(workload.q_lens); ++s) {
    std::vector<int32_t> candidates;
    for (int query = 0; query < workload.q_lens[s]; ++query, list += shape.max_entries) {
      const int64_t end = VisibleKeys(workload, s, query).end;
      while (std::ssize(candidates) * shape.span < end) {
        candidates.push_back(static_cast<int32_t>(candidates.size()));
      }
      // The first steps of a shuffle.
      for (size_t i = 0; i < std::min<size_t>(shape.max_entries, candidates.size()); ++i) {
        std::swap(candidates[i], candidates[i + random() % (candidates.size() - i)]);
        list[i] = candidates[i];
      }
    }
  }
  return entries;
}

}  // namespace quire
