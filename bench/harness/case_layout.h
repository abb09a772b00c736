// Where a case's tensors lie in one block of device memory, and what its index arrays hold.

#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "bench/harness/workload.h"
#include "quire/types.h"

namespace quire {

// Host arithmetic only. Each copy of the cache is K's pages and then V's, and the copies follow
// one another.
struct CaseLayout {
  // `kv_limit` widens the limits and the page table, as an engine's longest context does.
  // REQUIRES: `workload` is valid.
  CaseLayout(const Workload& workload, int32_t kv_limit);

  // Fills `table`, whose size is the reason that the constructor does not.
  void ShufflePages(const Workload& workload);

  // Which token of K and V holds `position` of `sequence`.
  int64_t Slot(int sequence, int64_t position) const;

  int64_t CopyElements() const { return key_elements + value_elements; }

  BatchLimits limits;
  std::vector<int32_t> q_offsets;   // [sequences + 1]
  std::vector<int32_t> kv_offsets;  // [sequences + 1]
  int32_t page_size = 1;            // Of a ragged cache, 1.
  int64_t num_pages = 0;
  int32_t table_width = 0;     // Of a ragged cache, 0.
  std::vector<int32_t> table;  // [sequences, table_width], with -1 where no query looks.
  int64_t key_elements = 0;    // In one copy, as is the next.
  int64_t value_elements = 0;
};

}  // namespace quire
