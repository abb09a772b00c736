// The plan of a step for the sparse kernels and the indexer: a Token for each row of Q. They divide
// their work by arithmetic, so this only finds each token's sequence and makes the checks.

#pragma once

#include <cstdint>

#include "kernels/cuda/planner/survey.h"

namespace quire::cuda {

// The sum of two is the worse.
struct BatchHealth {
  uint32_t pool_entries;
  uint32_t has_bad_offsets;

  QUIRE_PORTABLE BatchHealth operator+(const BatchHealth& other) const {
    return {Max(pool_entries, other.pool_entries), has_bad_offsets | other.has_bad_offsets};
  }
};

// REQUIRES: the batch's offsets are good.
QUIRE_PORTABLE Token MakeToken(const PlannerParams& params, int32_t token) {
  const BatchView& batch = params.batch;
  const auto start = [&](int32_t s) { return batch.q_offsets[s]; };
  const int32_t s = batch.q_offsets ? FindLastAtMost<int64_t>(batch.sequences, token, start)
                                    : token / batch.even_tokens;
  const Sequence sequence = ReadSequence(params, s, FindingOf(params, s));
  const int32_t query = token - sequence.first_token;
  if (query < 0 || query >= sequence.q_len || sequence.pool_entries == kFaulty) return {};
  const KeyRange keys = VisibleKeys(params.mask, sequence, query, query, KeysOf(sequence));
  const int32_t begin = Min(keys.begin, sequence.end_key);
  return {sequence, {begin, Max(begin, keys.end)}};
}

// For kPlannerThreads tokens. The first block also lists the sequences.
// REQUIRES: for a batch that is_surveyed(), the survey has run.
template <typename Block>
QUIRE_PORTABLE void ListTokens(const PlannerParams& params, Block& block, int32_t first_token) {
  const BatchView& batch = params.batch;
  const Work& work = params.work;
  const BatchHealth health = block.Sum(batch.sequences, [&](int32_t s) {
    const CheckedSequence sequence = ReadSequence(params, s, FindingOf(params, s));
    if (first_token == 0) {
      work.sequences[s] = sequence;
      work.faults[s] = sequence.fault;
    }
    return BatchHealth{sequence.pool_entries, IsInOffsets(sequence.fault) ? 1U : 0U};
  });
  if (first_token == 0 && health.has_bad_offsets != 0) {
    block.ForEach(batch.sequences, [&](int32_t s) { ShareFault(batch, work, s); });
  }
  block.ForEach(Min(batch.tokens - first_token, kPlannerThreads), [&](int32_t i) {
    const int32_t token = first_token + i;
    if (token == 0) *work.counts = {.pool_entries = health.pool_entries};
    params.tokens[token] = health.has_bad_offsets != 0 ? Token{} : MakeToken(params, token);
  });
}

}  // namespace quire::cuda
