// A block scores some keys for a few tokens of one sequence.
//
// Keys are the left operand, and go from global memory straight to registers. With g = lane / 4 and
// t = lane % 4, a lane has chunks t and t + 4 of keys g and g + 8: its eight words of each. Only
// the queries are in shared memory, with their dims in that same order.
//
// Products says how a card multiplies them:
//   Put(queries, column, word, t, bytes)   stores that word of a query
//   Publish()                              by each thread that has, before the block meets
//   Products(words)                        takes a lane's words of its two keys
//   Multiply(queries, block, dots)         of 64 columns, laid out as in wide/tile_rows.cuh

#pragma once

#include <cstdint>

#include "kernels/cuda/common/page_walk.h"
#include "kernels/cuda/common/query_rows.h"
#include "kernels/cuda/indexer/params.h"
#include "kernels/cuda/indexer/spec.h"
#include "kernels/cuda/ptx/copy.cuh"
#include "kernels/cuda/ptx/grid.cuh"

namespace quire::cuda {

// Integers that rank as the scores do. 0 is left for a key that is not there.
QUIRE_DEVICE uint32_t RankOf(float score) {
  const int32_t bits = __float_as_int(__fadd_rn(score, 0));  // Makes -0 into 0.
  return score != score ? 1 : bits ^ ((bits >> 31) | INT32_MIN);
}

// Some adjacent queries of one sequence.
struct TokenGroup {
  Sequence sequence;
  int32_t first_token;
  int32_t tokens;
};

struct IndexQueries {
  char elements[kIndexQueryBytes];
  float4 weights[kIndexQueryBytes / kIndexDim / 4];
};

using KeyWords = uint32_t[2][8];

template <typename Products>
class IndexScorer {
 public:
  QUIRE_DEVICE IndexScorer(const AttendParams& params, const IndexerParams& indexer,
                           IndexQueries& queries)
      : params_(params), indexer_(indexer), queries_(queries) {}

  // By the block, which must meet before and after. The rank of key j for the group's token i goes
  // to indexer.Row(first_row + i), at j's place in its stretch.
  QUIRE_DEVICE void Run(const TokenGroup& group, KeyRange keys, int first_row) {
    const int64_t table = group.sequence.table;
    const Cache& cache = params_.cache;
    const auto entry_of = [&](int key) {
      return ReadEntry(cache.paging, cache.keys.entries, table, key, keys.Contains(key));
    };
    // A lane finds one of its two keys, and ends with that key's score.
    int key = (keys.begin & -kTileKeys) + (16 * Warp()) + (Lane() / 4) + (8 * (Lane() % 2));
    const uint64_t first_entry = entry_of(key);
    const uint64_t second_entry = entry_of(key + kStepKeys);
    uint64_t entry = entry_of(key + (2 * kStepKeys));
    const char* row = FollowEntry(cache.paging, cache.keys, first_entry, key, 0);
    KeyWords next;
    float next_scale = Fetch(row, key, next);
    row = FollowEntry(cache.paging, cache.keys, second_entry, key + kStepKeys, 0);
    if (row != nullptr) PrefetchToL2(row);
    PutQueries(group);

    const int origin = keys.begin - indexer_.stretch_keys.Remainder(keys.begin);
    const int own_token = (Lane() / 2) & indexer_.pair_shift;
    uint32_t* ranks = indexer_.Row(first_row + own_token) + indexer_.best_words - origin;
    const int tokens = Uniform(group.tokens);
#pragma unroll 1
    for (int left = Uniform(keys.end - (key & -kTileKeys)); left > 0; left -= kStepKeys) {
      Products products(params_, next);
      const float scale = next_scale;
      next_scale = Fetch(row, key + kStepKeys, next);
      row = FollowEntry(cache.paging, cache.keys, entry, key + (2 * kStepKeys), 0);
      if (row != nullptr) PrefetchToL2(row);
      entry = entry_of(key + (3 * kStepKeys));
      const bool stores = keys.Contains(key) && Lane() % 4 < 2 << indexer_.pair_shift;
      uint32_t* rank = ranks + key;
#pragma unroll 1
      for (int block = 0; block << indexer_.pair_shift < tokens; ++block) {
        float dots[kIndexColumns / 2];
        products.Multiply(SharedAddress(queries_.elements), block, dots);
        const float score = __fmul_rn(scale, WeightedSum(dots, block));
        if (stores && (block << indexer_.pair_shift) + own_token < tokens) *rank = RankOf(score);
        rank += (indexer_.best_words + indexer_.stretch_keys.value()) << indexer_.pair_shift;
      }
      key += kStepKeys;
    }
  }

