// Reads the page tables for the planner, which has one block and would take too long. Here each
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
    const EntryRange entries = block_.Sum(kPlannerThreads, [&](int32_t thread) {
      return ScanEntries<kBatch>(batch_, own_, KeysOf(own_), thread, kPlannerThreads);
    });
    Finding finding = {.least_entry = entries.least, .most_entry = entries.most};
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
      const int32_t common = CommonKeys(other, Min(sharable, SharableKeys(params_, other)));
      if (common <= key) break;
      finding.parent = first;
      finding.common = common;
    }
    block_.ForEach(1, [&](int32_t) { params_.findings[own_.index] = finding; });
  }

 private:
  static constexpr int kBatch = 8;  // Loads that a thread has in flight.
  static constexpr int32_t kMaxForks = 2 * kPrefixLevels;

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

  QUIRE_PORTABLE uint64_t Difference(const Indices& entries, const Sequence& other, int32_t key,
                                     bool is_wanted) const {
    return ReadEntry(batch_.paging, entries, own_.table, key, is_wanted) ^
           ReadEntry(batch_.paging, entries, other.table, key, is_wanted);
  }

  QUIRE_PORTABLE int32_t FirstWithSamePage(int32_t key) const {
    const auto candidate = [&](int32_t s) {
      const Sequence other = ReadSequence(batch_, params_.mask, s);
      const bool reaches = SharableKeys(params_, other) > key;
      return reaches && Difference(batch_.key_entries, other, key, reaches) == 0 ? Least{s}
                                                                                 : Least{};
    };
    return block_.Sum(own_.index, candidate).value;
  }

  // How many of the first `end` keys are on the same pages.
  QUIRE_PORTABLE int32_t CommonKeys(const Sequence& other, int32_t end) const {
    const int64_t page_size = batch_.paging.page_size.value();
    // Only page pointers have a table for the values.
    const int tables = batch_.key_entries.data == batch_.value_entries.data ? 1 : 2;
    const auto first_mismatch = [&](int32_t thread) {
      int32_t mismatch = end;
      for (int table = 0; table < tables; ++table) {
        const Indices& entries = table == 0 ? batch_.key_entries : batch_.value_entries;
        for (int32_t page = thread; page * page_size < mismatch; page += kBatch * kPlannerThreads) {
          const auto key = [&](int i) {
            return ClampLength((page + (i * kPlannerThreads)) * page_size, end);
          };
          uint64_t differences[kBatch];  // NOLINT(modernize-avoid-c-arrays)
          for (int i = 0; i < kBatch; ++i) {
            differences[i] = Difference(entries, other, key(i), key(i) < end);
          }
          for (int i = 0; i < kBatch; ++i) {
            mismatch = Min(mismatch, differences[i] == 0 ? end : key(i));
          }
        }
      }
      return Least{mismatch};
    };
    return block_.Sum(kPlannerThreads, first_mismatch).value;
  }

  const PlannerParams& params_;
  const BatchView& batch_;
  Block& block_;
  Sequence own_;
};

}  // namespace quire::cuda
