// Decides which pages a scenario's sequences get, and writes that down in each form of page table.

#pragma once

#include <cstdint>
#include <vector>

#include "backend/conformance/pool.h"

namespace quire::conformance {

// Pages are shuffled, and only those that a query sees or an append writes exist. Every other entry
// of the table is negative, huge, or names a page of poison.
class Paging {
 public:
  static constexpr int64_t kAbsent = -1;

  // `scenario` must outlive this.
  explicit Paging(const Scenario& scenario);

  int64_t pool_pages() const { return pool_pages_; }
  int64_t spare_page() const { return spare_page_; }

  // The slot in a Pool of this rank's `key`-th key, or kAbsent.
  int64_t Slot(int sequence, int64_t key) const;

  // With kPointers, this also takes the addresses out of `cache`.
  PageTable Upload(const Pool& pool, KvCache& cache, DeviceMemory& memory) const;

 private:
  void PackRagged();
  void AssignPages();
  int64_t TableWidth() const;
  int64_t Entry(const Pool& pool, int sequence, int64_t page) const;
  PageTable UploadWithOffsets(const Pool& pool, DeviceMemory& memory) const;
  PageTable UploadWithRows(const Pool& pool, KvCache& cache, DeviceMemory& memory) const;

  const Scenario* scenario_;
  std::vector<std::vector<int64_t>> pages_;  // Of each sequence.
  std::vector<int64_t> ragged_offsets_;
  int64_t pool_pages_ = 0;
  int64_t spare_page_ = 0;
};

}  // namespace quire::conformance
