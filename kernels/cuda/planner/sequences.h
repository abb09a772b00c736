// Reads a batch's sequences, and makes the checks that the host makes for a batch that it can see.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/mask.h"
#include "kernels/cuda/common/page_walk.h"
#include "kernels/cuda/params.h"

namespace quire::cuda {

QUIRE_PORTABLE int32_t ClampLength(int64_t length, int64_t limit) {
  return static_cast<int32_t>(Clamp<int64_t>(length, 0, limit));
}

QUIRE_PORTABLE int32_t Saturate(int64_t value) {
  return static_cast<int32_t>(Clamp<int64_t>(value, INT32_MIN, INT32_MAX));
}

// Waits for nothing until the value is used.
class LazyIndex {
 public:
  QUIRE_PORTABLE LazyIndex(const Indices& values, int32_t index, int32_t otherwise)
      : is_int64_(values.is_int64) {
    const char* address = static_cast<const char*>(values.data) + Times(index, is_int64_ ? 8 : 4);
    low_ = static_cast<int32_t>(LoadIf(bool{values}, address, otherwise));
    high_ = static_cast<int32_t>(LoadIf(is_int64_, address + 4, 0));
  }

  // Saturated.
  QUIRE_PORTABLE int32_t value() const {
    if (!is_int64_ || high_ == low_ >> 31) return low_;
    return high_ < 0 ? INT32_MIN : INT32_MAX;
  }

 private:
  bool is_int64_;
  int32_t low_;
  int32_t high_;
};

// The rows or the pages of the whole batch are then in doubt, and no other fault means anything.
QUIRE_PORTABLE bool IsInOffsets(const Fault& fault) {
  return fault.field == Field::kQueryOffsets || fault.field == Field::kQueryOrder ||
         fault.field == Field::kPageOrder;
}

// A sequence with a fault has no keys, and its queries are the rows that become NaN.
struct CheckedSequence : Sequence {
  Fault fault;

  QUIRE_PORTABLE void Require(bool holds, const Fault& otherwise) {
    if (!holds && fault.field == Field::kNone) fault = otherwise;
  }

  // Returns `value`, or `bound` if it is not from 0 to that.
  QUIRE_PORTABLE int32_t Within(Field field, int32_t at, int32_t value, int32_t bound) {
    const bool holds = static_cast<uint32_t>(value) <= static_cast<uint32_t>(bound);
    Require(holds, {field, at, value, bound});
    return holds ? value : bound;
  }

  // Returns the length of this sequence's range of some offsets.
  QUIRE_PORTABLE int32_t Range(Field field, Field order, int32_t begin, int32_t end,
                               int32_t bound) {
    begin = Within(field, index, begin, bound);
    end = Within(field, index + 1, end, bound);
    Require(begin <= end, {order, index + 1, end, begin});
    return Max(end - begin, 0);
  }
};

// In most batches the arguments that are optional are absent, and with kIsPlain cost nothing.
template <bool kIsPlain = false>
QUIRE_PORTABLE CheckedSequence ReadSequence(const BatchView& batch, const Mask& mask, int32_t s) {
  const auto optional = [](const Indices& values) { return kIsPlain ? Indices{} : values; };
  const LazyIndex token_begin(batch.q_offsets, s, s * batch.even_tokens);
  const LazyIndex token_end(batch.q_offsets, s + 1, (s + 1) * batch.even_tokens);
  const LazyIndex kv_len(batch.kv_lens, s, 0);
  const LazyIndex entry_begin(batch.offsets, s, 0);
  const LazyIndex entry_end(batch.offsets, s + 1, 0);
  const LazyIndex q_len(optional(batch.q_lens), s, 0);
  const LazyIndex row(optional(batch.rows), s, s);
  const LazyIndex kv_start(optional(batch.kv_starts), s, 0);
  const LazyIndex total_len(optional(batch.total_lens), s, 0);

  CheckedSequence it = {{.index = s, .first_token = token_begin.value()}, {}};
  it.q_len = it.Range(Field::kQueryOffsets, Field::kQueryOrder, it.first_token, token_end.value(),
                      batch.tokens);
  if (optional(batch.q_lens))
    it.q_len = it.Within(Field::kQueryLengths, s, q_len.value(), it.q_len);
  it.Within(Field::kQueryLimit, s, it.q_len, batch.max_query_len);

  int32_t entries = batch.width;
  if (batch.offsets) {
    entries = it.Range(Field::kPageOffsets, Field::kPageOrder, entry_begin.value(),
                       entry_end.value(), batch.entries);
    it.table = entry_begin.value();
    if (!batch.key_entries) it.pool_entries = entry_end.value();
  } else {
    it.table =
        Times(it.Within(Field::kRows, s, row.value(), batch.row_count - 1), batch.row_stride);
  }
  const int32_t room = ClampLength(int64_t{entries} * batch.keys_per_entry, kUnbounded);
  const int32_t keys = Saturate(int64_t{kv_len.value()} + batch.kv_len_offset);
  it.kv_len = batch.kv_lens ? it.Within(Field::kKvLengths, s, keys, room) : room;

  int32_t length = it.kv_len;
  if (optional(batch.total_lens)) {
    length = it.Within(Field::kTotalLengths, s, total_len.value(), kUnbounded);
    const int32_t share = KeysBelow(mask, length);
    it.Require(it.kv_len == share, {Field::kShare, s, it.kv_len, share});
  }
  it.position = length - it.q_len;
  const int32_t start = it.Within(Field::kKvStarts, s, kv_start.value(), INT32_MAX);
  const int32_t first_position = Max(start, Max(it.position, 0) - batch.window_left);
  it.first_key = Min(kIsPlain ? first_position : KeysBelow(mask, first_position), it.kv_len);
  if (it.fault.field != Field::kNone) {
    it.kv_len = it.first_key = 0;
    it.pool_entries = kFaulty;
  }
  it.end_key = it.kv_len;
  return it;
}

QUIRE_PORTABLE bool IsPlain(const BatchView& batch) {
  return !batch.q_lens && !batch.rows && !batch.kv_starts && !batch.total_lens;
}

// Stands for sequence `s` of a batch that has bad offsets. Together they cover every row.
QUIRE_PORTABLE Sequence FaultyShare(const BatchView& batch, int32_t s) {
  const int32_t tokens = CeilDiv(batch.tokens, batch.sequences);
  const int32_t first = ClampLength(int64_t{s} * tokens, batch.tokens);
  return {.index = s,
          .first_token = first,
          .q_len = Min(tokens, batch.tokens - first),
          .pool_entries = kFaulty};
}

// Puts that share in the place of a sequence that has been listed.
QUIRE_PORTABLE void ShareFault(const BatchView& batch, const Work& work, int32_t s) {
  work.sequences[s] = FaultyShare(batch, s);
  if (!IsInOffsets(work.faults[s])) work.faults[s] = {};
}

// The keys that some query sees.
QUIRE_PORTABLE KeyRange KeysOf(const Sequence& sequence) {
  return {sequence.first_key, sequence.q_len > 0 ? sequence.end_key : sequence.first_key};
}

// The least and the most of some table entries. A null page pointer counts as a negative entry, and
// any other as 0.
struct EntryRange {
  static constexpr int32_t kNullKeys = -1;
  static constexpr int32_t kNullValues = -2;

