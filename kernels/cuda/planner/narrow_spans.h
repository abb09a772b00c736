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

template <typename Block>
class NarrowSpans {
 public:
  QUIRE_PORTABLE explicit NarrowSpans(const PlannerState<Block>& state)
      : state_(state), model_(state.params.narrow) {}

  QUIRE_PORTABLE void Weigh(const Entry& entry, NarrowLoad& load) const {
    const int32_t units = RowTiles(entry);
    if (units == 0) return;
    const int32_t tiles = Max(entry.keys.Tiles(model_.tile_keys), 1);
    load.tiles.Add<Block>(int64_t{units} * tiles);
    Block::Add(&load.units, units);
    Block::Raise(&load.longest, tiles);
    Block::Raise(&load.most_rows, Min(state_.RowsOf(entry), model_.tile_rows.value()));
  }

  QUIRE_PORTABLE float TimeOf(const NarrowLoad& load) const {
    const float steps = load.tiles.value() / static_cast<float>(1 << model_.reader_shift);
    return (steps + static_cast<float>(load.units)) * model_.step_time *
           static_cast<float>(state_.params.shape.kv_heads);
  }

  // Gives work to the first `blocks` spans at most.
  QUIRE_PORTABLE void Fill(const NarrowLoad& load, int32_t blocks) {
    Entry* entries = state_.entries;
    if (load.units > 0) {
      ChooseStep(load, blocks);
      ChooseSpan(load, blocks);
      end_ = state_.block.Scan(
          state_.count, [&](int32_t s) { return ExtentOf(entries[s]); },
          [&](int32_t s, const Extent& before) {
            entries[s].start = before.steps;
            entries[s].first_unit = before.units;
          });
      span_steps_ = Max(span_steps_, CeilDiv(end_.steps, blocks));
    }
    state_.block.ForEach(model_.spans + end_.units, [&](int32_t index) {
      if (index < model_.spans) state_.params.work.arrivals[index] = 0;
      state_.params.work.narrow_pieces[index] = PieceAt(index);
    });
  }

 private:
  struct Extent {
    int32_t steps;
    int32_t units;

    QUIRE_PORTABLE Extent operator+(const Extent& other) const {
      return {steps + other.steps, units + other.units};
    }
  };

  QUIRE_PORTABLE int32_t RowTiles(const Entry& entry) const {
    return entry.is_wide ? 0 : model_.tile_rows.DivideUp(state_.RowsOf(entry));
  }
  QUIRE_PORTABLE int32_t HeadGroups() const { return state_.params.shape.kv_heads >> head_shift_; }
  QUIRE_PORTABLE int32_t StepsIn(int32_t tiles) const {
    return (Max(tiles - 1, 0) >> step_shift_) + 1;
  }
  QUIRE_PORTABLE int32_t StepsOf(const Entry& entry) const {
    return StepsIn(entry.keys.Tiles(model_.tile_keys));
  }

  // From the start of one of the entry's units to the start of the next.
  QUIRE_PORTABLE int32_t StrideOf(const Entry& entry) const {
    return lead_ > 0 ? lead_ + StepsOf(entry) : RoundUp(StepsOf(entry), span_steps_);
  }

  QUIRE_PORTABLE Extent ExtentOf(const Entry& entry) const {
    const int32_t units = RowTiles(entry) * HeadGroups();
    return {units * StrideOf(entry), units};
  }

  // Adjacent heads lie side by side in memory, so reading them together suits DRAM. But a unit then
  // has more parts, and each is larger, so this is only for batches that leave few cuts in a unit.
  QUIRE_PORTABLE void ChooseStep(const NarrowLoad& load, int32_t blocks) {
    constexpr int32_t kMinStepsForHeads = 32;
    const float tiles = load.tiles.value() * static_cast<float>(state_.params.shape.kv_heads);
    if (!state_.params.invariant &&
        tiles >= static_cast<float>((blocks * kMinStepsForHeads) << model_.reader_shift)) {
      const float parts = static_cast<float>(blocks) * static_cast<float>(load.longest) / tiles;
      const float part_steps = static_cast<float>(load.most_rows) * model_.merge_steps;
      for (head_shift_ = model_.max_head_shift; head_shift_ > 0; --head_shift_) {
        const auto heads = static_cast<float>(1 << head_shift_);
        if (((parts * heads) + 1) * heads * part_steps <= 1) break;
      }
    }
    step_shift_ = model_.reader_shift - head_shift_;
    // With most of the card idle, it is quicker to use half the readers of twice the blocks.
    if (step_shift_ > 2 && 4 * tiles < static_cast<float>(blocks << step_shift_)) --step_shift_;
    // Longer steps keep even the line of an enormous batch within 32 bits.
    while (tiles > 0x1p29F * static_cast<float>(1 << step_shift_)) ++step_shift_;
  }

