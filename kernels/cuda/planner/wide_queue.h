// Fills the wide kernel's queue: the longest pieces first, among heads whose keys fit L2 together.
// If there are too few pieces to occupy the card, the long ones are cut into parts.

#pragma once

#include <cstdint>

#include "kernels/cuda/planner/sequences.h"
#include "kernels/cuda/planner/step.h"

namespace quire::cuda {

// The step's narrow work, if the two kernels can run at the same time.
struct NarrowShare {
  int32_t sms;
  float time_beside;  // On those.
  float time_alone;   // On the whole card.
};

template <typename Block>
class WideQueue {
 public:
  QUIRE_PORTABLE explicit WideQueue(const Step<Block>& step)
      : step_(step), model_(step.params.wide), tables_(step.tables) {}

  QUIRE_PORTABLE void Weigh(int32_t j, WideLoad& load) const {
    const Job& job = tables_.jobs[j];
    if (!job.is_wide) return;
    // The first rows see the fewest keys, and the last the most.
    const int32_t rows = Min(job.rows, model_.tile_rows.value());
    const int32_t first = step_.KeysOfRows(job, job.keys, 0, rows).Tiles(model_.tile_keys);
    const int32_t last =
        step_.KeysOfRows(job, job.keys, job.rows - rows, rows).Tiles(model_.tile_keys);
    tables_.cuts[j].tiles = last;
    load.tiles.Add<Block>(int64_t{UncutPieces(job)} * (first + last) / 2);
    Block::Add(&load.pieces, UncutPieces(job));
    Block::Raise(&load.longest, last);
  }

  QUIRE_PORTABLE float TimeOf(const WideLoad& load) const {
    return (load.tiles.value() * model_.step_time) +
           (static_cast<float>(load.pieces) * model_.piece_time);
  }

  // A short piece is over before a ticket for the next could be drawn and followed. So those are
  // dealt, all but the last few, with which the blocks even out.
  QUIRE_PORTABLE int32_t DealtTurns(const WideLoad& load) const {
    constexpr int32_t kShortTiles = 4;
    if (load.longest > kShortTiles) return 1;
    return Max((load.pieces / Max(model_.blocks, 1)) - load.longest + 1, 1);
  }

  // Chooses how to cut the jobs, with the partial rows that are left after `taken`. Returns whether
  // they should run beside the narrow work, and not after it.
  QUIRE_PORTABLE bool ChooseCuts(const WideLoad& load, int32_t taken, const NarrowShare& narrow) {
    taken_ = taken;
    free_rows_ = step_.params.free_rows - taken;
    QueueRow* queue = tables_.queue;
    count_ = step_.block.Scan(
        step_.jobs, [&](int32_t j) { return tables_.jobs[j].is_wide ? 1 : 0; },
        [&](int32_t j, int32_t before) {
          if (tables_.jobs[j].is_wide) queue[before].job = j;
        });
    const Choice choice = BestChoice(TimeOf(load), load.longest, narrow);
    most_tiles_ = choice.most_tiles;
    return choice.runs_after == 0;
  }

  // Returns how many pieces there are.
  QUIRE_PORTABLE int32_t Fill(const WideLoad& load) {
    QueueRow* queue = tables_.queue;
    step_.block.ForEach(count_, [&](int32_t i) {
      queue[Rank(i)].ranked_job = queue[i].job;
      tables_.cuts[queue[i].job].parts = PartsOf(queue[i].job, most_tiles_);
    });
    const Demand total = step_.block.Scan(
        count_,
        [&](int32_t i) {
          return DemandOf(queue[i].ranked_job, tables_.cuts[queue[i].ranked_job].parts);
        },
        [&](int32_t i, const Demand& before) {
          queue[i].first_piece = before.pieces;
          tables_.cuts[queue[i].ranked_job].partial_row =
              step_.params.first_free_row + taken_ + before.partial_rows;
        });
    step_.ShareOut(total.pieces, most_tiles_ >= load.longest, [&](int32_t index) {
      const QueueRow& row =
          queue[FindLastAtMost(count_, index, [&](int32_t i) { return queue[i].first_piece; })];
      step_.params.work.wide_pieces[index] = MakePiece(row.ranked_job, index - row.first_piece);
    });
    return total.pieces;
  }

 private:
  // Ranking takes time in the square of this. More jobs than that balance in any order.
  static constexpr int32_t kMaxRankedJobs = 512;
  // Waiting for the other blocks, and the merge's first loads.
  static constexpr float kMergeTime = 3;
  // From a narrow block's end to the first products of the wide one that takes its SM.
  static constexpr float kStartTime = 3;

  struct Demand {
    int32_t pieces;
    int32_t partial_rows;

