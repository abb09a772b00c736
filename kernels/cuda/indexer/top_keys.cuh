// The indexer: which tokens and keys each block scores, and when it chooses among them.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/faults.cuh"
#include "kernels/cuda/common/swizzle.h"
#include "kernels/cuda/indexer/best_keys.cuh"
#include "kernels/cuda/indexer/scores.cuh"

namespace quire::cuda {

struct IndexerMemory {
  union {
    IndexQueries queries;
    BestKeysMemory best;
  };
  BlockSums sums;
  int starts[kIndexerThreads + 1];
};
static_assert(sizeof(IndexerMemory) <= IndexerTile(1).shared_bytes);

template <typename Products>
class IndexerBlock {
 public:
  QUIRE_DEVICE IndexerBlock(const AttendParams& params, const IndexerParams& indexer,
                            IndexerMemory& memory)
      : params_(params), indexer_(indexer), memory_(memory) {}

  // The groups' products are laid end to end, and each block takes an equal span.
  // REQUIRES: a thread for each token.
  QUIRE_DEVICE void ScoreFirstStretch() {
    const int cost = Thread() < params_.batch.tokens ? SpreadJob(Thread()).cost() : 0;
    const int before = memory_.sums.Scan(cost).before;
    memory_.starts[Thread() + 1] = before + cost;
    if (Thread() == 0) memory_.starts[0] = 0;
    __syncthreads();
    const int each = CeilDiv(memory_.starts[kIndexerThreads], static_cast<int>(gridDim.x));
    const int begin = each * static_cast<int>(blockIdx.x);
    const auto start = [&](int token) { return memory_.starts[token]; };
#pragma unroll 1
    for (int token = FindLastAtMost(params_.batch.tokens, begin, start);
         token < params_.batch.tokens && start(token) < begin + each; ++token) {
      if (start(token + 1) == start(token)) continue;
      const Job job = SpreadJob(token);
      const auto key_at = [&](int cost) {
        return (job.keys.begin & -kTileKeys) +
               (CeilDiv(Max(cost - start(token), 0), job.products) * kTileKeys);
      };
      Score(job.group, Intersect(job.keys, {key_at(begin), key_at(begin + each)}), token);
    }
  }

  // Later tokens have more keys, so they go first.
  QUIRE_DEVICE void ChooseKeys() {
    const int size = indexer_.pass == IndexerPass::kWhole ? indexer_.group_tokens : 1;
    const int groups = CeilDiv(params_.batch.tokens, size);
#pragma unroll 1
    for (int turn = blockIdx.x; turn < groups; turn += gridDim.x) {
      const int end = Min((groups - turn) * size, params_.batch.tokens);
#pragma unroll 1
      for (int token = (groups - 1 - turn) * size; token < end;) {
        const int tokens = GroupAt(token, end).tokens;
        if (tokens > 0) ChooseFor(token, tokens);
        token += Max(tokens, 1);
      }
    }
    ForEachFault(params_, params_.work.counts->pool_entries, Thread(), [&](const Sequence& wrong) {
#pragma unroll 1
      for (int query = 0; query < TokensToPoison(params_, wrong); ++query) {
        TakeAll(EntriesOf(wrong, wrong.first_token + query), {});
      }
    });
  }

 private:
  static constexpr int kTileKeys = IndexerTile(1).keys;

  struct Job {
    TokenGroup group;
    KeyRange keys;
    int products;  // For each tile.

    QUIRE_DEVICE int cost() const { return products * keys.Tiles(kTileKeys); }
  };

  // The tokens from `token` up to `end` that are of its sequence. None if it has no result.
  QUIRE_DEVICE TokenGroup GroupAt(int token, int end) const {
    const Sequence sequence = indexer_.tokens[token].sequence;
    if (sequence.q_len == 0 || !IsSound(params_, sequence)) return {};
    return {sequence, token, Min(end, sequence.first_token + sequence.q_len) - token};
  }

