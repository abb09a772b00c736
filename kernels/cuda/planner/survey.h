// Reads the page tables for the planner, whose blocks would each have to read them all. Here each
// sequence has a block, which finds the range of its entries, and the earlier sequence with which
// it has the most pages in common. It also checks and copies the sequence's key ranges.

#pragma once

#include <cstdint>

#include "kernels/cuda/planner/block.h"
#include "kernels/cuda/planner/params.h"
#include "kernels/cuda/planner/sequences.h"

namespace quire::cuda {

// A shorter run of shared keys would cost the merge more than it saves.
inline constexpr int32_t kMinPrefixKeys = 128;

// Only sequences that the narrow kernel can take share, and only keys that are in the cache before
// this step and that all their queries see.
QUIRE_PORTABLE int32_t SharableKeys(const PlannerParams& params, const Sequence& sequence) {
  const int64_t rows = int64_t{sequence.q_len} * params.shape.group.value();
  const bool sees_all = sequence.first_key == 0 && sequence.kv_len - 1 <= params.batch.window_left;
  const bool can_share =
      sequence.pool_entries != kFaulty && sees_all && rows > 0 && rows <= params.narrow.tile_rows;
  return can_share ? Max(sequence.position, 0) : 0;
}

QUIRE_PORTABLE KeyRange RangeOf(const KeyBounds& bounds, int32_t token) {
  return {ClampLength(bounds.first[token], kUnbounded),
          ClampLength(Min<int64_t>(bounds.last[token], kUnbounded) + 1, kUnbounded)};
}

// A sequence, with only the keys that its ranges reach.
QUIRE_PORTABLE CheckedSequence ReadSequence(const PlannerParams& params, int32_t s) {
  CheckedSequence it = ReadSequence(params.batch, params.mask, s);
  if (params.bounds.first && it.q_len > 0 && it.pool_entries != kFaulty) {
    it.first_key = Clamp(RangeOf(params.bounds, it.first_token).begin, it.first_key, it.kv_len);
    it.end_key =
        Clamp(RangeOf(params.bounds, it.first_token + it.q_len - 1).end, it.first_key, it.kv_len);
  }
  return it;
}

QUIRE_PORTABLE Finding FindingOf(const PlannerParams& params, int32_t s) {
  return params.is_surveyed() ? params.findings[s] : Finding{};
}

// The same, with the faults that the survey found.
QUIRE_PORTABLE CheckedSequence ReadSequence(const PlannerParams& params, int32_t s,
                                            const Finding& finding) {
  CheckedSequence it = ReadSequence(params, s);
  if (const int32_t token = finding.descent; token != INT32_MAX) {
    const bool in_first = params.bounds.first[token] < params.bounds.first[token - 1];
    const Indices& bounds = in_first ? params.bounds.first : params.bounds.last;
    it.fault = {in_first ? Field::kFirstKeys : Field::kLastKeys, token, Saturate(bounds[token]),
                Saturate(bounds[token - 1])};
    it.pool_entries = kFaulty;
  }
  CheckEntries(params.batch, {finding.least_entry, finding.most_entry}, it);
  return it;
}

template <typename Block>
class Survey {
 public:
  QUIRE_PORTABLE Survey(const PlannerParams& params, Block& block, int32_t index)
      : params_(params), batch_(params.batch), block_(block), own_(ReadSequence(params, index)) {}

  QUIRE_PORTABLE void Run() const {
    Finding finding;
    EntryRange compared;
    if (params_.bounds.first && own_.pool_entries != kFaulty) finding.descent = CopyRanges();
    const int32_t sharable = params_.shares_prefixes ? SharableKeys(params_, own_) : 0;
    // Each turn looks a little past what is known to be shared, and so follows one fork of the
    // tree.
    for (int32_t turn = 0; turn < kMaxForks && finding.common + kMinPrefixKeys <= sharable;
         ++turn) {
      const int32_t key = finding.common + kMinPrefixKeys - 1;
      const int32_t first = FirstWithSamePage(key);
      if (first >= own_.index) break;
      const Sequence other = ReadSequence(batch_, params_.mask, first);
      const int32_t end = Min(sharable, SharableKeys(params_, other));
      const Comparison comparison = Compare(other, end);
      compared = compared + comparison.entries;
      const int32_t common =
          ClampLength(int64_t{comparison.mismatch.value} * batch_.paging.page_size.value(), end);
      if (common <= key) break;
      finding.parent = first;
      finding.common = common;
    }
    // Page ids that were compared need not be read again. Pointers have other faults.
    const bool has_ids = batch_.paging.first_entry == 0;
    KeyRange rest = KeysOf(own_);
    if (has_ids) rest.begin = Max(rest.begin, finding.common);
    EntryRange entries = block_.Sum(kPlannerThreads, [&](int32_t thread) {
      return ScanEntries<kBatch>(batch_, own_, rest, thread, kPlannerThreads);
    });
    if (has_ids) entries = entries + compared;
    finding.least_entry = entries.least;
    finding.most_entry = entries.most;
    block_.ForEach(1, [&](int32_t) { params_.findings[own_.index] = finding; });
  }

