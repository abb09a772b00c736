#include "backend/host_batch.h"

#include <algorithm>
#include <bit>

#include "backend/kv_format.h"

namespace quire {
namespace {

int64_t RowStart(const Batch& batch, int64_t sequence) {
  return batch.q_offsets ? batch.q_offsets[sequence]
                         : sequence * (batch.num_tokens / batch.num_sequences);
}

int64_t KvLength(const AttentionConfig& config, const Batch& batch, int64_t sequence) {
  if (config.selection.slots) return 0;
  if (batch.kv_lens) return batch.kv_lens[sequence] + batch.kv_len_offset;
  const int64_t entries = batch.pages.offsets[sequence + 1] - batch.pages.offsets[sequence];
  return config.table_form == PageTableForm::kCsr ? entries * config.page_size : entries;
}

TokenAddress LocateInPage(const AttentionConfig& config, const KvCache& cache, int64_t page,
                          int64_t token) {
  const KvFormat format = FormatOf(config);
  const auto locate = [&](const CacheTensor& tensor, int64_t TokenPlace::* part) {
    return static_cast<std::byte*>(tensor.data) +
           (page * tensor.page_stride * format.stride_bytes) +
           format.Place(token, tensor.token_stride, config.page_size).*part + cache.pointer_offset;
  };
  return {.key = locate(cache.keys, &TokenPlace::row),
          .value = locate(config.latent ? cache.keys : cache.values, &TokenPlace::row),
          .scales = format.packed() ? locate(cache.keys, &TokenPlace::scales) : nullptr};
}

}  // namespace

HostSequence::HostSequence(const AttentionConfig& config, const Batch& batch, int32_t index)
    : config_(&config),
      batch_(&batch),
      index_(index),
      first_token_(RowStart(batch, index)),
      q_len_(batch.q_lens ? batch.q_lens[index] : RowStart(batch, index_ + 1) - first_token_),
      kv_len_(KvLength(config, batch, index)),
      total_len_(batch.shard.world_size > 1 ? batch.shard.total_lens[index] : kv_len_) {}

int64_t HostSequence::QueryPosition(int64_t query) const {
  if (!has_tree()) return RowPosition(query);
  const uint64_t earlier = (uint64_t{1} << query) - 1;
  return RowPosition(std::popcount(batch_->tree_mask[first_token_ + query] & earlier));
}

int64_t HostSequence::KeyPosition(int64_t key) const {
  if (has_tree() && key >= first_new_key()) return QueryPosition(key - first_new_key());
  const ContextShard& shard = batch_->shard;
  if (shard.world_size == 1) return key;
  const int64_t run = (key / shard.interleave * shard.world_size) + shard.rank;
  return (run * shard.interleave) + (key % shard.interleave);
}

int64_t HostSequence::KeysBelow(int64_t position) const {
  const ContextShard& shard = batch_->shard;
  const int64_t run = shard.interleave;
  const int64_t period = run * shard.world_size;
  return (position / period * run) +
         std::clamp<int64_t>((position % period) - (shard.rank * run), 0, run);
}

KeyRange HostSequence::KeysAround(int64_t first, int64_t last) const {
  const Window& window = config_->window;
  int64_t begin = batch_->kv_starts ? batch_->kv_starts[index_] : 0;
  if (window.left >= 0) begin = std::max(begin, first - window.left);
  int64_t end = total_len_;
  if (config_->causal) end = std::min(end, last + 1);
  if (window.right >= 0 && !has_tree()) end = std::min(end, last + window.right + 1);
  return {.begin = KeysBelow(begin), .end = KeysBelow(std::max(begin, end))};
}

KeyRange HostSequence::KeysInRanges(int64_t first, int64_t last) const {
  const KeyRanges& ranges = batch_->key_ranges;
  const int64_t start = batch_->kv_starts ? batch_->kv_starts[index_] : 0;
  const int64_t begin = std::min(std::max(ranges.first[first_token_ + first], start), kv_len_);
  return {.begin = begin,
          .end = std::clamp(ranges.last[first_token_ + last], begin - 1, kv_len_ - 1) + 1};
}

KeyRange HostSequence::VisibleKeys(int64_t query) const {
  if (batch_->key_ranges) return KeysInRanges(query, query);
  // No draft lies at a later position than its row, so the left edge cuts off none that it should
  // not. The drafts that the window hides beyond that are no range, and HiddenDrafts has them.
  return KeysAround(QueryPosition(query), RowPosition(query));
}

uint64_t HostSequence::HiddenDrafts(int64_t query) const {
  if (!has_tree()) return 0;
  uint64_t hidden = ~batch_->tree_mask[first_token_ + query];
  const Window& window = config_->window;
  for (int64_t draft = 0; window != Window{} && draft < q_len_; ++draft) {
    const int64_t behind = QueryPosition(query) - QueryPosition(draft);
    if ((window.left >= 0 && behind > window.left) ||
        (window.right >= 0 && -behind > window.right)) {
      hidden |= uint64_t{1} << draft;
    }
  }
  return hidden;
}

KeyRange HostSequence::VisibleKeys(int64_t first, int64_t last) const {
  if (batch_->key_ranges) return KeysInRanges(first, last);
  const KeyRange keys = KeysAround(RowPosition(has_tree() ? 0 : first), RowPosition(last));
  const int64_t end = std::min(keys.end, kv_len_);
  return {.begin = std::min(keys.begin, end), .end = end};
}

KeyRange HostSequence::VisibleKeys() const {
  return q_len_ == 0 ? KeyRange() : VisibleKeys(0, q_len_ - 1);
}

int64_t HostSequence::EntryIndex(int64_t page) const {
  const PageTable& table = batch_->pages;
  if (config_->table_form == PageTableForm::kCsr) return table.offsets[index_] + page;
  const int64_t row = table.rows ? table.rows[index_] : index_;
  return (row * table.row_stride) + (table.holds_slots ? page * config_->page_size : page);
}

int64_t HostSequence::PageId(int64_t page) const {
  const int64_t entry = batch_->pages.entries[EntryIndex(page)];
  if (entry < 0) return -1;
  return batch_->pages.holds_slots ? entry / config_->page_size : entry;
}

TokenAddress HostSequence::Locate(const KvCache& cache, int64_t key) const {
  const PageTable& table = batch_->pages;
  if (config_->table_form == PageTableForm::kRagged) {
    return LocateSlot(*config_, cache, table.offsets[index_] + key);
  }
  const int64_t page = key / config_->page_size;
  const int64_t token = key % config_->page_size;
  if (config_->table_form != PageTableForm::kPointers) {
    const int64_t id = PageId(page);
    if (id < 0 || id >= cache.num_pages) return {};
    return LocateInPage(*config_, cache, id, token);
  }
  KvCache one_page = cache;
  const int64_t entry = EntryIndex(page);
  // The table is const because most calls only read; an append writes through it.
  one_page.keys.data = const_cast<void*>(table.key_pages[entry]);
  one_page.values.data =
      config_->latent ? one_page.keys.data : const_cast<void*>(table.value_pages[entry]);
  if (one_page.keys.data == nullptr || one_page.values.data == nullptr) return {};
  return LocateInPage(*config_, one_page, 0, token);
}

TokenAddress LocateSlot(const AttentionConfig& config, const KvCache& cache, int64_t slot) {
  const bool ragged = config.table_form == PageTableForm::kRagged;
  const int64_t page = ragged ? slot : slot / config.page_size;
  if (slot < 0 || page >= cache.num_pages) return {};
  return ragged ? LocateInPage(config, cache, 0, slot)
                : LocateInPage(config, cache, page, slot % config.page_size);
}

}  // namespace quire
