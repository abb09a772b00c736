// Divides the narrow sequences among blocks, so that all read about as many bytes.
//
// A unit is a tile of one sequence's rows, for one or more adjacent KV heads. The units' steps are
// laid end to end, each unit's after a lead that stands for its fixed cost, and the line is cut
// into equal spans. A unit that a cut falls in has a part in each of its spans.

#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/cuda/planner/state.h"

namespace quire::cuda {

// Over the narrow sequences, for one KV head.
struct NarrowLoad {
  int64_t tiles;
  int32_t units;
  int32_t longest;  // In tiles.
  int32_t most_rows;

  QUIRE_PORTABLE NarrowLoad operator+(const NarrowLoad& other) const {
    return {tiles + other.tiles, units + other.units, Max(longest, other.longest),
            Max(most_rows, other.most_rows)};
  }
};

template <typename Block>
class NarrowSpans {
 public:
  QUIRE_PORTABLE explicit NarrowSpans(const PlannerState<Block>& state)
      : state_(state), model_(state.params.narrow) {}

  QUIRE_PORTABLE NarrowLoad LoadOf(const Entry& entry) const {
    const int32_t units = RowTiles(entry);
    if (units == 0) return {};
    const int32_t tiles = Max(entry.keys.Tiles(model_.tile_keys), 1);
    return {int64_t{units} * tiles, units, tiles, Min(state_.RowsOf(entry), model_.tile_rows)};
  }

  QUIRE_PORTABLE float TimeOf(const NarrowLoad& load) const {
    const float steps = static_cast<float>(load.tiles) / static_cast<float>(model_.readers);
    return (steps + static_cast<float>(load.units)) * model_.step_time *
           static_cast<float>(state_.params.shape.kv_heads);
  }

  // Gives work to the first `blocks` spans at most.
  QUIRE_PORTABLE void Fill(const NarrowLoad& load, int32_t blocks) {
    Entry* entries = state_.entries;
    if (load.units > 0) {
      head_shift_ = ChooseHeadShift(load, blocks);
      ChooseSpan(load, blocks);
      end_ = state_.block.Scan(
          state_.count, [&](int32_t s) { return ExtentOf(entries[s]); },
          [&](int32_t s, const Extent& before) {
            entries[s].start = before.steps;
            entries[s].first_unit = before.units;
          });
      span_steps_ = Max(span_steps_, CeilDiv<int64_t>(end_.steps, blocks));
    }
    state_.block.ForEach(model_.spans + end_.units, [&](int32_t index) {
      const bool is_first = index < model_.spans;
      if (is_first) state_.params.work.arrivals[index] = 0;
      state_.params.work.narrow_pieces[index] =
          is_first ? FirstPieceOf(index) : UnitPiece(index - model_.spans);
    });
  }

 private:
  struct Extent {
    int64_t steps;
    int32_t units;

    QUIRE_PORTABLE Extent operator+(const Extent& other) const {
      return {steps + other.steps, units + other.units};
    }
  };

  struct Unit {
    const Entry& entry;
    int32_t index;  // Within the entry.
  };

  QUIRE_PORTABLE int32_t RowTiles(const Entry& entry) const {
    if (entry.is_wide || entry.sequence.q_len == 0) return 0;
    return CeilDiv(state_.RowsOf(entry), model_.tile_rows);
  }
  QUIRE_PORTABLE int32_t HeadGroups() const { return state_.params.shape.kv_heads >> head_shift_; }
  QUIRE_PORTABLE int32_t TilesPerStep() const { return model_.readers >> head_shift_; }

  QUIRE_PORTABLE int32_t StepsOf(const Entry& entry) const {
    return Max(CeilDiv(entry.keys.Tiles(model_.tile_keys), TilesPerStep()), 1);
  }

  // From the start of one of the entry's units to the start of the next.
  QUIRE_PORTABLE int64_t StrideOf(const Entry& entry) const {
    if (lead_ > 0) return lead_ + StepsOf(entry);
    return RoundUp<int64_t>(StepsOf(entry), span_steps_);
  }

