#include "backend/conformance/list_upload.h"

#include <algorithm>
#include <limits>
#include <span>
#include <vector>

#include "backend/conformance/contents.h"
#include "backend/conformance/lists.h"
#include "backend/conformance/trial.h"

namespace quire::conformance {
namespace {

// An entry beyond the sequence lies as far beyond the cache.
// REQUIRES: the span divides the page size and the sequence's length.
int32_t AsSlots(int32_t entry, const Scenario& scenario, int sequence, const Paging& paging,
                const Pool& pool) {
  if (entry < 0) return entry;
  const int64_t span = scenario.config.selection.span;
  const int64_t past_end = (entry * span) - scenario.sequences[sequence].kv_len;
  const int64_t slot = past_end >= 0 ? pool.EndSlotId() + past_end
                                     : pool.SlotId(paging.Slot(sequence, entry * span));
  return static_cast<int32_t>(std::min<int64_t>(slot / span, std::numeric_limits<int32_t>::max()));
}

}  // namespace

Selection UploadLists(const Scenario& scenario, const TokenRows& tokens, const Paging& paging,
                      const Pool& pool, DeviceMemory& memory) {
  const SelectionShape& shape = scenario.config.selection;
  const int heads = scenario.lists.shared ? 1 : scenario.config.kv_heads;
  RowTensor entries(tokens, scenario.row_layout, kIndexType, heads, shape.max_entries);
  RowTensor counts(tokens, scenario.row_layout, kIndexType, heads, 1);
  std::vector<int32_t> row(shape.max_entries);
  std::vector<int32_t> sequence_counts(scenario.size());
  for (int s = 0; s < scenario.size(); ++s) {
    for (int token = 0; token < scenario.sequences[s].q_len; ++token) {
      for (int head = 0; head < heads; ++head) {
        const KeyList list(scenario, s, token, head);
        for (int i = 0; i < shape.max_entries; ++i) {
          row[i] = shape.slots ? AsSlots(list.Entry(i), scenario, s, paging, pool) : list.Entry(i);
        }
        entries.StoreIndices(s, token, head, row);
        sequence_counts[s] = list.count();
        counts.StoreIndices(s, token, head, std::span(sequence_counts).subspan(s, 1));
      }
    }
  }
  Selection selection = {.entries = entries.Upload<const int32_t>(memory)};
  if (scenario.lists.counts == Sharing::kSeparate) {
    selection.counts = counts.Upload<const int32_t>(memory);
  } else if (scenario.lists.counts == Sharing::kShared) {
    selection.counts = {.data = memory.Upload(sequence_counts), .sequence_stride = 1};
  }
  if (scenario.lists.shared) selection.entries.head_stride = selection.counts.head_stride = 0;
  return selection;
}

ExtraKeys UploadExtraKeys(const Scenario& scenario, const TokenRows& tokens, DeviceMemory& memory) {
  const Scenario extra = scenario.Extra();
  const Contents contents(extra);
  const Paging paging(extra);
  Pool pool(extra, paging.pool_pages());
  for (int s = 0; s < extra.size(); ++s) {
    for (int position = 0; position < extra.sequences[s].kv_len; ++position) {
      const int64_t slot = paging.Slot(s, position);
      if (slot != Paging::kAbsent) StoreToken(extra, contents, s, position, slot, pool);
    }
  }
  ExtraKeys keys = {.cache = pool.Upload(memory), .page_size = extra.config.page_size};
  UploadScales(extra, contents, keys.cache, memory);
  keys.selection = UploadLists(extra, tokens, paging, pool, memory);
  return keys;
}

}  // namespace quire::conformance