 private:
  static constexpr int kBatch = 16;  // Loads that a thread has in flight.
  static constexpr int32_t kMaxForks = 2 * kPrefixLevels;

  struct Comparison {
    Least mismatch;      // The first page at which two sequences' entries differ.
    EntryRange entries;  // Of this sequence: all before that page, and perhaps more that it needs.

    QUIRE_PORTABLE Comparison operator+(const Comparison& other) const {
      return {mismatch + other.mismatch, entries + other.entries};
    }
  };

  // Returns Finding::descent.
  QUIRE_PORTABLE int32_t CopyRanges() const {
    const KeyBounds& bounds = params_.bounds;
    const auto copy = [&](int32_t thread) {
      Least descent;
      for (int32_t query = thread; query < own_.q_len; query += kPlannerThreads) {
        const int32_t token = own_.first_token + query;
        const int32_t before = token - Min(query, 1);
        bounds.copy[token] = RangeOf(bounds, token);
        if (bounds.first[token] < bounds.first[before] ||
            bounds.last[token] < bounds.last[before]) {
          descent = descent + Least{token};
        }
      }
      return descent;
    };
    return block_.Sum(kPlannerThreads, copy).value;
  }

  QUIRE_PORTABLE int32_t FirstWithSamePage(int32_t key) const {
    const auto candidate = [&](int32_t s) {
      const Sequence other = ReadSequence(batch_, params_.mask, s);
      const bool reaches = SharableKeys(params_, other) > key;
      const auto entry = [&](const Sequence& of) {
        return ReadEntry(batch_.paging, batch_.key_entries, of.table, key, reaches);
      };
      return reaches && entry(own_) == entry(other) ? Least{s} : Least{};
    };
    return block_.Sum(own_.index, candidate).value;
  }

  // Over one thread's share of `pages` pages.
  template <typename Entry>
  QUIRE_PORTABLE Comparison CompareShare(const Entry* own, const Entry* other, int32_t pages,
                                         int32_t thread) const {
    int32_t mismatch = pages;
    EntryRange entries;
    QUIRE_UNROLL(1)
    for (int32_t first = thread; first < mismatch; first += kBatch * kPlannerThreads) {
      for (int i = 0; i < kBatch; ++i) {
        const int32_t page = Min(first + (i * kPlannerThreads), pages - 1);
        const uint32_t column = page * batch_.paging.entries_per_page.value();
        mismatch = Min(mismatch, own[column] == other[column] ? pages : page);
        entries = entries + EntryRange{Saturate(own[column]), Saturate(own[column])};
      }
    }
    return {{mismatch}, entries};
  }

  // Over the pages of the first `end` keys.
  QUIRE_PORTABLE Comparison Compare(const Sequence& other, int32_t end) const {
    // Only page pointers have a table for the values.
    const int tables = batch_.key_entries.data == batch_.value_entries.data ? 1 : 2;
    return block_.Sum(kPlannerThreads, [&](int32_t thread) {
      Comparison own = {{batch_.paging.page_size.DivideUp(end)}};
      QUIRE_UNROLL(1)
      for (int table = 0; table < tables; ++table) {
        own = WithEntries(table == 0 ? batch_.key_entries : batch_.value_entries, [&](auto* all) {
          return CompareShare(all + own_.table, all + other.table, own.mismatch.value, thread);
        });
      }
      return own;
    });
  }

  const PlannerParams& params_;
  const BatchView& batch_;
  Block& block_;
  Sequence own_;
};

}  // namespace quire::cuda