  QUIRE_PORTABLE Extent ExtentOf(const Entry& entry) const {
    const int32_t units = RowTiles(entry) * HeadGroups();
    return {units * StrideOf(entry), units};
  }

  // Adjacent heads lie side by side in memory, so reading them together suits DRAM. But a unit then
  // has more parts, and each is larger, so this is only for batches that leave few cuts in a unit.
  QUIRE_PORTABLE int32_t ChooseHeadShift(const NarrowLoad& load, int32_t blocks) const {
    constexpr float kMaxMergeSteps = 1;
    if (state_.params.invariant) return 0;
    const float parts = static_cast<float>(blocks) * static_cast<float>(load.longest) /
                        (static_cast<float>(load.tiles) * static_cast<float>(HeadGroups()));
    int32_t shift = model_.max_head_shift;
    for (; shift > 0; --shift) {
      const auto heads = static_cast<float>(1 << shift);
      const float merged_rows = ((parts * heads) + 1) * heads * static_cast<float>(load.most_rows);
      const bool has_enough = load.tiles * HeadGroups() >= int64_t{blocks} * model_.readers * 32;
      if (has_enough && merged_rows * model_.merge_steps <= kMaxMergeSteps) break;
    }
    return shift;
  }

  // Sets the least length of a span, and whether each unit starts a span of its own.
  QUIRE_PORTABLE void ChooseSpan(const NarrowLoad& load, int32_t blocks) {
    const int32_t longest = CeilDiv(load.longest, TilesPerStep());
    const int64_t units = int64_t{load.units} * HeadGroups();
    const float steps = static_cast<float>(load.tiles) * static_cast<float>(HeadGroups()) /
                        static_cast<float>(TilesPerStep());
    const float share = steps / static_cast<float>(blocks);

    // Past this, a further part costs the merge more than it saves the reading.
    const float merge_steps =
        model_.merge_steps * static_cast<float>(load.most_rows << head_shift_);
    int32_t least = Max(model_.min_steps,
                        static_cast<int32_t>(sqrtf(static_cast<float>(longest) * merge_steps)));
    if (state_.params.forced_parts > 0) least = CeilDiv(longest, state_.params.forced_parts);

    // A block that has one piece starts and ends sooner, which is worth a few idle ones.
    if (units <= blocks) {
      const float fair_parts = static_cast<float>(longest) / share;
      const int32_t parts = state_.params.invariant ? 1 : static_cast<int32_t>(fair_parts + 0.01F);
      lead_ = 0;
      span_steps_ = Max(least, CeilDiv(longest, Max(parts, 1)));
      const bool is_even = static_cast<float>(span_steps_) <= Max<float>(least, (1.1F * share) + 3);
      if (state_.params.invariant) return;
      if (is_even) {
        const auto extent = [&](int32_t s) { return ExtentOf(state_.entries[s]).steps; };
        if (state_.block.Sum(state_.count, extent) <= blocks * span_steps_) return;
      }
    }
    lead_ = 1;
    span_steps_ = Max(least, lead_ + 1);
  }

  QUIRE_PORTABLE Unit UnitAt(int64_t step) const {
    const Entry& entry = state_.entries[FindLastAtMost(
        state_.count, step, [&](int32_t s) { return state_.entries[s].start; })];
    return {entry, static_cast<int32_t>((step - entry.start) / StrideOf(entry))};
  }

  QUIRE_PORTABLE Piece FirstPieceOf(int32_t span) const {
    const int64_t begin = span * span_steps_;
    if (begin >= end_.steps) return {.parts = 1};
    const Unit first = UnitAt(begin);
    const Unit last = UnitAt(Min(begin + span_steps_ - lead_, end_.steps) - 1);
    const int32_t number = first.entry.first_unit + first.index;
    Piece piece = MakePiece(first, span);
    piece.next = model_.spans + number + 1;
    piece.more = last.entry.first_unit + last.index - number;
    return piece;
  }

