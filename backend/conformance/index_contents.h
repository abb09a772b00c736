// The numbers in the tensors of a TopKeys scenario, and what its results must be.

#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "backend/conformance/scenario.h"

namespace quire::conformance {

// Keys and query heads come from two small banks, whose products are worked out once. A key has a
// scale of its own, so judging a token costs one multiplication for each key.
class IndexContents {
 public:
  struct Bank;

  // `scenario` must outlive this.
  explicit IndexContents(const Scenario& scenario);

  std::span<const uint8_t> Key(int sequence, int position) const;  // e4m3.
  float Scale(int sequence, int position) const { return keys_[sequence][position].scale; }
  std::span<const float> Query(int sequence, int token, int head) const;
  float Weight(int sequence, int token, int head) const;

  // What is wrong with one token's result, or nothing.
  std::string Check(int sequence, int token, std::span<const int32_t> entries) const;

 private:
  struct StoredKey {
    int row = 0;  // In the bank.
    float scale = 0;
  };

  bool HasProducts() const;
  StoredKey MakeKey(int sequence, int position) const;
  uint64_t HashOf(int sequence, int token, int head) const;
  int QueryRow(int sequence, int token, int head) const;
  std::string CheckRanks(int sequence, int token, std::span<const int32_t> chosen) const;

  const Scenario* scenario_;
  const Bank* bank_;
  std::vector<std::vector<StoredKey>> keys_;
};

}  // namespace quire::conformance
