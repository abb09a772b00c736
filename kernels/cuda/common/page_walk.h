// From a key to its address. The table is read in one step and followed in another, so that a
// kernel can do other work while the entry is on its way.

#pragma once

#include <cstdint>

#include "kernels/cuda/params.h"

namespace quire::cuda {

// An entry that is never followed.
inline constexpr uint64_t kNoPage = ~uint64_t{0};

QUIRE_PORTABLE int64_t EntryIndex(const Paging& paging, int64_t table, int32_t key) {
  return table +
         static_cast<uint32_t>(paging.page_size.Divide(key) * paging.entries_per_page.value());
}

// kNoPage unless `is_wanted`. A negative entry comes back as a number above every page. Nothing
// here waits for the load.
// REQUIRES: if `is_wanted`, the sequence's part of the table has room for `key`.
QUIRE_PORTABLE uint64_t ReadEntry(const Paging& paging, Indices entries, int64_t table, int32_t key,
                                  bool is_wanted = true) {
  const int64_t index = EntryIndex(paging, table, key);
  const char* address = entries.AddressOf(index);
  const uint32_t low =
      LoadIf(is_wanted && entries, address, is_wanted ? static_cast<uint32_t>(index) : ~0U);
  const uint32_t high = LoadIf(is_wanted && entries.is_int64, address + 4, is_wanted ? 0 : ~0U);
  return (uint64_t{high} << 32) | low;
}

QUIRE_PORTABLE bool IsInPool(const Paging& paging, uint64_t entry) {
  return entry - paging.first_entry < paging.entry_count;
}

// REQUIRES: the entry is in the pool. A slot has 31 bits, and any other entry is divided by 1.
QUIRE_PORTABLE uint64_t PageOf(const Paging& paging, uint64_t entry) {
  const auto low =
      static_cast<uint32_t>(paging.entries_per_page.Divide(static_cast<int32_t>(entry)));
  return (entry >> 32 << 32) | low;
}

// Null if the entry points outside the pool.
QUIRE_PORTABLE char* RowInPage(const Paging& paging, const PagedTensor& tensor, uint64_t entry,
                               int32_t token, int32_t head) {
  const uint64_t offset = (PageOf(paging, entry) * tensor.page_stride) +
                          Times(token, tensor.token_stride) + Times(head, tensor.head_stride);
  const uint64_t keep = IsInPool(paging, entry) ? ~uint64_t{0} : 0;
  // NOLINTNEXTLINE(performance-no-int-to-ptr): a mask costs less than the branch that ?: becomes.
  return reinterpret_cast<char*>((reinterpret_cast<uint64_t>(tensor.data) + offset) & keep);
}

QUIRE_PORTABLE char* FollowEntry(const Paging& paging, const PagedTensor& tensor, uint64_t entry,
                                 int32_t key, int32_t head) {
  return RowInPage(paging, tensor, entry, paging.page_size.Remainder(key), head);
}

QUIRE_PORTABLE char* FindRow(const Paging& paging, const PagedTensor& tensor, int64_t table,
                             int32_t key, int32_t head, bool is_wanted = true) {
  const uint64_t entry = ReadEntry(paging, tensor.entries, table, key, is_wanted);
  return FollowEntry(paging, tensor, entry, key, head);
}

// From the packed row of a page's `token`-th token to its scales.
QUIRE_PORTABLE int64_t ScalesOffset(const Cache& cache, const Packing& packing, int32_t token) {
  if (!packing.after_rows) return packing.fp8_elements;
  return Times(cache.paging.page_size.value() - token, cache.keys.token_stride) +
         Times(token, packing.scale_bytes);
}

QUIRE_PORTABLE float ScaleOf(const PagedTensor& tensor, int32_t head) {
  return tensor.scales == nullptr ? 1 : tensor.scales[Times(head, tensor.scale_stride)];
}

}  // namespace quire::cuda
