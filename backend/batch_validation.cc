// The checks of a batch: first its shape, then the values in its arrays.

#include "backend/batch_validation.h"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <limits>
#include <vector>

#include "backend/field_checks.h"
#include "backend/host_batch.h"
#include "quire/validation.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace quire {
namespace {

absl::Status CheckWithin(const char* name, int64_t value, const char* bound_name, int64_t bound) {
  if (value >= 0 && value <= bound) return absl::OkStatus();
  return InvalidArgument("%s is %d; it must be from 0 to %s, which is %d", name, value, bound_name,
                         bound);
}

absl::Status CheckElementWithin(const char* name, IndexArray array, int64_t index,
                                const char* bound_name, int64_t bound) {
  if (array[index] >= 0 && array[index] <= bound) return absl::OkStatus();
  return InvalidArgument("%s[%d] is %d; it must be from 0 to %s, which is %d", name, index,
                         array[index], bound_name, bound);
}

absl::Status Missing(const char* name, const char* reader) {
  return InvalidArgument("%s is null, but %s needs it", name, reader);
}

bool HasRows(const AttentionConfig& config) {
  return config.table_form == PageTableForm::kTable ||
         config.table_form == PageTableForm::kPointers;
}

absl::Status CheckTableWithRows(const AttentionConfig& config, const Batch& batch) {
  const PageTable& table = batch.pages;
  if (!batch.kv_lens) return Missing("kv_lens", "a table with rows");
  if (table.width < 0 || table.row_stride < 0) {
    return InvalidArgument("pages.width is %d and pages.row_stride is %d; neither may be negative",
                           table.width, table.row_stride);
  }
  if (table.rows && table.num_rows < 1) {
    return InvalidArgument("pages.num_rows is %d; with pages.rows, give the table's row count",
                           table.num_rows);
  }
  if (table.width == 0) return absl::OkStatus();
  if (config.table_form == PageTableForm::kTable) {
    return table.entries ? absl::OkStatus() : Missing("pages.entries", "kTable");
  }
  if (table.key_pages == nullptr) return Missing("pages.key_pages", "kPointers");
  if (table.value_pages == nullptr && !config.latent) {
    return Missing("pages.value_pages", "kPointers");
  }
  return absl::OkStatus();
}

absl::Status CheckTableWithOffsets(const AttentionConfig& config, const Batch& batch) {
  const PageTable& table = batch.pages;
  if (!table.offsets) return Missing("pages.offsets", "kCsr or kRagged");
  if (table.rows) return InvalidArgument("pages.rows is set; it is for kTable and kPointers only");
  if (!batch.kv_lens && batch.kv_len_offset != 0) {
    return InvalidArgument("kv_len_offset is %d, but there are no kv_lens to add it to; pass them",
                           batch.kv_len_offset);
  }
  if (config.table_form == PageTableForm::kRagged) return absl::OkStatus();
  if (table.num_entries < 0) {
    return InvalidArgument("pages.num_entries is %d; give the length of pages.entries",
                           table.num_entries);
  }
  return table.entries || table.num_entries == 0 ? absl::OkStatus()
                                                 : Missing("pages.entries", "kCsr");
}

absl::Status CheckShard(const Batch& batch) {
  const ContextShard& shard = batch.shard;
  if (shard.world_size < 1 || shard.interleave < 1) {
    return InvalidArgument("shard.world_size is %d and shard.interleave is %d; both start at 1",
                           shard.world_size, shard.interleave);
  }
  QUIRE_RETURN_IF_ERROR(
      CheckWithin("shard.rank", shard.rank, "shard.world_size - 1", shard.world_size - 1));
  if (shard.world_size == 1) return absl::OkStatus();
  if (!shard.total_lens) return Missing("shard.total_lens", "a world_size above 1");
  if (batch.kv_starts || batch.tree_mask != nullptr) {
    return InvalidArgument("%s is set with shard.world_size %d; use one or the other",
                           batch.kv_starts ? "kv_starts" : "tree_mask", shard.world_size);
  }
  return absl::OkStatus();
}

// Slots find their keys without a table or a mask.
absl::Status CheckBatchOfSlots(const Batch& batch) {
  const PageTable& table = batch.pages;
  const char* unused = FirstSet({{"kv_lens", bool{batch.kv_lens}},
                                 {"kv_len_offset", batch.kv_len_offset != 0},
                                 {"kv_starts", bool{batch.kv_starts}},
                                 {"key_ranges", bool{batch.key_ranges}},
                                 {"pages.entries", bool{table.entries}},
                                 {"pages.key_pages", table.key_pages != nullptr},
                                 {"pages.offsets", bool{table.offsets}},
                                 {"pages.rows", bool{table.rows}},
                                 {"pages.holds_slots", table.holds_slots}});
  if (unused == nullptr) return absl::OkStatus();
  return InvalidArgument(
      "%s is set with selection.slots, which reads none; drop it, or list positions", unused);
}

// What key ranges, a selection and a packed format each need or exclude.
absl::Status CheckSparseOptions(const AttentionConfig& config, const Batch& batch) {
  const KeyRanges& ranges = batch.key_ranges;
  const char* option = FirstSet({{"key_ranges", bool{ranges}},
                                 {"selection.max_entries", config.selection.max_entries > 0},
                                 {"kv_format", config.kv_format != CacheFormat::kPlain}});
  if (option == nullptr) return absl::OkStatus();
  if (ranges && !ranges.first) return Missing("key_ranges.first", "key_ranges.last");
  if (ranges && !ranges.last) return Missing("key_ranges.last", "key_ranges.first");
  const char* excluded =
      FirstSet({{"tree_mask", batch.tree_mask != nullptr}, {"shard", batch.shard.world_size > 1}});
  if (excluded == nullptr) return absl::OkStatus();
  return InvalidArgument("%s is set with %s; use one or the other", excluded, option);
}

absl::Status CheckAscending(const char* name, IndexArray bounds, int32_t s,
                            const HostSequence& sequence) {
  for (int64_t query = 1; query < sequence.q_len(); ++query) {
    const int64_t token = sequence.first_token() + query;
    if (bounds[token] >= bounds[token - 1]) continue;
    return InvalidArgument(
        "%s[%d] is %d, after %d, in sequence %d; a bound must not decrease along a sequence", name,
        token, bounds[token], bounds[token - 1], s);
  }
  return absl::OkStatus();
}

absl::Status CheckQueryLength(const BatchLimits& limits, const Batch& batch, int64_t q_len) {
  if (batch.tree_mask != nullptr && q_len > kMaxTreeTokens) {
    return InvalidArgument("a sequence has %d queries, but tree_mask covers at most %d; send fewer",
                           q_len, kMaxTreeTokens);
  }
  return CheckWithin("a sequence's query length", q_len, "the plan's max_query_len",
                     limits.max_query_len);
}

absl::Status CheckOffsets(const char* name, IndexArray offsets, int32_t num_sequences,
                          const char* bound_name, int64_t bound) {
  for (int64_t s = 0; s <= num_sequences; ++s) {
    QUIRE_RETURN_IF_ERROR(CheckElementWithin(name, offsets, s, bound_name, bound));
    if (s > 0 && offsets[s] < offsets[s - 1]) {
      return InvalidArgument("%s[%d] is %d, after %d; offsets are running totals, so must ascend",
                             name, s, offsets[s], offsets[s - 1]);
    }
  }
  return absl::OkStatus();
}

// What HostSequence reads unchecked.
absl::Status CheckSequenceFields(const Batch& batch, int32_t s) {
  constexpr int64_t kLongest = std::numeric_limits<int32_t>::max();
  if (batch.q_lens) {
    const int64_t rows = batch.q_offsets ? batch.q_offsets[s + 1] - batch.q_offsets[s]
                                         : batch.num_tokens / batch.num_sequences;
    QUIRE_RETURN_IF_ERROR(CheckElementWithin("q_lens", batch.q_lens, s, "its rows of Q", rows));
  }
  if (batch.kv_lens &&
      (batch.kv_lens[s] < -int64_t{batch.kv_len_offset} || batch.kv_lens[s] > kLongest)) {
    return InvalidArgument("kv_lens[%d] is %d and kv_len_offset %d; their sum must be from 0 to %d",
                           s, batch.kv_lens[s], batch.kv_len_offset, kLongest);
  }
  if (batch.kv_starts) {
    QUIRE_RETURN_IF_ERROR(
        CheckElementWithin("kv_starts", batch.kv_starts, s, "the longest length", kLongest));
  }
  if (batch.shard.world_size > 1) {
    QUIRE_RETURN_IF_ERROR(CheckElementWithin("shard.total_lens", batch.shard.total_lens, s,
                                             "the longest length", kLongest));
  }
  if (!batch.pages.rows) return absl::OkStatus();
  return CheckElementWithin("pages.rows", batch.pages.rows, s, "pages.num_rows - 1",
                            batch.pages.num_rows - 1);
}

// The most keys that the table has room for in one sequence.
int64_t Capacity(const AttentionConfig& config, const PageTable& table, int32_t s) {
  const int64_t entries = HasRows(config) ? table.width : table.offsets[s + 1] - table.offsets[s];
  const bool entry_per_token = table.holds_slots || config.table_form == PageTableForm::kRagged;
  return entry_per_token ? entries : entries * config.page_size;
}

absl::Status CheckKvLength(const AttentionConfig& config, const Batch& batch, int32_t s,
                           const HostSequence& sequence) {
  const int64_t kv_len = sequence.kv_len();
  if (const int64_t room = Capacity(config, batch.pages, s); kv_len > room) {
    return InvalidArgument(
        "kv_lens[%d] gives %d keys, but %s has room for %d; reserve room for the new tokens too", s,
        kv_len, HasRows(config) ? "pages.width" : "its range of pages.offsets", room);
  }
  if (batch.shard.world_size == 1) return absl::OkStatus();
  if (const int64_t share = sequence.KeysBelow(batch.shard.total_lens[s]); kv_len != share) {
    return InvalidArgument(
        "kv_lens[%d] gives %d keys; it must be %d, rank %d's share of shard.total_lens[%d] = %d", s,
        kv_len, share, batch.shard.rank, s, batch.shard.total_lens[s]);
  }
  return absl::OkStatus();
}

absl::Status CheckPages(const AttentionConfig& config, const PageTable& table, int32_t s,
                        const HostSequence& sequence, KeyRange keys, const char* need,
                        int64_t num_pages) {
  if (config.table_form == PageTableForm::kRagged || keys.begin == keys.end) {
    return absl::OkStatus();
  }
  for (int64_t page = keys.begin / config.page_size; page * config.page_size < keys.end; ++page) {
    const int64_t entry = sequence.EntryIndex(page);
    if (config.table_form == PageTableForm::kPointers) {
      const bool has_keys = table.key_pages[entry] != nullptr;
      if (has_keys && (config.latent || table.value_pages[entry] != nullptr)) continue;
      return InvalidArgument("pages.%s is null for page %d of sequence %d, which %s",
                             has_keys ? "value_pages" : "key_pages", page, s, need);
    }
    if (const int64_t id = sequence.PageId(page); id < 0 || id >= num_pages) {
      return InvalidArgument(
          "pages.entries holds %d for page %d of sequence %d, which %s; the page table "
          "must name a page from 0 to cache.num_pages - 1 there",
          table.entries[entry], page, s, need);
    }
  }
  return absl::OkStatus();
}

absl::Status CheckHostValues(const AttentionConfig& config, const BatchLimits& limits,
                             const Batch& batch, int64_t num_pages) {
  if (batch.q_offsets) {
    QUIRE_RETURN_IF_ERROR(CheckOffsets("q_offsets", batch.q_offsets, batch.num_sequences,
                                       "num_tokens", batch.num_tokens));
  }
  if (!HasRows(config) && !config.selection.slots) {
    const bool csr = config.table_form == PageTableForm::kCsr;
    QUIRE_RETURN_IF_ERROR(CheckOffsets("pages.offsets", batch.pages.offsets, batch.num_sequences,
                                       csr ? "pages.num_entries" : "cache.num_pages",
                                       csr ? batch.pages.num_entries : num_pages));
  }
  for (int32_t s = 0; s < batch.num_sequences; ++s) {
    QUIRE_RETURN_IF_ERROR(CheckSequenceFields(batch, s));
    const HostSequence sequence(config, batch, s);
    QUIRE_RETURN_IF_ERROR(CheckQueryLength(limits, batch, sequence.q_len()));
    if (config.selection.slots) continue;
    QUIRE_RETURN_IF_ERROR(CheckKvLength(config, batch, s, sequence));
    if (const KeyRanges& ranges = batch.key_ranges) {
      QUIRE_RETURN_IF_ERROR(CheckAscending("key_ranges.first", ranges.first, s, sequence));
      QUIRE_RETURN_IF_ERROR(CheckAscending("key_ranges.last", ranges.last, s, sequence));
    }
    QUIRE_RETURN_IF_ERROR(CheckPages(config, batch.pages, s, sequence, sequence.VisibleKeys(),
                                     "a query sees", num_pages));
  }
  return absl::OkStatus();
}

// Repoints arrays at host copies that live as long as it does.
class Downloader {
 public:
  Downloader(Device& device, Stream stream) : device_(&device), stream_(stream) {}