    QUIRE_PORTABLE Demand operator+(const Demand& other) const {
      return {pieces + other.pieces, partial_rows + other.partial_rows};
    }
  };

  // The sum of two is the better, and the zero is the worst.
  struct Choice {
    float speed;
    int32_t most_tiles;  // That a piece may have.
    int32_t runs_after;

    QUIRE_PORTABLE Choice operator+(const Choice& other) const {
      if (speed != other.speed) return speed > other.speed ? *this : other;
      return most_tiles > other.most_tiles ? *this : other;
    }
  };

  QUIRE_PORTABLE int32_t UncutPieces(const Job& job) const {
    return model_.tile_rows.DivideUp(job.rows) * step_.params.shape.kv_heads;
  }

  QUIRE_PORTABLE int32_t SegmentOf(int32_t key) const {
    return step_.params.segments.IndexOf(model_.tile_keys.Divide(key));
  }

  // Under batch invariance a job is whole, or else has a part for each of its segments.
  QUIRE_PORTABLE int32_t PartsOf(int32_t j, int32_t most_tiles) const {
    const int32_t tiles = tables_.cuts[j].tiles;
    if (tiles <= most_tiles) return 1;
    if (!step_.params.invariant) return CeilDiv(tiles, most_tiles);
    const KeyRange keys = tables_.jobs[j].keys;
    return SegmentOf(keys.end - 1) - SegmentOf(keys.begin) + 1;
  }

  // Saturates just past what the workspace holds.
  QUIRE_PORTABLE Demand DemandOf(int32_t j, int32_t parts) const {
    const Job& job = tables_.jobs[j];
    const int64_t rows = int64_t{job.rows} * step_.params.shape.kv_heads * parts;
    return {ClampLength(int64_t{UncutPieces(job)} * parts, model_.max_pieces + 1),
            ClampLength(parts > 1 || job.is_partial ? rows : 0, free_rows_ + 1)};
  }

  // Way 0 cuts nothing. The rest cut the longest job into ever more parts: first one more each
  // time, and then ever larger fractions of the card.
  QUIRE_PORTABLE int32_t MostTiles(int32_t way, int32_t longest) const {
    const int32_t parts = way < kCutsTried / 2 ? way + 1 : model_.blocks / (kCutsTried - way);
    const int32_t forced = step_.params.forced_parts;
    return CeilDiv(longest, Clamp(parts, 1, forced > 0 ? forced : parts));
  }

  QUIRE_PORTABLE Choice BestChoice(float time, int32_t longest, const NarrowShare& narrow) const {
    const bool is_forced = step_.params.forced_parts > 0;
    // With four pieces or more to a block, the queue balances them well enough.
    const int32_t blocks_beside = Max(model_.blocks - narrow.sms, 1);
    const float share = time / static_cast<float>(blocks_beside);
    const bool is_balanced = static_cast<float>(longest) * model_.step_time < share / 4;
    if (longest <= 1 || (is_balanced && !is_forced)) return {.most_tiles = kUnbounded};

    constexpr int32_t kSlices = kPlannerThreads / kCutsTried;
    Totals& totals = step_.totals;
    step_.block.ForEach(kCutsTried * Min(kSlices, count_), [&](int32_t thread) {
      const int32_t way = thread % kCutsTried;
      Demand sum = {};
      for (int32_t i = thread / kCutsTried; i < count_; i += kSlices) {
        const int32_t j = tables_.queue[i].job;
        sum = sum + DemandOf(j, PartsOf(j, MostTiles(way, longest)));
        sum = {Min(sum.pieces, model_.max_pieces + 1), Min(sum.partial_rows, free_rows_ + 1)};
      }
      Block::Add(&totals.cut_pieces[way], sum.pieces);
      Block::Add(&totals.cut_rows[way], sum.partial_rows);
    });
    const auto rate = [&](int32_t way) -> Choice {
      const int32_t most_tiles = MostTiles(way, longest);
      const Demand demand = {totals.cut_pieces[way], totals.cut_rows[way]};
      if (demand.pieces > model_.max_pieces || demand.partial_rows > free_rows_) return {};
      if (is_forced) return {1 / static_cast<float>(most_tiles), most_tiles};
      const auto on = [&](int32_t blocks) {
        return Estimate(time, totals.cut_pieces[0], demand, most_tiles, blocks);
      };
      const float beside = Max(on(blocks_beside), narrow.time_beside);
      const float after = narrow.time_alone + kStartTime + on(model_.blocks);
      return {1 / Min(beside, after), most_tiles, after < beside ? 1 : 0};
    };
    return step_.block.Sum(kCutsTried, rate);
  }

