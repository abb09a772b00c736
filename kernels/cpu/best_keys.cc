#include "kernels/cpu/best_keys.h"

#include <algorithm>
#include <bit>
#include <cmath>
#include <functional>

#include "kernels/cpu/element.h"

namespace quire::cpu {
namespace {

// Integers in the order of the scores.
uint32_t OrderOf(float score) {
  if (std::isnan(score)) return 0;
  const auto bits = std::bit_cast<uint32_t>(score);
  return score < 0 ? ~bits : bits | float32::kSign;
}

}  // namespace

void BestKeys::Offer(int32_t position, float score) {
  const uint64_t rank = uint64_t{OrderOf(score)} << 32 | ~static_cast<uint32_t>(position);
  if (rank < cutoff_) return;
  ranks_[count_++] = rank;
  if (count_ == 2 * k_) KeepBest();
}

void BestKeys::KeepBest() {
  if (count_ <= k_) return;
  std::nth_element(ranks_, ranks_ + k_ - 1, ranks_ + count_, std::greater());
  cutoff_ = ranks_[k_ - 1];
  count_ = k_;
}

void BestKeys::Finish(int32_t* positions) {
  KeepBest();
  for (int64_t i = 0; i < count_; ++i) positions[i] = static_cast<int32_t>(~ranks_[i]);
  std::sort(positions, positions + count_);
  std::fill(positions + count_, positions + k_, -1);
}

}  // namespace quire::cpu