  void Fetch(IndexArray& array, int64_t count) {
    array.data = Copy(array.data, count * (array.is_int64 ? sizeof(int64_t) : sizeof(int32_t)));
  }

  void Fetch(const void* const*& pointers, int64_t count) {
    pointers = static_cast<const void* const*>(
        Copy(static_cast<const void*>(pointers), count * sizeof(void*)));
  }

  absl::Status Finish() {
    status_.Update(device_->Synchronize(stream_));
    return status_;
  }

 private:
  const void* Copy(const void* source, size_t bytes) {
    if (source == nullptr || bytes == 0) return source;
    std::vector<std::byte>& copy = copies_.emplace_back(bytes);
    status_.Update(device_->Copy(copy.data(), source, bytes, stream_));
    return copy.data();
  }

  Device* device_;
  Stream stream_;
  absl::Status status_;
  std::vector<std::vector<std::byte>> copies_;
};

void FetchBatch(const AttentionConfig& config, Batch& batch, Downloader& downloader) {
  const int64_t sequences = batch.num_sequences;
  PageTable& table = batch.pages;
  downloader.Fetch(batch.q_offsets, sequences + 1);
  for (IndexArray* array : {&batch.q_lens, &batch.kv_lens, &batch.kv_starts, &table.rows}) {
    downloader.Fetch(*array, sequences);
  }
  if (batch.shard.world_size > 1) downloader.Fetch(batch.shard.total_lens, sequences);
  downloader.Fetch(batch.key_ranges.first, batch.num_tokens);
  downloader.Fetch(batch.key_ranges.last, batch.num_tokens);
  if (!HasRows(config)) {
    downloader.Fetch(table.offsets, sequences + 1);
    if (config.table_form == PageTableForm::kCsr) {
      downloader.Fetch(table.entries, table.num_entries);
    }
    return;
  }
  const int64_t rows = table.rows ? table.num_rows : sequences;
  const int64_t entries = table.width == 0 ? 0 : ((rows - 1) * table.row_stride) + table.width;
  if (config.table_form == PageTableForm::kTable) {
    downloader.Fetch(table.entries, entries);
  } else {
    downloader.Fetch(table.key_pages, entries);
    if (!config.latent) downloader.Fetch(table.value_pages, entries);
  }
}

}  // namespace

