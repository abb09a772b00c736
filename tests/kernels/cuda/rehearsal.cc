#include "tests/kernels/cuda/rehearsal.h"

#include <algorithm>
#include <utility>

#include "gtest/gtest.h"

namespace quire {

Rehearsal::Rehearsal(const PlannedStep& step)
    : step_(step),
      plan_(step),
      params_(plan_.params()),
      outputs_(int64_t{params_.batch.tokens} * step.config.query_heads) {
  const size_t cluster = size_t{1} << params_.direct.cluster_shift;
  for (size_t block = 0; block < plan_.spans.size(); block += cluster) {
    for (size_t i = 0; i < plan_.spans[block].size(); ++i) {
      std::vector<cuda::NarrowPiece> shares(cluster);
      for (size_t rank = 0; rank < cluster; ++rank) shares[rank] = plan_.spans[block + rank].at(i);
      RunNarrow(shares);
    }
  }
  for (const cuda::WidePiece& piece : plan_.wide_pieces) RunWide(piece);
  for (const auto& [rows, lists] : plan_.merge_tasks) {
    const cuda::Sequence sequence = {.first_token = rows.first_token};
    for (int32_t row = 0; row < rows.rows; ++row) {
      Merge(lists, row, cuda::RowOf(params_.shape, sequence, rows.kv_head, rows.first_row + row));
    }
  }
}

void Rehearsal::ExpectEveryKeyOnce() {
  const AttentionConfig& config = step_.config;
  int64_t row = 0;
  for (size_t s = 0; s < step_.q_lens.size(); ++s) {
    const int32_t kv_len = step_.kv_lens[s];
    for (int32_t position = kv_len - step_.q_lens[s]; position < kv_len; ++position) {
      int32_t begin = config.window.left < 0 ? 0 : std::max(position - config.window.left, 0);
      if (step_.chunk > 0) begin = position - (position % step_.chunk);
      const int32_t end = config.causal ? std::max(position + 1, 0) : kv_len;
      for (int32_t head = 0; head < config.query_heads; ++head, ++row) {
        ASSERT_EQ(outputs_[row].row, row) << "not written";
        std::ranges::sort(outputs_[row].ranges, {}, &cuda::KeyRange::begin);
        int32_t reached = begin;
        for (const auto& [first, last] : outputs_[row].ranges) {
          ASSERT_EQ(std::exchange(reached, last), first) << "sequence " << s;
        }
        ASSERT_EQ(reached, end) << "sequence " << s;
      }
    }
  }
}

std::vector<int32_t> Rehearsal::EdgesOf(int32_t token) const {
  std::vector<int32_t> edges;
  for (const cuda::KeyRange& keys : outputs_.at(int64_t{token} * step_.config.query_heads).ranges) {
    edges.push_back(keys.end);
  }
  return edges;
}

int64_t Rehearsal::IndexOf(const cuda::QueryRow& row) const {
  return (int64_t{row.query.token} * step_.config.query_heads) + row.head;
}

void Rehearsal::Attend(const cuda::Piece& piece, int32_t kv_head, int32_t number,
                       Result& result) const {
  const cuda::QueryRow row = cuda::RowOf(params_, piece, kv_head, number);
  result.row = IndexOf(row);
  const cuda::KeyRange keys = cuda::VisibleKeys(params_, piece, number);
  if (keys.begin >= keys.end) return;
  result.ranges.push_back(keys);
  if (piece.sequence.index == row.query.sequence) return;
  for (const int32_t key : {keys.begin, keys.end - 1}) {
    ASSERT_EQ(plan_.PageOf(piece.sequence.index, key), plan_.PageOf(row.query.sequence, key));
  }
}

void Rehearsal::Store(const cuda::Piece& piece, int32_t offset, Result result) {
  ASSERT_LT(piece.partial_row + offset,
            piece.partial_row == cuda::kNone ? INT32_MAX : plan_.partial_rows());
  Result& place = piece.partial_row == cuda::kNone ? outputs_.at(result.row)
                                                   : partials_[piece.partial_row + offset];
  ASSERT_EQ(place.row, cuda::kNone) << "written twice";
  place = std::move(result);
}

void Rehearsal::Merge(std::span<const cuda::PartList> lists, int32_t offset,
                      const cuda::QueryRow& row) {
  Result result = {.row = IndexOf(row)};
  for (const cuda::PartList& parts : lists) {
    for (int32_t part = 0; part < parts.count; ++part) {
      const Result& partial = partials_[parts[part] + offset];
      ASSERT_EQ(partial.row, result.row) << "another row's part";
      result.ranges.insert(result.ranges.end(), partial.ranges.begin(), partial.ranges.end());
    }
  }
  Store({.partial_row = cuda::kNone}, 0, result);
}

void Rehearsal::RunNarrow(const std::vector<cuda::NarrowPiece>& shares) {
  const cuda::NarrowPiece& piece = shares.front();
  ASSERT_LE(piece.rows, plan_.narrow_model().warp_rows << piece.team_shift);
  const bool is_last = piece.parts > 1 && ++arrivals_[piece.first_span] == piece.parts;
  for (int32_t i = 0; i < piece.rows << piece.head_shift; ++i) {
    const int32_t kv_head = piece.kv_head + (i / piece.rows);
    Result result;
    for (const cuda::NarrowPiece& share : shares) Attend(share, kv_head, i % piece.rows, result);
    Store(piece, i, result);
    if (!is_last) continue;
    const cuda::PartList parts =
        cuda::SpanParts(piece.first_span, piece.parts, params_.work.slot_rows);
    Merge({&parts, 1}, i, cuda::RowOf(params_, piece, kv_head, i % piece.rows));
  }
}

void Rehearsal::RunWide(const cuda::WidePiece& piece) {
  for (int32_t row = 0; row < piece.rows; ++row) {
    Result result;
    for (cuda::WidePiece segment = piece;;) {
      Attend(segment, piece.kv_head, row, result);
      if (segment.key_end == segment.whole_end) break;
      cuda::MoveToNextSegment(segment, params_.segments, plan_.wide_model().tile_keys.value());
    }
    Store(piece, row, result);
  }
}

}  // namespace quire
