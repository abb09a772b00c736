// Divides the narrow jobs among blocks, so that all have about as much to do.
//
// A job has a piece for each tile of its rows and each run of adjacent KV heads. The pieces are
// laid end to end on a line of ticks, each after a lead that stands for its fixed cost, and the
// line is cut into equal spans. A piece that a cut falls in has a part in each of its spans.

#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/cuda/planner/step.h"

namespace quire::cuda {

template <typename Block>
class NarrowSpans {
 public:
  QUIRE_PORTABLE explicit NarrowSpans(const Step<Block>& step)
      : step_(step), model_(step.params.narrow), kv_heads_(step.params.shape.kv_heads) {}

  QUIRE_PORTABLE void Weigh(const Job& job, NarrowLoad& load) const {
    if (job.is_wide || job.rows == 0) return;
    const Form form = FormOf(job);
    const int32_t tiles = Max(job.keys.Tiles(model_.tile_keys), 1);
    load.tile_ticks.Add<Block>(int64_t{form.row_tiles} * tiles * form.step_ticks);
    Block::Add(&load.pieces, form.row_tiles);
    Block::Raise(&load.longest, tiles);
    if (job.is_partial) Block::Add(&load.partial_rows, job.rows * kv_heads_);
    Block::Raise(&load.most_rows, Min(job.rows, form.tile_rows));
  }

  QUIRE_PORTABLE float TimeOf(const NarrowLoad& load) const {
    const auto pieces = static_cast<float>((load.pieces * kv_heads_) >> model_.max_head_shift);
    return (TicksOf(load) + (pieces * static_cast<float>(model_.piece_ticks))) * model_.tick_time;
  }

  // Lays the jobs out for the first `blocks` spans, and takes load.partial_rows of the free rows.
  QUIRE_PORTABLE void Place(const NarrowLoad& load, int32_t blocks) {
    if (load.pieces == 0) return;
    ChooseStep(load, blocks);
    ChooseSpan(load, blocks);
    end_ = step_.block.Scan(
        step_.jobs, [&](int32_t j) { return ExtentOf(step_.tables.jobs[j]); },
        [&](int32_t j, const Extent& before) {
          step_.tables.places[j] = {before.ticks, before.pieces,
                                    step_.params.first_free_row + before.partial_rows,
                                    before.tasks};
        });
    span_ticks_ = Max(span_ticks_, RoundUp(CeilDiv(end_.ticks, blocks), heaviest_step_));
    if (lead_ > 0) KeepEqualPiecesWhole(blocks);
  }

  // Also keeps the first merge tasks for the groups' members.
  QUIRE_PORTABLE void Write() const {
    step_.ShareOut(model_.spans + (lead_ > 0 ? end_.pieces : 0), true, [&](int32_t index) {
      if (index == 0 && end_.tasks > 0) {
        step_.totals.counts.merge_tasks = end_.tasks;
        step_.totals.counts.most_rows = Min(step_.params.shape.group.value(), kMergeTaskRows);
      }
      if (index < model_.spans) {
        step_.params.work.arrivals[index * model_.span_blocks] = 0;
        step_.params.work.spans[index] = MakeSpan(index);
      } else {
        // The list has the first part of every piece. Each later part begins a span.
        VisitPiece(index - model_.spans, [&](int32_t j, const Form& form, const Whole& whole) {
          step_.params.work.narrow_pieces[index - model_.spans] =
              MakePart(step_.tables.jobs[j], form, whole, 0);
        });
      }
    });
  }

  // REQUIRES: the wide jobs have been cut, since a merge may need their parts.
  QUIRE_PORTABLE void AskForMerges() const {
    if (model_.merges && end_.tasks == 0) return;
    step_.ShareOut(end_.pieces, model_.merges, [&](int32_t index) {
      VisitPiece(index, [&](int32_t j, const Form& form, const Whole& whole) {
        const Job& job = step_.tables.jobs[j];
        if (whole.parts.count == 0 || MergesItself(job) || job.is_group()) return;
        for (int32_t head = 0; head < 1 << form.head_shift; ++head) AskForMerge(j, whole, head);
      });
    });
  }

