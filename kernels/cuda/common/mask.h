// Which keys a query sees. A position counts in the whole sequence, and a key in the cache; they
// differ only in a context shard.

#pragma once

#include <cstdint>

#include "kernels/cuda/params.h"

namespace quire::cuda {

QUIRE_PORTABLE KeyRange Intersect(KeyRange a, KeyRange b) {
  return {Max(a.begin, b.begin), Min(a.end, b.end)};
}

QUIRE_PORTABLE KeyRange KeysOf(const Piece& piece) { return {piece.key_begin, piece.key_end}; }

QUIRE_PORTABLE int32_t KeysBelow(const Mask& mask, int32_t position) {
  if (position <= 0) return 0;
  if (mask.period.value() == 1) return position;
  const int32_t periods = mask.period.Divide(position);
  const int32_t rest = position - (periods * mask.period.value());
  return (periods * mask.run.value()) + Clamp(rest - mask.offset, 0, mask.run.value());
}

QUIRE_PORTABLE int32_t PositionOf(const Mask& mask, int32_t key) {
  return key + mask.offset + (mask.run.Divide(key) * (mask.period.value() - mask.run.value()));
}

// The keys of `within` that some query from `first_position` to `last_position` sees.
QUIRE_PORTABLE KeyRange VisibleKeys(const Mask& mask, int32_t first_position, int32_t last_position,
                                    KeyRange within) {
  return Intersect(within, {KeysBelow(mask, first_position - mask.left),
                            KeysBelow(mask, last_position + mask.right + 1)});
}

// The same for some of a sequence's queries.
QUIRE_PORTABLE KeyRange VisibleKeys(const Mask& mask, const Sequence& sequence, int32_t first,
                                    int32_t last, KeyRange within) {
  if (mask.ranges != nullptr) {
    const KeyRange* ranges = mask.ranges + sequence.first_token;
    within = Intersect(within, {ranges[first].begin, ranges[last].end});
  }
  return VisibleKeys(mask, sequence.position + first, sequence.position + last, within);
}

// The same for some of its rows. Never reversed.
QUIRE_PORTABLE KeyRange VisibleKeys(const Mask& mask, const Shape& shape, const Sequence& sequence,
                                    int32_t first_row, int32_t rows, KeyRange within) {
  const KeyRange keys = VisibleKeys(mask, sequence, shape.group.Divide(first_row),
                                    shape.group.Divide(first_row + rows - 1), within);
  return {Min(keys.begin, keys.end), keys.end};
}

// Tiles [first, first + count) of a range, counting from the tile that holds its first key.
QUIRE_PORTABLE KeyRange TilesOf(KeyRange keys, const Divisor& tile_keys, int64_t first,
                                int64_t count) {
  const int64_t begin = (tile_keys.Divide(keys.begin) + first) * tile_keys.value();
  const auto clamp = [&](int64_t key) {
    return static_cast<int32_t>(Clamp<int64_t>(key, keys.begin, keys.end));
  };
  return {clamp(begin), clamp(begin + (count * tile_keys.value()))};
}

}  // namespace quire::cuda
