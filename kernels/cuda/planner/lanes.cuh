// A batch without a planner, as a warp holds it: one sequence in each lane. These are the Lanes of
// direct.h.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/faults.cuh"
#include "kernels/cuda/planner/direct.h"
#include "kernels/cuda/ptx/copy.cuh"
#include "kernels/cuda/ptx/grid.cuh"

namespace quire::cuda {

// A model's other kernels leave nothing in L2. This asks for the lengths and the start of the page
// tables, and reads no value, so it need not wait for the kernel before.
QUIRE_DEVICE void PrefetchBatch(const BatchView& batch) {
  constexpr int kLineBytes = 128;
  constexpr int kMostRows = 64;
  const int row = (static_cast<int>(threadIdx.x / kWarpSize) * gridDim.x) + blockIdx.x;
  const int shift = batch.key_entries.is_int64 ? 3 : 2;
  if (row < Min(batch.row_count, kMostRows) && (Lane() * kLineBytes) >> shift < batch.width) {
    PrefetchToL2(static_cast<const char*>(batch.key_entries.data) +
                 ((row * batch.row_stride) << shift) + (Lane() * kLineBytes));
  }
  const void* lengths = Lane() == 0 ? batch.kv_lens.data : batch.q_offsets.data;
  if (row == 0 && lengths != nullptr) PrefetchToL2(lengths);
}

QUIRE_COLD CheckedSequence ReadAnySequence(const AttendParams& params, int s) {
  return ReadSequence(params.batch, params.mask, s);
}

class BatchLanes {
 public:
  // REQUIRES: at most kMaxDirectSequences.
  QUIRE_DEVICE explicit BatchLanes(const AttendParams& params) : params_(params) {
    const int s = Min(Lane(), params.batch.sequences - 1);
    own_ = IsPlain(params.batch) ? ReadSequence<true>(params.batch, params.mask, s)
                                 : ReadAnySequence(params, s);
    has_faults_ = AnyLane(!IsSound(params, own_));
    if (has_faults_ && AnyLane(IsInOffsets(own_.fault))) [[unlikely]] {
      static_cast<Sequence&>(own_) = FaultyShare(params.batch, s);
      if (!IsInOffsets(own_.fault)) own_.fault = {};
    }
    tiles_ = Lane() == s ? DirectTiles(params.direct, own_) : 0;
  }

  // In the lengths and offsets.
  QUIRE_DEVICE bool has_faults() const { return has_faults_; }

  // By one warp of the grid.
  QUIRE_DEVICE void HandleFaults() const {
#pragma unroll 1
    for (int s = 0; s < params_.batch.sequences; ++s) {
      if (Lane() == s && !IsSound(params_, own_)) ReportFault(params_, own_, own_.fault);
      const Sequence sequence = (*this)[s];
      if (sequence.pool_entries == kFaulty) PoisonRows(params_, sequence, Lane(), kWarpSize);
    }
  }

  QUIRE_DEVICE Sequence operator[](int s) const { return WordsFromLane<Sequence>(own_, s); }

  template <typename Value>
  QUIRE_DEVICE uint32_t Sum(Value value) const {
    return __reduce_add_sync(kAllLanes, static_cast<uint32_t>(value(tiles_)));
  }

  template <typename Value>
  QUIRE_DEVICE int32_t Most(Value value) const {
    return __reduce_max_sync(kAllLanes, value(tiles_));
  }

  template <typename Count>
  QUIRE_DEVICE Owner Find(Count count, int32_t slot) const {
    const int32_t slots = count(tiles_);
    const int32_t before = ScanLanes<kWarpSize>(slots) - slots;
    const uint32_t owners = __ballot_sync(kAllLanes, slot >= before && slot < before + slots);
    const int s = 31 - __clz(static_cast<int>(owners | 1));
    return {(*this)[s], FromLane(before, s), owners == 0 ? 0 : FromLane(slots, s)};
  }

 private:
  const AttendParams& params_;
  CheckedSequence own_;
  bool has_faults_;
  int32_t tiles_;
};

// By one warp of a call without a planner.
QUIRE_COLD void HandleBatchFaults(const AttendParams& params) { BatchLanes(params).HandleFaults(); }

// Whether one thread's share of the entries that hold `keys` is in the pool. Reports them if not.
template <int kBatch>
QUIRE_DEVICE bool ArePagesSound(const AttendParams& params, const Sequence& sequence, KeyRange keys,
                                int thread, int threads) {
  CheckedSequence it = {{.index = sequence.index}, {}};
  CheckEntries(params.batch, ScanEntries<kBatch>(params.batch, sequence, keys, thread, threads),
               it);
  if (IsSound(params, it)) [[likely]] {
    return true;
  }
  ReportFault(params, it, it.fault);
  return false;
}

}  // namespace quire::cuda
