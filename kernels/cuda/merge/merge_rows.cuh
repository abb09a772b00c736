// Finishes rows that pieces left in parts, on any number of warps.
//
// The reads are few and far apart, so what counts is having them all in flight. Four lanes take 64
// columns of one row, four parts at a time. If there are lanes to spare, they divide the parts.

#pragma once

#include "kernels/cuda/common/results.cuh"
#include "kernels/cuda/ptx/grid.cuh"

namespace quire::cuda {

// Numbers the lanes that a merge has work for. From its lowest bit up, a number says: which of four
// lanes, which parts, which 64 columns, which row and which task.
class MergeLanes {
 public:
  static constexpr int kFours = 4;  // Groups of four columns, for each lane.
  static constexpr int kStep = 16;  // Columns from one to the next.
  static constexpr int kBatch = 4;  // Parts in flight.

  // Parts are divided among lanes only as far as there are about `threads` in all.
  QUIRE_DEVICE MergeLanes(int dim, int tasks, int most_rows, int most_parts, int threads)
      : column_shift_(BitWidth((dim - 1) >> 6)),
        row_shift_(BitWidth(most_rows - 1)),
        count_(tasks << (row_shift_ + column_shift_ + 2)),
        part_shift_(Clamp(
            Min(BitWidth((most_parts - 1) >> 2), BitWidth(threads - 1) - BitWidth(count_ - 1)), 0,
            3)) {}

  struct Place {
    int task;
    int row;
    int column;  // The first.
    int part;    // The first, and the rest are part_step() apart.
  };

  QUIRE_DEVICE Place operator[](int lane) const {
    const int rest = lane >> (2 + part_shift_);
    return {rest >> (column_shift_ + row_shift_), Low(rest >> column_shift_, row_shift_),
            (64 * Low(rest, column_shift_)) + (4 * Low(lane, 2)), Low(lane >> 2, part_shift_)};
  }

  QUIRE_DEVICE int warps() const { return ((count_ << part_shift_) + kWarpSize - 1) >> 5; }
  QUIRE_DEVICE int part_step() const { return 1 << part_shift_; }

 private:
  static QUIRE_DEVICE int Low(int value, int bits) { return value & ((1 << bits) - 1); }

  int column_shift_;
  int row_shift_;
  int count_;
  int part_shift_;
};

// A lane's columns of one row, over some of its parts.
struct MergedColumns {
  RowTotal total;
  float4 fours[MergeLanes::kFours];

  QUIRE_DEVICE void MoveTo(float max) {
    const float factor = Rebase(total, max);
#pragma unroll
    for (float4& four : fours) four = Scaled(four, factor);
  }

