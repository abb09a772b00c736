// From a key to its address. The table is read in one step and followed in another, so that a
// kernel can do other work while the entry is on its way.

#pragma once

#include <cstdint>

#include "kernels/cuda/params.h"

namespace quire::cuda {

inline constexpr uint64_t kNoPage = ~uint64_t{0};

// A negative entry comes back as a number above every page.
// REQUIRES: 0 <= key < the sequence's kv_len.
QUIRE_PORTABLE uint64_t ReadEntry(const Paging& paging, Indices entries, int64_t table,
                                  int32_t key) {
  const int64_t index = table + (int64_t{paging.page_size.Divide(key)} * paging.entry_step);
  if (!entries) return index;
  if (entries.is_int64) return static_cast<const uint64_t*>(entries.data)[index];
  return static_cast<const uint32_t*>(entries.data)[index];
}

// kNoPage if the entry points outside the pool.
QUIRE_PORTABLE uint64_t PageOf(const Paging& paging, uint64_t entry) {
  if (paging.holds_slots) {
    if (entry > INT32_MAX) return kNoPage;
    entry = paging.page_size.Divide(static_cast<int32_t>(entry));
  }
  return entry - paging.first_page < paging.page_count ? entry : kNoPage;
}

QUIRE_PORTABLE char* RowInPage(const PagedTensor& tensor, uint64_t page, int32_t token,
                               int32_t head) {
  if (page == kNoPage) return nullptr;
  return tensor.data + ((static_cast<int64_t>(page) * tensor.page_stride) +
                        (token * tensor.token_stride) + (head * tensor.head_stride));
}

// Null if the entry points outside the pool.
QUIRE_PORTABLE char* FollowEntry(const Paging& paging, const PagedTensor& tensor, uint64_t entry,
                                 int32_t key, int32_t head) {
  return RowInPage(tensor, PageOf(paging, entry), paging.page_size.Remainder(key), head);
}

QUIRE_PORTABLE char* FindRow(const Paging& paging, const PagedTensor& tensor, int64_t table,
                             int32_t key, int32_t head) {
  return FollowEntry(paging, tensor, ReadEntry(paging, tensor.entries, table, key), key, head);
}

QUIRE_PORTABLE float ScaleOf(const PagedTensor& tensor, int32_t head) {
  return tensor.scales == nullptr ? 1 : tensor.scales[int64_t{head} * tensor.scale_stride];
}

}  // namespace quire::cuda
