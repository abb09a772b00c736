// How a small batch runs with no planner: each block works out its own pieces from the lengths.
// See docs/kernels/scheduling.md.
//
// The narrow rule is written against Lanes, one for each sequence, so that it runs in a test too:
//
//   Sum(value), Most(value)   of value(tiles) over the sequences, given each one's tiles
//   Find(count, slot)         gives each sequence count(tiles) slots, and returns the Owner of one

#pragma once

#include <cmath>
#include <cstdint>

#include "kernels/cuda/planner/sequences.h"

namespace quire::cuda {

inline constexpr int kMaxDirectSequences = kWarpSize;
// That a wide block can have.
inline constexpr int kMaxDirectPieces = 8;

struct Owner {
  Sequence sequence;
  int32_t first_slot;
  int32_t slots;  // 0 if no sequence has the slot.
};

// 0 if the sequence gets no piece.
QUIRE_PORTABLE int32_t DirectTiles(const DirectModel& model, const Sequence& sequence) {
  if (sequence.q_len == 0 || sequence.pool_entries == kFaulty) return 0;
  return Max(KeysOf(sequence).Tiles(model.tile_keys), 1);
}

// Each tile of rows, on each run of heads, has an equal number of clusters, its slots. Every
// sequence gets one of those, and the rest go by length. A cluster's blocks share its keys equally.
template <typename Lanes>
QUIRE_PORTABLE NarrowPiece DirectNarrowPiece(const AttendParams& params, const Lanes& lanes,
                                             int32_t block) {
  const DirectModel& model = params.direct;
  const auto total = static_cast<float>(lanes.Sum([](int32_t tiles) { return tiles; }));
  const auto live = static_cast<int32_t>(lanes.Sum([](int32_t tiles) { return Min(tiles, 1); }));
  const auto longest = static_cast<float>(lanes.Most([](int32_t tiles) { return tiles; }));
  const bool is_even = longest * static_cast<float>(live) <= 1.25F * total;
  const DirectLayout& layout = model.layouts[is_even && total <= model.few_tiles ? 0 : 1];
  const int32_t cluster = block >> model.cluster_shift;
  const int32_t run = layout.slots.Divide(cluster);
  const int32_t slot = cluster - (run * layout.slots.value());

  const float spare =
      static_cast<float>(layout.slots.value() - live) * FastInverse(Max(total, 1.0F));
  const auto parts_of = [&](int32_t tiles) {
    const auto length = static_cast<float>(tiles);
    const float worthwhile = Min(length * layout.parts_per_tile, FastRoot(length * layout.balance));
    // The margin keeps an exact share from being rounded down.
    const auto parts = static_cast<int32_t>(Min(1.001F + (length * spare), worthwhile + 0.5F));
    return Max(tiles > layout.uncut_tiles ? parts : 0, Min(tiles, 1));
  };
  const Owner owner = lanes.Find(parts_of, slot);

  const int32_t row_tile = layout.head_runs.Divide(run);
  const int32_t first_row = row_tile * model.tile_rows;
  const int32_t rows = (owner.sequence.q_len * params.shape.group.value()) - first_row;
  if (owner.slots == 0 || rows <= 0) return {};

  const int32_t part = slot - owner.first_slot;
  const int32_t share = (part << model.cluster_shift) + block - (cluster << model.cluster_shift);
  KeyRange keys = KeysOf(owner.sequence);
  if (const int32_t shares = owner.slots << model.cluster_shift; shares > 1) {
    const int32_t tiles = CeilDiv(keys.Tiles(model.tile_keys), shares);
    keys = TilesOf(keys, model.tile_keys, int64_t{share} * tiles, tiles);
  }
  const PartList parts = SpanParts(cluster - part, owner.slots, params.work.slot_rows);
  return {{.sequence = owner.sequence,
           .kv_head = (run - (row_tile * layout.head_runs.value())) << layout.head_shift,
           .first_row = first_row,
           .rows = Min(rows, model.tile_rows),
           .key_begin = keys.begin,
           .key_end = keys.end,
           .partial_row = owner.slots > 1 ? parts[part] : kNone,
           .shared_queries = kNone},
          layout.head_shift,
          model.team_shift,
          cluster - part,
          owner.slots};
}

// Wide pieces are dealt to the blocks forwards and backwards in turn, which evens out their
// lengths.
QUIRE_PORTABLE int32_t DealtIndex(int32_t block, int32_t blocks, int32_t turn) {
  return (turn * blocks) + (turn % 2 == 0 ? block : blocks - 1 - block);
}

// Without a planner they are numbered by rows from the last, then by sequence and head.
struct DirectWidePlace {
  QUIRE_PORTABLE DirectWidePlace(const AttendParams& params, int32_t block, int32_t blocks,
                                 int32_t turn) {
    const int32_t index = DealtIndex(block, blocks, turn);
    const int32_t rest = params.direct.layouts[0].head_runs.Divide(index);
    const int32_t from_last = rest / params.batch.sequences;
    kv_head = index - (rest * params.shape.kv_heads);
    sequence = rest - (from_last * params.batch.sequences);
    row_tile = params.direct.row_tiles - 1 - from_last;
  }

  // No rows, if that sequence has none here.
  QUIRE_PORTABLE WidePiece PieceOf(const AttendParams& params, const Sequence& own) const {
    const DirectModel& model = params.direct;
    const int32_t first_row = row_tile * model.tile_rows;
    const int32_t rows = Min((own.q_len * params.shape.group.value()) - first_row, model.tile_rows);
    if (row_tile < 0 || rows <= 0) return {};
    const KeyRange keys = VisibleKeys(params.mask, params.shape, own, first_row, rows, KeysOf(own));
    return FirstSegmentOf({own, kv_head, first_row, rows, keys.begin, keys.end, kNone, kNone},
                          params.segments, model.tile_keys.value());
  }

  int32_t sequence;
  int32_t kv_head;
  int32_t row_tile;
};

}  // namespace quire::cuda
