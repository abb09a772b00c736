// Lets a narrow kernel's blocks do the step's merge tasks together, without another launch.
//
// A block may wait for the others only if all have started: on a card that is shared, the rest may
// need its SM. One that finishes before then leaves, and those that stay divide the tasks.

#pragma once

#include <cstdint>

#include "kernels/cuda/merge/merge_tasks.cuh"

namespace quire::cuda {

// Counters::meeting has three counts of blocks: started, finished, and gone without waiting.
class Meeting {
 public:
  // For the block's first `warps` warps. `news` is three words of shared memory.
  QUIRE_DEVICE Meeting(const AttendParams& params, int32_t* news, int warps)
      : params_(params), counters_(*params.work.counters), news_(news), warps_(warps) {}

  // As the block starts. The last to do so learns how many have gone.
  QUIRE_DEVICE void Enter() const {
    if (Thread() != 0) return;
    const uint32_t before = FetchAdd(&counters_.meeting, 1 << kStarted);
    news_[1] = CountOf(before, kStarted) == blocks() - 1 ? CountOf(before, kFinished) : 0;
  }

  // When the block has stored all its results.
  QUIRE_DEVICE void Merge() const {
    const WorkCounts counts = *params_.work.counts;
    Sync();
    if (Thread() == 0) {
      const uint32_t before =
          FetchAddAndRelease(&counters_.meeting, (1 << kFinished) + (news_[1] << kGone));
      // Those that stay finish last, so they are numbered from the end.
      const bool stays = CountOf(before, kStarted) == blocks();
      news_[1] = stays ? blocks() - 1 - CountOf(before, kFinished) : kNone;
    }
    Sync();
    const int rank = news_[1];
    if (rank == kNone) return;
    RunMergeTasks(params_, counts, rank, Warp(), warps_, [&] {
      if (Thread() == 0) {
        const uint32_t all =
            AcquireWhen(&counters_.meeting, kMask << kFinished, blocks() << kFinished);
        news_[2] = blocks() - CountOf(all, kGone);
      }
      Sync();
      return news_[2];
    });
    const uint32_t last = news_[2] - 1;
    if (Thread() == 0 && atomicInc(&counters_.merging_blocks, last) == last) counters_.meeting = 0;
  }

 private:
  enum Shift : int { kStarted = 0, kFinished = 10, kGone = 20 };
  static constexpr uint32_t kMask = (1 << kFinished) - 1;

  QUIRE_DEVICE void Sync() const { SyncAt(0, warps_ * kWarpSize); }
  static QUIRE_DEVICE int blocks() { return static_cast<int>(gridDim.x); }
  static QUIRE_DEVICE int CountOf(uint32_t word, Shift shift) {
    return static_cast<int>((word >> shift) & kMask);
  }

  const AttendParams& params_;
  Counters& counters_;
  int32_t* news_;
  int warps_;
};

}  // namespace quire::cuda