absl::Status ValidateBatchShape(const AttentionConfig& config, const BatchLimits& limits,
                                const Batch& batch) {
  QUIRE_RETURN_IF_ERROR(CheckWithin("num_sequences", batch.num_sequences,
                                    "the plan's max_sequences", limits.max_sequences));
  QUIRE_RETURN_IF_ERROR(
      CheckWithin("num_tokens", batch.num_tokens, "the plan's max_tokens", limits.max_tokens));
  if (batch.num_sequences == 0) return absl::OkStatus();
  if (!batch.q_offsets && batch.num_tokens % batch.num_sequences != 0) {
    return InvalidArgument(
        "num_tokens is %d, which %d sequences cannot share equally; pass q_offsets",
        batch.num_tokens, batch.num_sequences);
  }
  if (!batch.q_offsets && !batch.q_lens) {
    QUIRE_RETURN_IF_ERROR(CheckQueryLength(limits, batch, batch.num_tokens / batch.num_sequences));
  }
  if (batch.pages.holds_slots && config.table_form != PageTableForm::kTable) {
    return InvalidArgument("pages.holds_slots is set; it is for kTable only");
  }
  QUIRE_RETURN_IF_ERROR(CheckSparseOptions(config, batch));
  QUIRE_RETURN_IF_ERROR(CheckShard(batch));
  if (config.selection.slots) return CheckBatchOfSlots(batch);
  return HasRows(config) ? CheckTableWithRows(config, batch) : CheckTableWithOffsets(config, batch);
}