  // After MoveTo the larger maximum, this rounds as Blend does.
  QUIRE_DEVICE void Add(const MergedColumns& other) {
    const float weight = Exp2(other.total.max - Baseline(total.max));
    total.sum = fmaf(weight, other.total.sum, total.sum);
#pragma unroll
    for (int i = 0; i < MergeLanes::kFours; ++i) {
      fours[i] = AddScaled(fours[i], other.fours[i], weight);
    }
  }
};

// The partial row of a part, counted through all the lists. kNone past the last.
template <int kLists>
QUIRE_DEVICE int PartAmong(const PartList (&lists)[kLists], int part) {
  int index = kNone;
#pragma unroll
  for (int i = 0; i < kLists; ++i) {
    if (static_cast<uint32_t>(part) < lists[i].count) index = lists[i][part];
    part -= lists[i].count;
  }
  return index;
}

// Reads past L1, since other blocks wrote the parts, and may read past a row's end.
template <bool kInOrder, int kLists>
QUIRE_DEVICE MergedColumns AddOwnParts(const AttendParams& params, const MergeLanes& lanes,
                                       const MergeLanes::Place& place,
                                       const PartList (&lists)[kLists]) {
  constexpr int kBatch = MergeLanes::kBatch;
  const auto* totals = reinterpret_cast<const float2*>(params.work.partial_totals + place.row);
  const auto* outputs =
      reinterpret_cast<const char*>(PartialOutput(params, place.row) + place.column);
  const uint32_t row_bytes = params.shape.value_dim * sizeof(float);
  MergedColumns sum = {{-kInfinity, 0}, {}};
  int count = 0;
#pragma unroll
  for (const PartList& list : lists) count += list.count;
#pragma unroll 1
  for (int first = place.part; AnyLane(first < count); first += kBatch * lanes.part_step()) {
    MergedColumns batch[kBatch] = {};
    float max = sum.total.max;
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      const uint32_t index = PartAmong(lists, first + (j * lanes.part_step()));
      const bool exists = index != static_cast<uint32_t>(kNone);
      float2 total = {-kInfinity, 0};
      LoadPastL1If(exists, totals + index, total);
      batch[j].total = {total.x, total.y};
      const auto* row = reinterpret_cast<const float4*>(outputs + (uint64_t{index} * row_bytes));
#pragma unroll
      for (int i = 0; i < MergeLanes::kFours; ++i) {
        LoadPastL1If(exists, row + (i * MergeLanes::kStep / 4), batch[j].fours[i]);
      }
      max = fmaxf(max, total.x);
    }
    if (!kInOrder) sum.MoveTo(max);
#pragma unroll
    for (int j = 0; j < kBatch; ++j) {
      if (kInOrder) sum.MoveTo(fmaxf(sum.total.max, batch[j].total.max));
      sum.Add(batch[j]);
    }
  }
  return sum;
}

// By a warp, whose number among the merge's is `warp`, and may lie past the last. kInOrder adds one
// part after the other, and needs lanes that do not divide them.
//
// task_of(index) has the `rows` and `lists` of a MergeTask, for any index: with no rows, if there
// is no such task. wait_for_parts() is called as late as it can be.
template <bool kInOrder = false, typename TaskOf, typename WaitForParts>
QUIRE_DEVICE void MergeAsWarp(const AttendParams& params, const MergeLanes& lanes, int warp,
                              TaskOf task_of, WaitForParts wait_for_parts) {
  MergeLanes::Place place = lanes[(warp * kWarpSize) + LaneHere()];
  const auto task = task_of(place.task);
  if (place.row >= task.rows.rows || place.column >= params.shape.value_dim) {
    place.row = 0;
    place.part = kUnbounded;
  }
  const QueryRow row =
      RowOf(params.shape, {.index = task.rows.sequence, .first_token = task.rows.first_token},
            task.rows.kv_head, task.rows.first_row + place.row);
  const RowEnd end(params, row, task.rows.kv_head);
  char* output = AddressOf(params.output, row);
  wait_for_parts();

  MergedColumns sum = AddOwnParts<kInOrder>(params, lanes, place, task.lists);
  if (lanes.part_step() > 1) {
    float max = sum.total.max;
#pragma unroll 1
    for (int mask = 4; mask < 4 * lanes.part_step(); mask *= 2) {
      max = fmaxf(max, FromLaneXor(max, mask));
    }
    sum.MoveTo(max);
#pragma unroll 1
    for (int mask = 4; mask < 4 * lanes.part_step(); mask *= 2) {
      const auto add = [mask](float& value) { value += FromLaneXor(value, mask); };
      add(sum.total.sum);
#pragma unroll
      for (float4& four : sum.fours) add(four.x), add(four.y), add(four.z), add(four.w);
    }
  }
  const bool stores = place.part == 0;
  const float factor = end.Finish(params, sum.total, stores && place.column == 0);
#pragma unroll
  for (float4& four : sum.fours) four = Scaled(four, factor);
  StoreFours<MergeLanes::kStep>(params.output_type, output, place.column,
                                stores ? params.shape.value_dim : 0, sum.fours);
}

}  // namespace quire::cuda
