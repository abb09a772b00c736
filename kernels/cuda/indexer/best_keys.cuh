// A block finds the k highest of a token's ranks, in the order in which they lie.
//
// A radix selection finds the least rank that is taken, eleven bits at a time. Each warp then
// counts the winners in its own run of the ranks, and so knows where to put them.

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
  // Of the values that the lower warps give. The block must meet again before the next call.
  QUIRE_DEVICE int BeforeWarp(int value) {
    const int warp = Warp();
    if (Lane() == kWarpSize - 1) sums_[warp] = value;
    __syncthreads();
    return __reduce_add_sync(kAllLanes, Lane() < warp ? sums_[Lane()] : 0);
  }

  // The same, of the lower threads.
  QUIRE_DEVICE int BeforeThread(int value) {
    const int through = ScanLanes<kWarpSize>(value);
    return BeforeWarp(through) + through - value;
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

  int4 histogram[(1 << kDigitBits) / 4];
  uint32_t ranks[kMaxTopKeys];
  int32_t positions[kMaxTopKeys];
  BlockSums sums[2];
  Digit digit;
};

class BestKeys {
 public:
  // The candidates are the `earlier` best of previous stretches, whose positions are in `entries`,
  // and then `keys`, which lie in one stretch.
  QUIRE_DEVICE BestKeys(const IndexerParams& indexer, BestKeysMemory& memory, int row,
                        int32_t* entries, int earlier, KeyRange keys)
      : memory_(memory),
        row_(indexer.Row(row)),
        entries_(entries),
        k_(indexer.k),
        candidates_(earlier + keys.end - keys.begin),
        earlier_fours_(CeilDiv(earlier, 4)),
        fours_(earlier_fours_ + keys.Tiles(4)),
        key_of_first_((keys.begin & -4) - (4 * earlier_fours_)) {
    const int origin = keys.begin - indexer.stretch_keys.Remainder(keys.begin);
    skipped_fours_ = (indexer.best_words + key_of_first_ - origin) / 4;
    // Blanks out what shares a load with a candidate.
    uint32_t* by_key = row_ + indexer.best_words - origin;
    if (const int i = Thread(); i < 4) {
      if (earlier + i < 4 * earlier_fours_) row_[earlier + i] = 0;
      if (i < keys.begin % 4) by_key[keys.begin - 1 - i] = 0;
      if (keys.end + i < RoundUp(keys.end, 4)) by_key[keys.end + i] = 0;
    }
  }

  // By the block. Leaves the winners' positions in `entries`, and their ranks as the row's best.
  QUIRE_DEVICE void Run() {
    __syncthreads();
    if (candidates_ > k_) FindThreshold();
    Collect();
    __syncthreads();
#pragma unroll 1
    for (int i = Thread(); i < Min(candidates_, k_); i += kIndexerThreads) {
      entries_[i] = memory_.positions[i];
      row_[i] = memory_.ranks[i];
    }
  }

 private:
  static constexpr int kDigitBits = BestKeysMemory::kDigitBits;
  static constexpr int kBins = 1 << kDigitBits;
  static_assert(kBins == 4 * kIndexerThreads);