absl::Status ValidateAppendedPages(const AttentionConfig& config, const Batch& batch,
                                   int64_t num_pages) {
  for (int32_t s = 0; s < batch.num_sequences; ++s) {
    const HostSequence sequence(config, batch, s);
    const KeyRange keys = {std::max<int64_t>(sequence.first_new_key(), 0), sequence.kv_len()};
    QUIRE_RETURN_IF_ERROR(
        CheckPages(config, batch.pages, s, sequence, keys, "it appends to", num_pages));
  }
  return absl::OkStatus();
}

absl::Status ValidateBatch(Device& device, const AttentionConfig& config, const BatchLimits& limits,
                           const Batch& batch, int64_t num_pages, Stream stream) {
  QUIRE_RETURN_IF_ERROR(ValidateConfig(config));
  QUIRE_RETURN_IF_ERROR(ValidateBatchShape(config, limits, batch));
  if (batch.num_sequences == 0) return absl::OkStatus();
  if (device.info().kind == DeviceKind::kHost) {
    return CheckHostValues(config, limits, batch, num_pages);
  }
  Downloader downloader(device, stream);
  Batch on_host = batch;
  FetchBatch(config, on_host, downloader);
  QUIRE_RETURN_IF_ERROR(downloader.Finish());
  return CheckHostValues(config, limits, on_host, num_pages);
}

}  // namespace quire