  // Sets the least length of a span, and whether each unit starts a span of its own.
  QUIRE_PORTABLE void ChooseSpan(const NarrowLoad& load, int32_t blocks) {
    const int32_t longest = StepsIn(load.longest);
    // Past this, a further part costs the merge more than it saves the reading.
    const float merge_steps =
        model_.merge_steps * static_cast<float>(load.most_rows << head_shift_);
    int32_t least = Max(static_cast<int32_t>(sqrtf(static_cast<float>(longest) * merge_steps)), 1);
    if (state_.params.forced_parts > 0) least = CeilDiv(longest, state_.params.forced_parts);

    // A block that has one piece starts and ends sooner, which is worth a few idle ones.
    if (load.units * HeadGroups() <= blocks) {
      const float share = load.tiles.value() * static_cast<float>(HeadGroups()) /
                          static_cast<float>(blocks << step_shift_);
      const auto parts = static_cast<int32_t>((static_cast<float>(longest) / share) + 0.01F);
      lead_ = 0;
      span_steps_ = state_.params.invariant ? longest : Max(least, CeilDiv(longest, Max(parts, 1)));
      if (state_.params.invariant) return;
      if (span_steps_ <= Max(least, static_cast<int32_t>(1.1F * share) + 3)) {
        const auto steps = [&](int32_t s) { return ExtentOf(state_.entries[s]).steps; };
        if (state_.block.Sum(state_.count, steps) <= blocks * span_steps_) return;
      }
    }
    lead_ = 1;
    span_steps_ = Max(least, lead_ + 1);
  }

  // The list holds the first piece of each span, and then the first part of each unit. A span that
  // begins with such a part has its own copy, and the unit's is then only the place to ask for a
  // merge.
  QUIRE_PORTABLE Piece PieceAt(int32_t index) const {
    const bool starts_span = index < model_.spans;
    const int32_t place = starts_span ? index * span_steps_ : index - model_.spans;
    if (starts_span && place >= end_.steps) return {.parts = 1};
    // Two binary searches in step, for this place and for the span's last.
    const int32_t last_step = Min(place + span_steps_ - lead_, end_.steps) - 1;
    const Entry* found = state_.entries;
    const Entry* last = state_.entries;
    for (int32_t count = state_.count; count > 1; count -= count / 2) {
      const int32_t half = count / 2;
      if ((starts_span ? found[half].start : found[half].first_unit) <= place) found += half;
      if (last[half].start <= last_step) last += half;
    }
    const Entry& entry = *found;
    const int32_t unit =
        starts_span ? (place - entry.start) / StrideOf(entry) : place - entry.first_unit;
    Piece piece = MakePiece(entry, unit, starts_span ? index : kNone);
    if (starts_span && lead_ > 0) {
      const int32_t number = entry.first_unit + unit;
      piece.next = model_.spans + number + 1;
      piece.more = last->first_unit + ((last_step - last->start) / StrideOf(*last)) - number;
    }
    return piece;
  }

  // The part of one of the entry's units that lies in `span`, or for kNone its first.
  QUIRE_PORTABLE Piece MakePiece(const Entry& entry, int32_t unit, int32_t span) const {
    const int32_t begin = entry.start + (unit * StrideOf(entry)) + lead_;
    const int32_t first_span = begin / span_steps_;
    const int32_t part = span == kNone ? 0 : span - first_span;
    const bool is_whole = state_.params.invariant;
    if (is_whole && part > 0) return {.parts = 1};
    const int32_t parts =
        is_whole ? 1 : ((begin + StepsOf(entry) - 1) / span_steps_) - first_span + 1;

    const int32_t row_tile = unit < HeadGroups() ? 0 : unit / HeadGroups();
    Piece piece = {.sequence = entry.sequence,
                   .kv_head = (unit - (row_tile * HeadGroups())) << head_shift_,
                   .first_row = row_tile * model_.tile_rows.value(),
                   .partial_row = kNone,
                   .shared_queries = kNone,
                   .head_shift = head_shift_,
                   .first_span = first_span,
                   .parts = 1};
    piece.rows = Min(model_.tile_rows.value(), state_.RowsOf(entry) - piece.first_row);
    KeyRange keys = entry.keys;
    if (parts > 1) {
      const int64_t first_step = ((first_span + part) * span_steps_) - begin;
      keys = TilesOf(keys, model_.tile_keys, first_step << step_shift_,
                     int64_t{span_steps_} << step_shift_);
    }
    if (piece.rows < state_.RowsOf(entry)) {
      keys = state_.KeysOfRows(entry.sequence, keys, piece.first_row, piece.rows);
    }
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
  int32_t step_shift_ = 0;  // A step is 1 << step_shift_ tiles of each head.
  int32_t lead_ = 0;        // 0 if each unit starts a span.
  int32_t span_steps_ = 1;
  Extent end_ = {};
};

}  // namespace quire::cuda