  // Calls visit(number, ranks) for the lane's fours, with kBatch loads in flight. The whole warp
  // makes every call, with zeros past the end of its run.
  template <int kBatch, typename Visit>
  QUIRE_DEVICE void ForEachFour(Visit visit) const {
    const int each = RoundUp(CeilDiv(fours_, kIndexerWarps), kWarpSize);
    const int end = Min((Warp() + 1) * each, fours_);
#pragma unroll 1
    for (int first = Warp() * each; first < end; first += kBatch * kWarpSize) {
      uint32_t ranks[kBatch][4];
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        const int four = first + (i * kWarpSize) + Lane();
        LoadChunkIf(four < end, row_ + (4 * (four + (four < earlier_fours_ ? 0 : skipped_fours_))),
                    ranks[i]);
      }
#pragma unroll
      for (int i = 0; i < kBatch; ++i) {
        if (first + (i * kWarpSize) < end) visit(first + (i * kWarpSize) + Lane(), ranks[i]);
      }
    }
  }

  // Ends with the ranks above `threshold_` taken, and the first `ties_` that equal it.
  QUIRE_DEVICE void FindThreshold() {
    auto* bins = reinterpret_cast<int*>(memory_.histogram);
    uint32_t known = 0;  // The bits of the threshold that have been found.
    ties_ = k_;
#pragma unroll 1
    for (int shift = 32 - kDigitBits;; shift = Max(shift - kDigitBits, 0)) {
      memory_.histogram[Thread()] = {};
      __syncthreads();
      // The highest digits come first.
      ForEachFour<8>([&](int /*four*/, const uint32_t(&ranks)[4]) {
#pragma unroll
        for (const uint32_t rank : ranks) {
          if (((rank ^ threshold_) & known) == 0) atomicAdd(&bins[(~rank >> shift) % kBins], 1);
        }
      });
      __syncthreads();
      const int4 own = memory_.histogram[Thread()];
      const int counts[] = {own.x, own.y, own.z, own.w};
      int above = memory_.sums[0].BeforeThread(own.x + own.y + own.z + own.w);
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        if (above < ties_ && above + counts[i] >= ties_) {
          memory_.digit = {kBins - 1 - ((4 * Thread()) + i), above, counts[i]};
        }
        above += counts[i];
      }
      __syncthreads();
      const BestKeysMemory::Digit digit = memory_.digit;
      threshold_ |= static_cast<uint32_t>(digit.value) << shift;
      known = ~0U << shift;
      ties_ -= digit.above;
      if (digit.count == ties_) {
        // All that have these digits are taken, whatever follows them.
        --threshold_;
        ties_ = 0;
        return;
      }
      if (shift == 0) return;
    }
  }

  QUIRE_DEVICE void Collect() {
    int higher = 0;
    int equal = 0;
    ForEachFour<8>([&](int /*four*/, const uint32_t(&ranks)[4]) {
#pragma unroll
      for (const uint32_t rank : ranks) {
        higher += rank > threshold_ ? 1 : 0;
        equal += rank == threshold_ ? 1 : 0;
      }
    });
    higher = memory_.sums[0].BeforeWarp(__reduce_add_sync(kAllLanes, higher));
    equal = memory_.sums[1].BeforeWarp(__reduce_add_sync(kAllLanes, equal));
    int place = higher + Min(equal, ties_);
    int ties = ties_ - equal;  // That are left for this warp.
    ForEachFour<2>([&](int four, const uint32_t(&ranks)[4]) {
      bool wins[4];
#pragma unroll
      for (int i = 0; i < 4; ++i) wins[i] = ranks[i] > threshold_;
      if (ties > 0) [[unlikely]] {
        Deal(
            ties, -1, [&](int i) { return ranks[i] == threshold_; },
            [&](int i, int left) { wins[i] = left > 0; });
      }
      Deal(
          place, 1, [&](int i) { return wins[i]; },
          [&](int i, int at) {
            const int index = (4 * four) + i;
            memory_.ranks[at] = ranks[i];
            memory_.positions[at] = four < earlier_fours_ ? entries_[index] : key_of_first_ + index;
          });
    });
  }

  // Gives the warp's elements that want one, in order, the numbers from `next` on by `step`.
  template <typename Wants, typename Take>
  static QUIRE_DEVICE void Deal(int& next, int step, Wants wants, Take take) {
    int own = next;
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      const uint32_t lanes = __ballot_sync(kAllLanes, wants(i));
      own += step * __popc(lanes & ((1U << Lane()) - 1));
      next += step * __popc(lanes);
    }
#pragma unroll
    for (int i = 0; i < 4; ++i) {
      if (!wants(i)) continue;
      take(i, own);
      own += step;
    }
  }

  BestKeysMemory& memory_;
  uint32_t* row_;
  int32_t* entries_;
  int k_;
  int candidates_;
  int earlier_fours_;
  int fours_;
  int key_of_first_;   // What key element 0 would be, if it belonged to the stretch.
  int skipped_fours_;  // Between the earlier best and the first key.
  uint32_t threshold_ = 0;
  int ties_ = 0;
};

}  // namespace quire::cuda
