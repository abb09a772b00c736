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
};

// One sequence of a batch. It refers to `config` and `batch`, which must outlive it.
// REQUIRES: the batch has passed ValidateBatch.
class HostSequence {
 public:
  HostSequence(const AttentionConfig& config, const Batch& batch, int32_t index);

  int64_t q_len() const { return q_len_; }
  int64_t kv_len() const { return kv_len_; }

  int64_t QueryPosition(int64_t query) const { return query + total_len_ - q_len_; }
  int64_t KeyPosition(int64_t key) const;

  // How many of the positions below `position` belong to this rank.
  int64_t KeysBelow(int64_t position) const;

  // The keys that the causal mask, the window and left padding leave to one query, or to any.
  KeyRange VisibleKeys(int64_t query) const;
  KeyRange VisibleKeys() const;

  bool TreeAllows(int64_t query, int64_t key) const;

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