  // The first part of a unit. Each unit has one here, which also makes it the place to ask for its
  // merge, but a span that begins with it has its own copy.
  QUIRE_PORTABLE Piece UnitPiece(int32_t number) const {
    const Entry& entry = state_.entries[FindLastAtMost(
        state_.count, number, [&](int32_t s) { return state_.entries[s].first_unit; })];
    return MakePiece({entry, number - entry.first_unit}, kNone);
  }

  QUIRE_PORTABLE Piece MakePiece(const Unit& unit, int32_t span) const {
    const Entry& entry = unit.entry;
    const int64_t begin = entry.start + (unit.index * StrideOf(entry)) + lead_;
    const int32_t steps = StepsOf(entry);
    const auto first_span = static_cast<int32_t>(begin / span_steps_);
    const int32_t part = span == kNone ? 0 : span - first_span;
    const bool is_whole = state_.params.invariant;
    if (is_whole && part > 0) return {.parts = 1};
    const int32_t parts =
        is_whole ? 1 : static_cast<int32_t>((begin + steps - 1) / span_steps_) - first_span + 1;

    Piece piece = {.sequence = entry.sequence,
                   .kv_head = (unit.index % HeadGroups()) << head_shift_,
                   .first_row = unit.index / HeadGroups() * model_.tile_rows,
                   .partial_row = kNone,
                   .shared_queries = kNone,
                   .head_shift = head_shift_,
                   .first_span = first_span,
                   .parts = 1};
    piece.rows = Min(model_.tile_rows, state_.RowsOf(entry) - piece.first_row);
    KeyRange keys = entry.keys;
    if (parts > 1) {
      keys = TilesOf(keys, model_.tile_keys,
                     (((first_span + part) * span_steps_) - begin) * TilesPerStep(),
                     span_steps_ * TilesPerStep());
    }
    keys = state_.KeysOfRows(entry.sequence, keys, piece.first_row, piece.rows);
    piece.key_begin = keys.begin;
    piece.key_end = keys.end;
    if (parts == 1 && entry.leader == kNone) return piece;

    const PartList own = parts > 1 ? SpanParts(first_span, parts, state_.params.work.slot_rows)
                                   : MemberPart(entry, piece.kv_head);
    piece.partial_row = own[part];
    if (model_.merges && entry.leader == kNone) {
      piece.parts = parts;
    } else if (span == kNone) {
      AskForMerge(entry, piece, own);
    }
    return piece;
  }

  // Where a member of a group leaves a result that is not cut.
  QUIRE_PORTABLE PartList MemberPart(const Entry& entry, int32_t kv_head) const {
    const Shape& shape = state_.params.shape;
    const int32_t query = state_.entries[entry.leader].first_shared_query + entry.first_query;
    return {.count = 1,
            .first = state_.params.first_member_row +
                     (query * shape.kv_heads * shape.group.value()) +
                     (kv_head * state_.RowsOf(entry))};
  }

  QUIRE_PORTABLE void AskForMerge(const Entry& entry, const Piece& piece, PartList own) const {
    const int32_t group = state_.params.shape.group.value();
    for (int32_t head = piece.kv_head; head < piece.kv_head + (1 << head_shift_); ++head) {
      PartList shared = {};
      if (entry.leader != kNone) {
        const Entry& leader = state_.entries[entry.leader];
        shared = state_.JobParts(leader, leader.queries * group, head, entry.first_query * group);
      }
      state_.AddMergeTasks(entry.sequence, head, piece.first_row, piece.rows, own, shared);
      own.first += piece.rows;
    }
  }

  const PlannerState<Block>& state_;
  const NarrowModel& model_;
  int32_t head_shift_ = 0;
  int32_t lead_ = 0;  // 0 if each unit starts a span.
  int64_t span_steps_ = 1;
  Extent end_ = {};
};

}  // namespace quire::cuda