 private:
  // How one job is divided into pieces.
  struct Form {
    int32_t tile_rows;
    int32_t row_tiles;
    int32_t team_shift;
    int32_t head_shift;
    int32_t step_shift;  // A step is 1 << step_shift tiles of each head.
    int32_t step_ticks;
    int32_t ticks;   // Of each piece.
    int32_t stride;  // From the start of one piece to the start of the next.
  };

  struct Extent {
    int32_t ticks;
    int32_t pieces;
    int32_t partial_rows;
    int32_t tasks;

    QUIRE_PORTABLE Extent operator+(const Extent& other) const {
      return {ticks + other.ticks, pieces + other.pieces, partial_rows + other.partial_rows,
              tasks + other.tasks};
    }
  };

  // One piece of a job, before it is cut.
  struct Whole {
    int32_t kv_head;
    int32_t first_row;
    int32_t rows;
    int32_t first_tick;
    int32_t first_span;
    PartList parts;  // Of its first row. None, if it writes the output.
  };

  QUIRE_PORTABLE float TicksOf(const NarrowLoad& load) const {
    return load.tile_ticks.value() * static_cast<float>(kv_heads_) /
           static_cast<float>(1 << model_.reader_shift);
  }

  QUIRE_PORTABLE int32_t TeamShift(int32_t rows) const {
    return rows <= model_.warp_rows ? 0 : (rows <= 2 * model_.warp_rows ? 1 : 2);
  }

  // A team's warps read the same head, so a large team leaves room for fewer.
  QUIRE_PORTABLE int32_t HeadShift(int32_t team_shift) const {
    return Clamp(model_.reader_shift - team_shift, 0, head_shift_);
  }

  QUIRE_PORTABLE int32_t StepShift(int32_t head_shift) const {
    return model_.reader_shift - head_shift + step_bias_;
  }

  QUIRE_PORTABLE Form FormOf(const Job& job) const {
    Form form = {.tile_rows = model_.tile_rows, .row_tiles = 1};
    if (job.rows > form.tile_rows) {
      // The merge needs each query of a group within one piece.
      if (job.is_group()) form.tile_rows -= step_.params.shape.group.Remainder(form.tile_rows);
      form.row_tiles = CeilDiv(job.rows, form.tile_rows);
    }
    form.team_shift = TeamShift(Min(job.rows, form.tile_rows));
    form.head_shift = HeadShift(form.team_shift);
    form.step_shift = StepShift(form.head_shift);
    form.step_ticks = model_.step_ticks[form.team_shift];
    const int32_t tiles = Max(job.keys.Tiles(model_.tile_keys), 1);
    form.ticks = (((tiles - 1) >> form.step_shift) + 1) * form.step_ticks;
    form.stride = lead_ > 0 ? lead_ + form.ticks : RoundUp(form.ticks, span_ticks_);
    return form;
  }

  QUIRE_PORTABLE Extent ExtentOf(const Job& job) const {
    if (job.is_wide || job.rows == 0) return {};
    const Form form = FormOf(job);
    const int32_t pieces = form.row_tiles * (kv_heads_ >> form.head_shift);
    const int32_t rows = job.is_partial ? job.rows * kv_heads_ : 0;
    return {pieces * form.stride, pieces, rows, job.is_group() ? 0 : TasksBefore(rows)};
  }

  // Among a member's rows, counted through all its heads. REQUIRES: `row` is a query's first.
  QUIRE_PORTABLE int32_t TasksBefore(int32_t row) const {
    const Divisor& group = step_.params.shape.group;
    return group.Divide(row) * CeilDiv(group.value(), kMergeTaskRows);
  }