  // When the last block ends: after the longest piece, or after whole waves of average ones.
  QUIRE_PORTABLE float Estimate(float uncut_time, int32_t uncut_pieces, const Demand& demand,
                                int32_t most_tiles, int32_t blocks) const {
    const auto pieces = static_cast<float>(demand.pieces);
    const auto parts =
        static_cast<float>(demand.partial_rows) / static_cast<float>(model_.tile_rows.value());
    const float added = (pieces - static_cast<float>(uncut_pieces)) * model_.piece_time;
    const float mean = (uncut_time + added) / pieces;
    const float waves = static_cast<float>(CeilDiv(demand.pieces, blocks)) * mean;
    const float longest = (static_cast<float>(most_tiles) * model_.step_time) + model_.piece_time;
    if (demand.partial_rows == 0) return Max(waves, longest);
    // A part is written by one block, and read by the merge on all of them.
    const float part_waves = parts / static_cast<float>(model_.blocks);
    return Max(waves, longest) + kMergeTime +
           ((Max(part_waves, 1.0F) + part_waves) * model_.part_time);
  }

  QUIRE_PORTABLE int32_t Rank(int32_t i) const {
    if (count_ > kMaxRankedJobs) return i;
    const auto tiles = [&](int32_t row) { return tables_.cuts[tables_.queue[row].job].tiles; };
    const int32_t own = tiles(i);
    int32_t rank = 0;
    for (int32_t other = 0; other < count_; ++other) {
      rank += tiles(other) + (other < i ? 1 : 0) > own ? 1 : 0;
    }
    return rank;
  }

  // One part's share of the keys that some rows of a job see.
  QUIRE_PORTABLE KeyRange KeysOfPart(const Job& job, KeyRange keys, int32_t part,
                                     int32_t parts) const {
    if (parts == 1) return keys;
    if (!step_.params.invariant) {
      const int32_t tiles = CeilDiv(keys.Tiles(model_.tile_keys), parts);
      return TilesOf(keys, model_.tile_keys, int64_t{part} * tiles, tiles);
    }
    const auto edge = [&](int32_t index) {
      const int32_t tile = step_.params.segments.FirstTileOf(SegmentOf(job.keys.begin) + index);
      return Clamp(tile * model_.tile_keys.value(), keys.begin, keys.end);
    };
    return {edge(part), edge(part + 1)};
  }

  // A job's pieces go by part from the last, then by section of heads, then by rows from the last,
  // then by head.
  QUIRE_PORTABLE WidePiece MakePiece(int32_t j, int32_t index) const {
    const Job& job = tables_.jobs[j];
    const Cut& cut = tables_.cuts[j];
    const int32_t kv_heads = step_.params.shape.kv_heads;
    const int32_t row_tiles = model_.tile_rows.DivideUp(job.rows);
    const int32_t part = cut.parts - 1 - (index / (row_tiles * kv_heads));
    index %= row_tiles * kv_heads;

    const int32_t part_keys = Max(cut.tiles / cut.parts, 1) * model_.tile_keys.value();
    const int32_t sections = CeilDiv(kv_heads, Max(model_.cached_keys / part_keys, 1));
    const int32_t section_heads = CeilDiv(kv_heads, sections);
    const int32_t first_head = index / (row_tiles * section_heads) * section_heads;
    const int32_t heads = Min(section_heads, kv_heads - first_head);
    index -= first_head * row_tiles;

    const int32_t first_row = (row_tiles - 1 - (index / heads)) * model_.tile_rows.value();
    Piece piece = step_.MakePiece(job, first_head + (index % heads), first_row,
                                  Min(model_.tile_rows.value(), job.rows - first_row), job.keys);
    const KeyRange keys = KeysOfPart(job, KeysOf(piece), part, cut.parts);
    piece.key_begin = keys.begin;
    piece.key_end = keys.end;
    if (cut.parts > 1 || job.is_partial) {
      const PartList parts = step_.WideParts(j, piece.kv_head, first_row);
      piece.partial_row = parts[part];
      // For a group, the members' own pieces ask.
      if (part == 0 && !job.is_group()) {
        step_.AddMergeTasks(
            {RowsToMerge(piece.sequence, piece.kv_head, first_row, piece.rows), {parts}});
      }
    }
    return FirstSegmentOf(piece, step_.params.segments, model_.tile_keys.value());
  }

  const Step<Block>& step_;
  const WideModel& model_;
  const Tables& tables_;
  int32_t count_ = 0;  // Of wide jobs.
  int32_t taken_ = 0;
  int32_t free_rows_ = 0;
  int32_t most_tiles_ = 0;
};

}  // namespace quire::cuda
