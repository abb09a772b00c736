// The lists of a scenario's selection.

#pragma once

#include <cstdint>
#include <vector>

#include "backend/conformance/key_ranges.h"
#include "backend/conformance/scenario.h"

namespace quire::conformance {

// One token's list on one KV head. Its entries name positions, even where a backend is given slots.
class KeyList {
 public:
  // `scenario` must outlive this.
  KeyList(const Scenario& scenario, int sequence, int token, int kv_head);

  int32_t Entry(int index) const;
  // As `counts` holds it, which may be outside the list. The entries after it are like the rest.
  int32_t count() const { return count_; }

  // The positions that the token attends to, with their repeats.
  std::vector<int> Keys() const;
  // A key at an edge of the list, of its count or of a tile. It need not be one of Keys.
  int64_t Needle(uint64_t choice) const;

 private:
  int Length() const;
  int32_t CleanEntry(int index) const;
  int32_t RoughEntry(int index) const;
  bool IsBlank(int index) const;

  const Scenario* scenario_;
  SelectionShape shape_;
  int64_t kv_len_;
  Bounds seen_;
  Bounds blocks_;  // The entries that name a key of `seen_`.
  uint64_t turn_;  // Neighbouring lists have consecutive turns, and so take every form.
  uint64_t seed_;
  int32_t count_;
};

}  // namespace quire::conformance