  // Taking adjacent heads together makes fewer pieces, and suits DRAM, where those heads lie side
  // by side. But a piece that is cut then has more parts, and each is larger.
  QUIRE_PORTABLE void ChooseStep(const NarrowLoad& load, int32_t blocks) {
    constexpr float kManySteps = 32;  // For a block. From here on, DRAM's gain is worth a merge.
    const auto step = static_cast<float>(model_.step_ticks[0]);
    const float share = TicksOf(load) / static_cast<float>(blocks);
    const int32_t pieces = load.pieces * kv_heads_;
    const float leads =
        static_cast<float>(pieces * model_.piece_ticks) / static_cast<float>(blocks);
    const float parts = static_cast<float>(load.longest >> model_.reader_shift) * step / share;
    const float part_ticks = static_cast<float>(load.most_rows) * model_.merge_ticks;
    for (head_shift_ = step_.params.invariant ? 0 : model_.max_head_shift; head_shift_ > 0;
         --head_shift_) {
      const auto heads = static_cast<float>(1 << head_shift_);
      const bool helps = share >= kManySteps * step || pieces >> (head_shift_ - 1) > blocks;
      const float saved = step + (leads * (1 - (1 / heads)));
      if (helps && ((parts * heads) + 1) * heads * part_ticks <= saved) break;
    }
    // With most of the card idle, it is quicker to use half the readers of twice the blocks.
    if (head_shift_ == 0 && model_.reader_shift > 2 && 4 * share < step) step_bias_ = -1;
    // Longer steps keep even the line of an enormous batch within 32 bits.
    step_bias_ += BitWidth(static_cast<int32_t>(TicksOf(load) * 0x1p-27F));
  }

  // Sets the least length of a span, and whether each piece starts a span of its own.
  QUIRE_PORTABLE void ChooseSpan(const NarrowLoad& load, int32_t blocks) {
    const int32_t team_shift = TeamShift(load.most_rows);
    const int32_t head_shift = HeadShift(team_shift);
    heaviest_step_ = model_.step_ticks[team_shift];
    const auto step = static_cast<float>(heaviest_step_);
    // These count in such steps.
    const int32_t longest = ((load.longest - 1) >> StepShift(head_shift)) + 1;
    const float merge =
        model_.merge_ticks * static_cast<float>(load.most_rows << head_shift) / step;
    // Past this, a further part costs the merge more than it saves the reading.
    int32_t least =
        Max(static_cast<int32_t>(sqrtf(static_cast<float>(longest) * merge)), model_.span_blocks);
    const float steps_in_all = ldexpf(TicksOf(load), -step_bias_) / step;
    const float share = steps_in_all / static_cast<float>(blocks);
    const bool has_a_span_each = (load.pieces * kv_heads_) >> head_shift <= blocks;
    if (has_a_span_each && static_cast<float>(longest - model_.uncut_steps) <=
                               Max(share, steps_in_all / model_.saturating_spans)) {
      least = longest;
    }
    if (step_.params.forced_parts > 0) least = CeilDiv(longest, step_.params.forced_parts);
    longest_ticks_ = longest * heaviest_step_;

    // A block that has one piece starts and ends sooner, which is worth a tenth and three steps.
    if (has_a_span_each) {
      const auto parts = static_cast<int32_t>((static_cast<float>(longest) / share) + 0.01F);
      const int32_t steps =
          step_.params.invariant ? longest : Max(least, CeilDiv(longest, Max(parts, 1)));
      lead_ = 0;
      span_ticks_ = steps * heaviest_step_;
      if (step_.params.invariant) return;
      if (steps <= Max(least, static_cast<int32_t>(1.1F * share) + (3 * model_.span_blocks))) {
        const auto ticks = [&](int32_t j) { return ExtentOf(step_.tables.jobs[j]).ticks; };
        if (step_.block.Sum(step_.jobs, ticks) <= blocks * span_ticks_) return;
      }
    }
    lead_ = model_.piece_ticks;
    span_ticks_ = Max(least * heaviest_step_, RoundUp(lead_ + 1, heaviest_step_));
  }

