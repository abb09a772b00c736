// Reads a batch whose arrays are in host memory: lengths, masks and the page walk.
//
// A "key" is an index into this rank's cache, and a "position" one into the whole sequence. They
// differ only under context parallelism.

#pragma once

#include <cstddef>
#include <cstdint>

#include "quire/types.h"

namespace quire {

struct KeyRange {
  int64_t begin = 0;
  int64_t end = 0;  // At least `begin`.
};

// Where one token's key and value start, for KV head 0. `value` is `key` in a latent cache.
struct TokenAddress {
  std::byte* key = nullptr;
  std::byte* value = nullptr;
  std::byte* scales = nullptr;  // Of a packed format.
};

// One sequence of a batch. It refers to `config` and `batch`, which must outlive it.
// REQUIRES: the batch has passed ValidateBatch.
class HostSequence {
 public:
  HostSequence(const AttentionConfig& config, const Batch& batch, int32_t index);

  int64_t first_token() const { return first_token_; }
  int64_t q_len() const { return q_len_; }
  int64_t kv_len() const { return kv_len_; }  // 0 with a selection of slots.

  // Where the window and ALiBi place them. Under a tree mask, a draft is placed by its depth.
  int64_t QueryPosition(int64_t query) const;
  int64_t KeyPosition(int64_t key) const;

  // The key that the first query appends. Negative if there are more queries than keys.
  int64_t first_new_key() const { return kv_len_ - q_len_; }

  // How many of the positions below `position` belong to this rank.
  int64_t KeysBelow(int64_t position) const;

  // A query sees the keys of this range that are not among its HiddenDrafts.
  KeyRange VisibleKeys(int64_t query) const;
  // Bit b hides key first_new_key() + b. 0 without a tree mask.
  uint64_t HiddenDrafts(int64_t query) const;

  // Cover the ranges of the queries `first` to `last`, or of all. They do not read the tree mask.
  KeyRange VisibleKeys(int64_t first, int64_t last) const;
  KeyRange VisibleKeys() const;

  // The index in the page table's array of the entry for `page`. Not for kRagged.
  int64_t EntryIndex(int64_t page) const;

  // -1 if the entry is negative. For kTable and kCsr.
  int64_t PageId(int64_t page) const;

  // Null if the key's page is outside the cache, which only a key that no query sees can be.
  TokenAddress Locate(const KvCache& cache, int64_t key) const;

  // The offset, in elements, of a query token's row in `rows`.
  template <typename Element>
  int64_t RowOffset(const Rows<Element>& rows, int64_t query, int64_t head) const {
    const int64_t start = rows.sequence_stride != 0 ? index_ * rows.sequence_stride
                                                    : first_token_ * rows.token_stride;
    return start + (query * rows.token_stride) + (head * rows.head_stride);
  }

 private:
  bool has_tree() const { return batch_->tree_mask != nullptr; }
  // A query's position if there were no tree, which is what the causal mask follows.
  int64_t RowPosition(int64_t query) const { return query + total_len_ - q_len_; }
  // From the key range of the query `first` to that of `last`.
  KeyRange KeysInRanges(int64_t first, int64_t last) const;
  // From the left edge of the window of the position `first` to the right edge of that of `last`.
  KeyRange KeysAround(int64_t first, int64_t last) const;

  const AttentionConfig* config_;
  const Batch* batch_;
  int64_t index_;
  int64_t first_token_;
  int64_t q_len_;
  int64_t kv_len_;
  int64_t total_len_;
};

// The address of a slot, page * page_size + offset, or null if it is outside the cache.
// REQUIRES: the table form is not kPointers.
TokenAddress LocateSlot(const AttentionConfig& config, const KvCache& cache, int64_t slot);

}  // namespace quire
