// Decides which of the blocks that have the parts of a narrow piece merge them.
//
// Usually that is whichever finishes last. If the parts are large, the others wait for it and take
// a share each. They wait only so long, since on a card that is shared it may need one of their
// SMs; if any gives up, the last does it all.

#pragma once

#include <cstdint>

#include "kernels/cuda/params.h"
#include "kernels/cuda/ptx/grid.cuh"

namespace quire::cuda {

// A block's place among those that merge. It has no share if its rank is not below their count.
struct Mergers {
  int32_t rank = 0;
  int32_t count = 0;
};

// Which of a piece's blocks wait for the last. Only the last part's can have more pieces to do, and
// that one says kOthers where the rest say kAll.
enum class Waiting : uint8_t { kNone, kAll, kOthers };

// For one warp of the block. The planner clears the piece's word. Without one it may hold
// anything, so the first part's block writes a tag, and an arrival counts only if it finds that.
class Arrivals {
 public:
  QUIRE_DEVICE Arrivals(const AttendParams& params, const NarrowPiece& piece)
      : tag_(params.direct ? kTag : 0),
        span_blocks_(params.span_blocks),
        parts_(Uniform(piece.parts) * span_blocks_) {
    const int shift = params.direct.cluster_shift;
    const int block = static_cast<int>(blockIdx.x);
    part_ = (block >> shift) - (Uniform(piece.first_span) * span_blocks_);
    word_ = params.work.arrivals + (block - (part_ << shift));
  }

  // As the block starts.
  QUIRE_DEVICE void Open() const {
    if (tag_ != 0 && part_ == 0 && Thread() == 0) StoreRelaxed(word_, tag_);
  }

  // Unless no block waits, Leave must follow.
  QUIRE_DEVICE Mergers Join(Waiting waiting) const {
    uint32_t state = Arrive(waiting == Waiting::kOthers && part_ == parts_ - 1 ? kOneIsBusy : 0);
    const Mergers alone = {0, HasAll(state) ? 1 : 0};
    if (waiting == Waiting::kNone) {
      if (HasAll(state) && LaneHere() == 0) StoreRelaxed(word_, 0);
      return alone;
    }
#pragma unroll 1
    for (int polls = 0; !HasAll(state); ++polls) {
      if (waiting == Waiting::kOthers) return {};
      const uint32_t before = state;
      const bool gives_up = polls >= kMostPolls;
      state = StateIn(gives_up ? SwapAndAcquire(word_, tag_ + state, tag_ + (state | kOneGaveUp))
                               : LoadAndAcquire(word_));
      if (gives_up && state == before) return {};
    }
    if ((state & kOneGaveUp) != 0) return alone;
    return {part_, parts_ - ((state & kOneIsBusy) != 0 ? span_blocks_ : 0)};
  }

  // Calls work(), under which the count of those that have left makes its round trip.
  template <typename Work>
  QUIRE_DEVICE void Leave(bool is_counted, Work work) const {
    const uint64_t before = is_counted ? CountRelaxed(word_, kLeft) : 0;
    work();
    if ((before & kLeftMask) == (parts_ - 1) * kLeft) StoreRelaxed(word_, 0);
  }

 private:
  static constexpr uint64_t kTag = 0xA5C3'96E1'7B00'0000;
  static constexpr uint32_t kArrivedMask = (1 << 10) - 1;
  static constexpr uint32_t kLeft = 1 << 10;
  static constexpr uint32_t kLeftMask = kArrivedMask * kLeft;
  static constexpr uint32_t kOneIsBusy = 1 << 20;
  static constexpr uint32_t kOneGaveUp = 1 << 21;
  static constexpr int kMostPolls = 128;  // About 50 microseconds.
  static constexpr int kMostTries = 1 << 28;

  QUIRE_DEVICE bool HasAll(uint32_t state) const { return (state & kArrivedMask) == parts_; }

  // The first lane's word, less the tag. All ones if it lacks that.
  QUIRE_DEVICE uint32_t StateIn(uint64_t word) const {
    return Uniform(word - tag_ < 2 * kOneGaveUp ? static_cast<int>(word - tag_) : -1);
  }

  // Returns the state as it leaves it. A retry waits only for a block with a lower number to have
  // started.
  QUIRE_DEVICE uint32_t Arrive(uint32_t flag) const {
    uint32_t before;
    int tries = 0;
#pragma unroll 1
    do {
      if (++tries == kMostTries) __trap();
      before = StateIn(CountArrival(word_, 1 + flag));
    } while ((before & kArrivedMask) >= parts_);
    return before + 1 + flag;
  }

  uint64_t tag_;
  int span_blocks_;
  int parts_;  // Here each block of a span counts as one.
  int part_;
  uint64_t* word_;
};

}  // namespace quire::cuda