  // Memory gives no less if a few blocks are idle, and whole pieces need no merge.
  QUIRE_PORTABLE void KeepEqualPiecesWhole(int32_t blocks) {
    const int32_t stride = lead_ + longest_ticks_;
    const int32_t each = CeilDiv(end_.pieces, blocks);
    const float needed = Min(1.2F * model_.saturating_spans, 0.9F * static_cast<float>(blocks));
    if (int64_t{end_.pieces} * stride == end_.ticks && step_.params.forced_parts == 0 &&
        static_cast<float>(end_.pieces) >= needed * static_cast<float>(each)) {
      span_ticks_ = each * stride;
    }
  }

  // Piece `number` of job `j`.
  QUIRE_PORTABLE Whole WholeOf(int32_t j, const Form& form, int32_t number) const {
    const Job& job = step_.tables.jobs[j];
    const LinePlace& place = step_.tables.places[j];
    const int32_t runs = kv_heads_ >> form.head_shift;
    const int32_t row_tile = number < runs ? 0 : number / runs;
    Whole whole = {.kv_head = (number - (row_tile * runs)) << form.head_shift,
                   .first_row = row_tile * form.tile_rows,
                   .first_tick = place.first_tick + (number * form.stride) + lead_};
    whole.rows = Min(form.tile_rows, job.rows - whole.first_row);
    whole.first_span = whole.first_tick / span_ticks_;
    // A step belongs to the span in which it begins.
    const int32_t last_span = (whole.first_tick + form.ticks - form.step_ticks) / span_ticks_;
    const bool is_short = form.ticks <= model_.uncut_steps * form.step_ticks && lead_ > 0;
    if (last_span > whole.first_span && !is_short && !step_.params.invariant) {
      whole.parts = SpanParts(whole.first_span, last_span - whole.first_span + 1,
                              step_.params.work.slot_rows);
    } else if (job.is_partial) {
      whole.parts = {.count = 1,
                     .first = place.partial_row + (whole.first_row * kv_heads_) +
                              (whole.kv_head * whole.rows)};
    }
    return whole;
  }

  QUIRE_PORTABLE bool MergesItself(const Job& job) const {
    return model_.merges && !job.is_partial;
  }

  // No rows, if the piece has no such part.
  QUIRE_PORTABLE NarrowPiece MakePart(const Job& job, const Form& form, const Whole& whole,
                                      int32_t part) const {
    if (part >= Max(whole.parts.count, 1)) return {};
    KeyRange keys = job.keys;
    if (whole.parts.count > 1) {
      const auto first_step = [&](int32_t span) {
        return CeilDiv(Max((span * span_ticks_) - whole.first_tick, 0), form.step_ticks);
      };
      const int64_t first = first_step(whole.first_span + part);
      const int64_t end = first_step(whole.first_span + part + 1);
      keys = TilesOf(keys, model_.tile_keys, first << form.step_shift,
                     (end - first) << form.step_shift);
    }
    NarrowPiece piece = {step_.MakePiece(job, whole.kv_head, whole.first_row, whole.rows, keys),
                         form.head_shift, form.team_shift, whole.first_span,
                         MergesItself(job) ? whole.parts.count : 1};
    if (whole.parts.count > 0) piece.partial_row = whole.parts[part];
    return piece;
  }

  // Jobs without pieces take no room, so this never finds one.
  QUIRE_PORTABLE int32_t JobAt(int32_t tick) const {
    return FindLastAtMost(step_.jobs, tick,
                          [&](int32_t j) { return step_.tables.places[j].first_tick; });
  }

