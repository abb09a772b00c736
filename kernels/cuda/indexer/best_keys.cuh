// A block finds the k highest of a token's ranks, in the order in which they lie.
//
// A radix selection finds the least rank that is taken, eleven bits at a time. A last pass marks
// the winners, and each thread lists those of one short run. All of it is bound by the integer
// unit, so a pass spends only a few instructions on each rank.

#pragma once

#include <cstdint>

#include "kernels/cuda/indexer/params.h"
#include "kernels/cuda/indexer/spec.h"
#include "kernels/cuda/ptx/copy.cuh"
#include "kernels/cuda/ptx/grid.cuh"

namespace quire::cuda {

inline constexpr int kIndexerWarps = kIndexerThreads / kWarpSize;

// Lives in shared memory.
class BlockSums {
 public:
  struct Sums {
    int before;  // Over the lower threads.
    int all;
  };

  // The block must meet again before the next call.
  QUIRE_DEVICE Sums Scan(int value) {
    const int warp = Warp();
    const int through = ScanLanes<kWarpSize>(value);
    if (Lane() == kWarpSize - 1) sums_[warp] = through;
    __syncthreads();
    const int sum = Lane() < kIndexerWarps ? sums_[Lane()] : 0;
    return {__reduce_add_sync(kAllLanes, Lane() < warp ? sum : 0) + through - value,
            __reduce_add_sync(kAllLanes, sum)};
  }

 private:
  int sums_[kIndexerWarps];
};

struct BestKeysMemory {
  static constexpr int kDigitBits = 11;

  struct Digit {
    int value;
    int above;  // How many ranks have a higher one.
    int count;
  };

  int4 histogram[((1 << kDigitBits) / 4) + 1];
  // A byte for each four ranks. Its low half says which are above the threshold, and its high half
  // which equal it.
  uint4 marks[kIndexerThreads];
  uint32_t ranks[kMaxTopKeys];
  int32_t positions[kMaxTopKeys];
  BlockSums sums;
  Digit digit;
};

class BestKeys {
 public:
  // The candidates are `keys`, which lie in one stretch, and the `earlier` best of previous ones.
  // Those have their positions in `entries`, and their ranks just before the stretch's.
  QUIRE_DEVICE BestKeys(const IndexerParams& indexer, BestKeysMemory& memory, int row,
                        int32_t* entries, int earlier, KeyRange keys)
      : memory_(memory),
        stretch_(indexer.Row(row) + indexer.best_words),
        entries_(entries),
        origin_(keys.begin - indexer.stretch_keys.Remainder(keys.begin)),
        words_{keys.begin - origin_ - earlier, keys.end - origin_},
        k_(Min(indexer.k, words_.end - words_.begin)) {}

  // By the block. Leaves the winners as the earlier best, if `goes_on`, and always in `entries`.
  QUIRE_DEVICE void Run(bool goes_on) {
    // Blanks out what shares a load with a candidate.
    if (const int i = Thread(); i < 4) {
      if (i < (words_.begin & 3)) stretch_[words_.begin - 1 - i] = 0;
      if (i < (-words_.end & 3)) stretch_[words_.end + i] = 0;
    }
    __syncthreads();
    if (k_ < words_.end - words_.begin) FindThreshold();
    Collect(goes_on);
#pragma unroll 1
    for (int i = Thread(); i < k_; i += kIndexerThreads) {
      entries_[i] = memory_.positions[i];
      if (goes_on) stretch_[i - k_] = memory_.ranks[i];
    }
  }

 private:
  static constexpr int kDigitBits = BestKeysMemory::kDigitBits;
  static constexpr int kBins = 1 << kDigitBits;
  static_assert(kBins == 4 * kIndexerThreads);
  static constexpr int kLoads = sizeof(uint4);  // That a thread has in flight.
  static constexpr int kStepWords = 4 * kIndexerThreads;

  // Calls visit(load, ranks) for the thread's fours of the batch that starts at word `first`. The
  // last step is filled up with zeros.
  template <typename Visit>
  QUIRE_DEVICE void ForEachFour(int first, Visit visit) const {
    const int own = first + (4 * Thread());
    uint32_t ranks[kLoads][4];
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      LoadChunkIf(i * kStepWords < words_.end - own, stretch_ + own + (i * kStepWords), ranks[i]);
    }
#pragma unroll
    for (int i = 0; i < kLoads; ++i) {
      if (i * kStepWords >= words_.end - first) break;
      visit(i, ranks[i]);
    }
  }

