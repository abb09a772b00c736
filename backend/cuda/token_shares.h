// How a sparse call and the indexer divide their work. Both do so on the host, from the number of
// tokens alone, and neither needs a device.

#pragma once

#include <cstdint>

#include "kernels/cuda/indexer/params.h"
#include "kernels/cuda/sparse/params.h"
#include "kernels/cuda/spec.h"
#include "quire/types.h"

namespace quire {

class SparseShares {
 public:
  // With `forced_parts` above 0, lists are cut into as many as there is room for.
  SparseShares(const AttentionConfig& config, const BatchLimits& limits, const cuda::Tile& tile,
               const cuda::Gpu& gpu, int forced_parts);

  int blocks() const { return blocks_; }  // That the card runs at once.
  int64_t partial_rows() const { return partial_rows_; }

  cuda::SparseSplit Split(int32_t tokens) const;

 private:
  float Estimate(int64_t tokens, int tile_rows, int parts) const;

  cuda::Shape shape_;
  cuda::Tile tile_;
  cuda::Rates rates_;
  int sms_;
  int blocks_;
  bool is_forced_;
  int tiles_;  // Of a token's lists, or an estimate if it has none.
  int most_parts_;
  int64_t partial_rows_;
};

class IndexerShares {
 public:
  IndexerShares(const AttentionConfig& config, const BatchLimits& limits, const cuda::Tile& tile,
                const cuda::Gpu& gpu);

  int64_t scratch_words() const { return scratch_words_; }

  // Sets the numbers in `indexer`, and the first pass. Returns the blocks of the last.
  int Divide(int32_t tokens, cuda::IndexerParams& indexer) const;

 private:
  int k_;
  int best_words_;
  int pair_shift_;
  int most_group_;
  int sms_;
  int64_t scratch_words_;
};

}  // namespace quire