  QUIRE_PORTABLE Span MakeSpan(int32_t index) const {
    const int32_t tick = index * span_ticks_;
    if (tick >= end_.ticks) return {};
    const int32_t j = JobAt(tick);
    const Job& job = step_.tables.jobs[j];
    const LinePlace& place = step_.tables.places[j];
    const Form form = FormOf(job);
    const int32_t number = (tick - place.first_tick) / form.stride;
    const Whole whole = WholeOf(j, form, number);
    Span span = {.first = MakePart(job, form, whole, index - whole.first_span)};
    if (lead_ == 0) return span;
    // The last piece whose first step begins in this span.
    const int32_t last_tick = Min(tick + span_ticks_ - lead_, end_.ticks) - 1;
    const int32_t last_job = JobAt(last_tick);
    const LinePlace& last = step_.tables.places[last_job];
    const int32_t stride = FormOf(step_.tables.jobs[last_job]).stride;
    span.next = place.first_piece + number + 1;
    span.more = last.first_piece + ((last_tick - last.first_tick) / stride) + 1 - span.next;
    return span;
  }

  template <typename Visit>
  QUIRE_PORTABLE void VisitPiece(int32_t index, Visit visit) const {
    const LinePlace* places = step_.tables.places;
    const int32_t j =
        FindLastAtMost(step_.jobs, index, [&](int32_t i) { return places[i].first_piece; });
    const Form form = FormOf(step_.tables.jobs[j]);
    visit(j, form, WholeOf(j, form, index - places[j].first_piece));
  }

  // The partial results of one row of a group's job.
  QUIRE_PORTABLE PartList GroupParts(int32_t j, int32_t kv_head, int32_t row) const {
    if (step_.tables.jobs[j].is_wide) return step_.WideParts(j, kv_head, row);
    const Form form = FormOf(step_.tables.jobs[j]);
    const int32_t number =
        (row / form.tile_rows * (kv_heads_ >> form.head_shift)) + (kv_head >> form.head_shift);
    Whole whole = WholeOf(j, form, number);
    whole.parts.first += ((kv_head - whole.kv_head) * whole.rows) + row - whole.first_row;
    return whole.parts;
  }

  // A member of a group asks for each query apart, since those may be in different pieces there.
  QUIRE_PORTABLE void AskForMerge(int32_t s, const Whole& whole, int32_t head) const {
    const bool is_member = step_.tables.jobs[s].is_partial;
    const int32_t levels = is_member ? step_.tables.memberships[s].levels : 0;
    const int32_t rows = is_member ? step_.params.shape.group.value() : whole.rows;
    const int32_t kv_head = whole.kv_head + head;
    for (int32_t row = 0; row < whole.rows; row += rows) {
      MergeTask task = {
          RowsToMerge(step_.tables.sequences[s], kv_head, whole.first_row + row, rows),
          {whole.parts}};
      task.lists[0].first += (head * whole.rows) + row;
      for (int32_t level = 0; level < levels; ++level) {
        const Seat seat = step_.tables.memberships[s].seats[level];
        const PartList parts = GroupParts(seat.job, kv_head, (seat.first_query * rows) + row);
        // An array that is indexed at run time cannot stay in registers.
        for (int32_t i = 0; i < kPrefixLevels; ++i) {
          PartList& list = task.lists[1 + i];
          list = i == level ? parts : PartList(list);
        }
      }
      const int32_t before = TasksBefore((kv_head * whole.rows) + row);
      step_.AddMergeTasks(task, is_member ? step_.tables.places[s].first_task + before : kNone);
    }
  }

  const Step<Block>& step_;
  const NarrowModel& model_;
  int32_t kv_heads_;
  int32_t head_shift_ = 0;
  int32_t step_bias_ = 0;
  int32_t heaviest_step_ = 1;  // In ticks. A span is a multiple of it.
  int32_t longest_ticks_ = 0;
  int32_t lead_ = 1;  // 0 if each piece starts a span.
  int32_t span_ticks_ = 1;
  Extent end_ = {};
};

}  // namespace quire::cuda
