// The k best of a stream of scores, in memory that grows only with k.

#pragma once

#include <cstddef>
#include <cstdint>

namespace quire::cpu {

// A view of borrowed memory. Ties go to the lower position, zeros of either sign tie, and NaN ranks
// last.
class BestKeys {
 public:
  static size_t Bytes(int32_t k) { return 2 * sizeof(uint64_t) * k; }

  // `memory` holds Bytes(k). REQUIRES: k >= 1.
  BestKeys(int32_t k, uint64_t* memory) : k_(k), ranks_(memory) {}

  void Offer(int32_t position, float score);

  // Stores k numbers: the best positions in ascending order, and then -1.
  void Finish(int32_t* positions);

 private:
  void KeepBest();

  int64_t k_;
  uint64_t* ranks_;  // Larger is better, and no two are equal.
  int64_t count_ = 0;
  uint64_t cutoff_ = 0;  // Every rank is above 0.
};

}  // namespace quire::cpu