  // Those that some of the tokens see, or none if all will be taken unscored.
  QUIRE_DEVICE KeyRange KeysToScore(int token, int tokens) const {
    const KeyRange keys = {indexer_.tokens[token].keys.begin,
                           indexer_.tokens[token + tokens - 1].keys.end};
    return keys.end - keys.begin > indexer_.k ? keys : KeyRange{};
  }

  // Empty unless `token` leads a group.
  QUIRE_DEVICE Job SpreadJob(int token) const {
    const TokenGroup group = GroupAt(token, token + indexer_.group_tokens);
    if (group.tokens == 0 || (token - group.sequence.first_token) % indexer_.group_tokens != 0) {
      return {};
    }
    return {group, Intersect(KeysToScore(token, group.tokens), {0, indexer_.stretch_keys.value()}),
            ((group.tokens - 1) >> indexer_.pair_shift) + 1};
  }

  QUIRE_DEVICE void Score(const TokenGroup& group, KeyRange keys, int first_row) {
    if (keys.begin >= keys.end) return;
    __syncthreads();
    IndexScorer<Products>(params_, indexer_, memory_.queries).Run(group, keys, first_row);
    __syncthreads();
  }

  QUIRE_DEVICE int32_t* EntriesOf(const Sequence& sequence, int token) const {
    return reinterpret_cast<int32_t*>(
        AddressOf(params_.output, {QueryOf(sequence, token - sequence.first_token), 0}));
  }

  QUIRE_DEVICE void TakeAll(int32_t* entries, KeyRange keys) const {
#pragma unroll 1
    for (int i = Thread(); i < indexer_.k; i += kIndexerThreads) {
      entries[i] = keys.begin + i < keys.end ? keys.begin + i : kNone;
    }
  }

  QUIRE_DEVICE void ChooseFor(int first, int tokens) {
    const bool is_whole = indexer_.pass == IndexerPass::kWhole;
    const int first_row = is_whole ? static_cast<int>(blockIdx.x) * indexer_.group_tokens : first;
    const int length = indexer_.stretch_keys.value();
#pragma unroll 1
    for (int token = first; token < first + tokens; ++token) {
      const auto [sequence, keys] = indexer_.tokens[token];
      if (keys.end - keys.begin <= indexer_.k) TakeAll(EntriesOf(sequence, token), keys);
    }
#pragma unroll 1
    for (int origin = indexer_.stretch_keys.Divide(KeysToScore(first, tokens).begin) * length;
         origin < KeysToScore(first, tokens).end; origin += length) {
      if (is_whole || origin > 0) {
        Score(GroupAt(first, first + tokens),
              Intersect(KeysToScore(first, tokens), {origin, origin + length}), first_row);
      }
#pragma unroll 1
      for (int i = 0; i < tokens; ++i) {
        const auto [sequence, keys] = indexer_.tokens[first + i];
        const KeyRange fresh = Intersect(keys, {origin, origin + length});
        if (keys.end - keys.begin <= indexer_.k || fresh.begin >= fresh.end) continue;
        BestKeys(indexer_, memory_.best, first_row + i, EntriesOf(sequence, first + i),
                 Min(fresh.begin - keys.begin, indexer_.k), fresh)
            .Run(fresh.end < keys.end);
      }
    }
  }

  const AttendParams& params_;
  const IndexerParams& indexer_;
  IndexerMemory& memory_;
};

template <typename Products>
__global__ void __launch_bounds__(kIndexerThreads, 1)
    TopKeys(const __grid_constant__ AttendParams params,
            const __grid_constant__ IndexerParams indexer) {
  extern __shared__ __align__(kTileAlignment) char memory[];
  PrefetchParams<kPlannedParamBytes>(params);
  PrefetchParams(indexer);
  WaitForPreviousKernel();
  LetNextKernelStart();
  IndexerBlock<Products> block(params, indexer, *reinterpret_cast<IndexerMemory*>(memory));
  if (indexer.pass == IndexerPass::kScoresFirstStretch) {
    block.ScoreFirstStretch();
  } else {
    block.ChooseKeys();
  }
}

}  // namespace quire::cuda
