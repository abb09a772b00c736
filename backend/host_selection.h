// Reads a selection whose lists are in host memory.

#pragma once

#include <algorithm>
#include <cstdint>

#include "backend/host_batch.h"
#include "quire/types.h"

namespace quire {

// The config under which `extra` would be the only cache and lists.
constexpr AttentionConfig ExtraConfig(AttentionConfig config, const ExtraKeys& extra) {
  if (config.table_form != PageTableForm::kRagged) config.table_form = PageTableForm::kTable;
  config.page_size = extra.page_size;
  config.selection = {.max_entries = config.selection.max_extra_entries, .slots = true};
  return config;
}

// The keys that one list names, in its order, without those that are skipped. It refers to its
// arguments, which must outlive it.
class SelectedKeys {
 public:
  SelectedKeys(const AttentionConfig& config, const HostSequence& sequence, const KvCache& cache,
               const Selection& selection, int64_t query, int64_t kv_head)
      : config_(&config),
        sequence_(&sequence),
        cache_(&cache),
        entry_(selection.entries.data + sequence.RowOffset(selection.entries, query, kv_head)),
        entries_left_(config.selection.max_entries) {
    if (const Rows<const int32_t>& counts = selection.counts; counts.data != nullptr) {
      entries_left_ =
          std::clamp(counts.data[sequence.RowOffset(counts, query, kv_head)], 0, entries_left_);
    }
    const int64_t page_size = config.table_form == PageTableForm::kRagged ? 1 : config.page_size;
    allowed_ = config.selection.slots ? KeyRange{.end = cache.num_pages * page_size}
                                      : sequence.VisibleKeys(query);
  }

  // The next key, or null ones after the last.
  TokenAddress Next() {
    const int64_t span = config_->selection.span;
    for (; run_.begin >= run_.end; ++entry_, --entries_left_) {
      if (entries_left_ == 0) return {};
      run_ = {.begin = std::max(*entry_ * span, allowed_.begin),
              .end = std::min((*entry_ * span) + span, allowed_.end)};
    }
    const int64_t key = run_.begin++;
    return config_->selection.slots ? LocateSlot(*config_, *cache_, key)
                                    : sequence_->Locate(*cache_, key);
  }

 private:
  const AttentionConfig* config_;
  const HostSequence* sequence_;
  const KvCache* cache_;
  const int32_t* entry_;
  int32_t entries_left_;
  KeyRange allowed_;
  KeyRange run_;  // What is left of the latest entry's keys.
};

}  // namespace quire