 private:
  static constexpr int kTileKeys = 64;  // Of a warpgroup.
  static constexpr int kStepKeys = kIndexerThreads / 2;

  // Starts loading both keys of which `own` is one. Returns that one's scale.
  QUIRE_DEVICE float Fetch(const char* own, int key, KeyWords& words) const {
    const Cache& cache = params_.cache;
    const char* const rows[] = {FromLane(own, Lane() & ~1), FromLane(own, Lane() | 1)};
    const auto word_at = [&](int r, int i) {
      return rows[r] + (16 * (Lane() % 4)) + (64 * (i / 4)) + (4 * (i % 4));
    };
    if (!cache.half_aligned) [[likely]] {
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        LoadChunkIf(rows[i / 2] != nullptr, word_at(i / 2, i % 2 * 4), &words[i / 2][i % 2 * 4]);
      }
    } else {
#pragma unroll
      for (int i = 0; i < 16; ++i) {
        words[i / 8][i % 8] = LoadIf(rows[i / 8] != nullptr, word_at(i / 8, i % 8), 0);
      }
    }
    // A page's scales follow its keys.
    const Divisor& page_size = cache.paging.page_size;
    const int in_page = page_size.Remainder(key);
    const char* scale = own + Times(page_size.value() - in_page, kIndexDim) + (4U * in_page);
    return __uint_as_float(LoadIf(own != nullptr, scale, 0));
  }

  // Columns without a head or a token get zeros. Half of each weight lies where its lanes read it.
  QUIRE_DEVICE void PutQueries(const TokenGroup& group) {
    const int shift = indexer_.pair_shift;
    const int columns = (((group.tokens - 1) >> shift) + 1) * kIndexColumns;
    const int chunk = Thread() % 8;
#pragma unroll 2
    for (int column = Thread() / 8; column < columns; column += kIndexerThreads / 8) {
      const int token = (column << shift) / kIndexColumns;
      const QueryRow row = {
          QueryOf(group.sequence, group.first_token + token - group.sequence.first_token),
          column & ((kIndexColumns >> shift) - 1)};
      const bool exists = token < group.tokens && row.head < params_.shape.group.value();
      uint32_t words[4];
      LoadChunkIf(exists, AddressOf(params_.query, row) + (16 * chunk), words);
      const float weight =
          0.5F * __uint_as_float(LoadIf(exists && chunk == 0, AddressOf(indexer_.weights, row), 0));
#pragma unroll
      for (int i = 0; i < 4; ++i) {
        Products::Put(params_, queries_.elements, column, (chunk & 4) + i, chunk % 4, words[i]);
      }
      if (chunk == 0) {
        reinterpret_cast<float*>(
            &queries_.weights[(column / 16 * 4) + (column / 2 % 4)])[(column / 8 % 2 * 2) +
                                                                     (column % 2)] = weight;
      }
    }
    Products::Publish();
    __syncthreads();
  }

  // Over the heads, for the lane's own key and token.
  QUIRE_DEVICE float WeightedSum(const float (&dots)[kIndexColumns / 2], int block) const {
    float sums[2][2] = {};  // [half of the columns][key]
#pragma unroll
    for (int quarter = 0; quarter < 4; ++quarter) {
      const float4 four = queries_.weights[(((4 * block) + quarter) * 4) + (Lane() % 4)];
      const float weights[] = {four.x, four.y, four.z, four.w};
#pragma unroll
      for (int i = 0; i < 8; ++i) {
        // Twice its positive part. Unlike a maximum, this keeps a NaN and spares the integer unit.
        const float positive = dots[(8 * quarter) + i] + fabsf(dots[(8 * quarter) + i]);
        float& sum = sums[quarter / 2][i / 2 % 2];
        sum = fmaf(weights[(i / 4 * 2) + (i % 2)], positive, sum);
      }
    }
    const auto with_neighbour = [](int mask, float lower, float upper) {
      const bool is_upper = (Lane() & mask) != 0;
      return (is_upper ? upper : lower) + FromLaneXor(is_upper ? lower : upper, mask);
    };
    float first = with_neighbour(1, sums[0][0], sums[0][1]);
    float second = with_neighbour(1, sums[1][0], sums[1][1]);
    if (indexer_.pair_shift == 0) first = second = first + second;
    return with_neighbour(2, first, second);
  }

  const AttendParams& params_;
  const IndexerParams& indexer_;
  IndexQueries& queries_;
};

}  // namespace quire::cuda