  // Counts the ranks that start with the threshold's bits above kTop, by their next digit. The
  // others go to one more bin, which costs less than a branch.
  template <int kTop, int kShift>
  QUIRE_DEVICE void CountDigits() {
    auto* bins = reinterpret_cast<int*>(memory_.histogram);
    memory_.histogram[Thread()] = {};
    __syncthreads();
#pragma unroll 1
    for (int first = words_.begin & -4; first < words_.end; first += kLoads * kStepWords) {
      ForEachFour(first, [&](int /*load*/, const uint32_t(&ranks)[4]) {
#pragma unroll
        for (const uint32_t rank : ranks) {
          const uint32_t digit = kTop == 32
                                     ? rank >> kShift
                                     : Min((rank - threshold_) >> kShift, 1U << (kTop - kShift));
          atomicAdd(&bins[digit], 1);
        }
      });
    }
    __syncthreads();
  }

  // Adds that digit to the threshold. Returns whether no further one matters.
  template <int kTop>
  QUIRE_DEVICE bool FindDigit() {
    constexpr int kShift = Max(kTop - kDigitBits, 0);
    CountDigits<kTop, kShift>();
    const int4 own = 4 * Thread() < 1 << (kTop - kShift) ? memory_.histogram[Thread()] : int4{};
    const int counts[] = {own.x, own.y, own.z, own.w};
    const auto [before, all] = memory_.sums.Scan(own.x + own.y + own.z + own.w);
    int above = all - before;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      above -= counts[i];
      if (above < ties_ && above + counts[i] >= ties_) {
        memory_.digit = {(4 * Thread()) + i, above, counts[i]};
      }
    }
    __syncthreads();
    const BestKeysMemory::Digit digit = memory_.digit;
    threshold_ |= static_cast<uint32_t>(digit.value) << kShift;
    ties_ -= digit.above;
    if (digit.count > ties_) return false;
    --threshold_;
    ties_ = 0;
    return true;
  }

  // Ends with the ranks above `threshold_` taken, and the first `ties_` that equal it.
  QUIRE_DEVICE void FindThreshold() {
    ties_ = k_;
    if (!FindDigit<32>() && !FindDigit<32 - kDigitBits>()) FindDigit<32 - (2 * kDigitBits)>();
  }

  QUIRE_DEVICE void Mark(int first) {
    auto* marks = reinterpret_cast<uint8_t*>(memory_.marks);
    memory_.marks[Thread()] = {};
    __syncthreads();
    ForEachFour(first, [&](int load, const uint32_t(&ranks)[4]) {
      uint32_t mark = 0;
#pragma unroll
      for (int i = 0; i < 4; ++i) mark += ranks[i] > threshold_ ? 1 << i : 0;
      if (ties_ > 0) {
#pragma unroll
        for (int i = 0; i < 4; ++i) mark += ranks[i] == threshold_ ? 16 << i : 0;
      }
      marks[(load * kIndexerThreads) + Thread()] = mark;
    });
    __syncthreads();
  }

  // The low halves of sixteen bytes.
  static QUIRE_DEVICE uint64_t LowHalves(uint4 words, int shift) {
    const auto of_two = [&](uint32_t low, uint32_t high) {
      const auto paired = [&](uint32_t word) {
        const uint32_t halves = (word >> shift) & 0x0F0F0F0F;
        return halves | (halves >> 4);
      };
      return __byte_perm(paired(low), paired(high), 0x6420);
    };
    return (uint64_t{of_two(words.z, words.w)} << 32) | of_two(words.x, words.y);
  }

  // Lists the winners in shared memory.
  QUIRE_DEVICE void Collect(bool with_ranks) {
    int listed = 0;
#pragma unroll 1
    for (int first = words_.begin & -4; first < words_.end; first += kLoads * kStepWords) {
      Mark(first);
      const uint4 marks = memory_.marks[Thread()];
      uint64_t wins = LowHalves(marks, 0);
      if (ties_ > 0) {
        uint64_t equals = LowHalves(marks, 4);
        const auto [before, all] = memory_.sums.Scan(__popcll(equals));
        for (int left = ties_ - before; left > 0 && equals != 0; --left) {
          wins |= equals & -equals;
          equals &= equals - 1;
        }
        ties_ -= all;
        __syncthreads();
      }
      const auto [before, all] = memory_.sums.Scan(__popcll(wins));
#pragma unroll 1
      for (int place = listed + before; wins != 0; ++place, wins &= wins - 1) {
        const int word = first + (4 * kLoads * Thread()) + __ffsll(static_cast<int64_t>(wins)) - 1;
        memory_.positions[place] = word < 0 ? entries_[word - words_.begin] : origin_ + word;
        if (with_ranks) memory_.ranks[place] = stretch_[word];
      }
      listed += all;
    }
    __syncthreads();
  }

  BestKeysMemory& memory_;
  uint32_t* stretch_;
  int32_t* entries_;
  int origin_;      // The stretch's first key.
  KeyRange words_;  // The candidates, counted from that key's.
  int k_;
  uint32_t threshold_ = 0;
  int ties_ = 0;
};

}  // namespace quire::cuda
