// Reads the plan. It is complete before any later kernel starts, so a kernel need not wait for the
// one before it to read it; but until it has, L1 may hold an earlier step's.

#pragma once

#include <cstdint>
#include <cstring>
#include <type_traits>

#include "kernels/cuda/common/page_walk.h"
#include "kernels/cuda/params.h"
#include "kernels/cuda/ptx/copy.cuh"

namespace quire::cuda {

// Reads past L1.
template <typename T>
QUIRE_DEVICE T LoadRecord(const T* record) {
  using Word = std::conditional_t<alignof(T) >= sizeof(uint4), uint4, uint32_t>;
  Word words[sizeof(T) / sizeof(Word)];
#pragma unroll
  for (int i = 0; i < sizeof(T) / sizeof(Word); ++i) {
    words[i] = __ldcg(reinterpret_cast<const Word*>(record) + i);
  }
  T value;
  memcpy(&value, words, sizeof(T));
  return value;
}

// A model's other kernels leave nothing in L2. This asks for a table entry without reading it.
QUIRE_DEVICE void PrefetchEntry(const Paging& paging, Indices entries, int64_t table, int32_t key) {
  if (entries) PrefetchToL1(entries.AddressOf(EntryIndex(paging, table, key)));
}

}  // namespace quire::cuda