  int32_t least = 0;
  int32_t most = -1;

  QUIRE_PORTABLE EntryRange operator+(const EntryRange& other) const {
    return {Min(least, other.least), Max(most, other.most)};
  }
};

// Calls read() with the entries in their own type, which spares each a test.
template <typename Read>
QUIRE_PORTABLE auto WithEntries(const Indices& entries, Read read) {
  if (!entries.is_int64) return read(static_cast<const int32_t*>(entries.data));
  return read(static_cast<const int64_t*>(entries.data));
}

// One thread's share of the entries that hold `keys`, with kBatch loads in flight.
template <int kBatch>
QUIRE_PORTABLE EntryRange ScanEntries(const BatchView& batch, const Sequence& sequence,
                                      KeyRange keys, int32_t thread, int32_t threads) {
  if (!batch.key_entries || keys.begin >= keys.end) return {};
  const Paging& paging = batch.paging;
  const int32_t last = paging.page_size.Divide(keys.end - 1);
  return WithEntries(batch.key_entries, [&]<typename Entry>(const Entry* entries) {
    const bool has_pointers = sizeof(Entry) == sizeof(void*) && paging.first_entry != 0;
    const auto* values = static_cast<const Entry*>(batch.value_entries.data);
    EntryRange range;
    QUIRE_UNROLL(1)
    for (int32_t first = paging.page_size.Divide(keys.begin) + thread; first <= last;
         first += kBatch * threads) {
      for (int i = 0; i < kBatch; ++i) {
        const uint32_t column = Min(first + (i * threads), last) * paging.entries_per_page.value();
        const Entry own = (entries + sequence.table)[column];
        int32_t entry = Saturate(own);
        if (has_pointers) entry = own == 0 ? EntryRange::kNullKeys : 0;
        if (has_pointers && (values + sequence.table)[column] == 0) entry = EntryRange::kNullValues;
        range = range + EntryRange{entry, entry};
      }
    }
    return range;
  });
}

// Takes in what its table entries turned out to be.
QUIRE_PORTABLE void CheckEntries(const BatchView& batch, EntryRange entries, CheckedSequence& it) {
  Field field = Field::kEntries;
  if (batch.paging.first_entry != 0) {
    field = entries.least == EntryRange::kNullKeys ? Field::kKeyPages : Field::kValuePages;
  }
  it.Require(entries.least >= 0, {field, it.index, entries.least});
  it.pool_entries = Max(it.pool_entries, entries.least < 0 ? kFaulty : entries.most + 1U);
}

}  // namespace quire::cuda
