// What becomes of a sequence whose lengths or pages are wrong: its rows are NaN, and the host is
// told. No kernel reads or writes outside the pool on its account.

#pragma once

#include <cstdint>

#include "kernels/cuda/common/query_rows.h"
#include "kernels/cuda/planner/sequences.h"
#include "kernels/cuda/ptx/grid.cuh"

namespace quire::cuda {

QUIRE_DEVICE bool IsSound(const AttendParams& params, const Sequence& sequence) {
  return sequence.pool_entries <= params.cache.pool_entries;
}

// What a piece's rows start their sums from. A NaN there survives every merge.
QUIRE_DEVICE float EmptySum(const AttendParams& params, const Piece& piece) {
  return IsSound(params, piece.sequence) ? 0 : __int_as_float(INT32_MAX);
}

// `fault` matters only if the sequence is kFaulty. Any other needs more entries than the pool has.
QUIRE_DEVICE void ReportFault(const AttendParams& params, const Sequence& sequence, Fault fault) {
  if (sequence.pool_entries != kFaulty) {
    const int is_paged = params.batch.key_entries ? 1 : 0;
    fault = {is_paged != 0 ? Field::kEntries : Field::kPageOffsets, sequence.index + 1 - is_paged,
             static_cast<int32_t>(sequence.pool_entries - is_paged),
             static_cast<int32_t>(params.cache.pool_entries - is_paged)};
  }
  asm volatile(
      "{ .reg .pred is_first; .reg .b32 field; ld.volatile.global.b32 field, [%0];"
      "  setp.eq.b32 is_first, field, 0; setp.ne.and.b32 is_first, %1, 0, is_first;"
      "  @is_first st.volatile.global.v4.b32 [%0], {%1, %2, %3, %4}; }" ::"l"(params.first_fault),
      "r"(static_cast<int32_t>(fault.field)), "r"(fault.index), "r"(fault.value), "r"(fault.bound)
      : "memory");
}

// How many of a faulty sequence's rows exist. A tensor with a stride for sequences has none beyond
// the plan's limit.
QUIRE_DEVICE int TokensToPoison(const AttendParams& params, const Sequence& sequence) {
  const bool is_padded = (params.output.sequence_stride | params.lse.sequence_stride) != 0;
  return is_padded ? Min(sequence.q_len, params.batch.max_query_len) : sequence.q_len;
}

// For a sequence that has no pieces to do it. A word of all ones is NaN in every type.
QUIRE_DEVICE void PoisonRows(const AttendParams& params, const Sequence& sequence, int thread,
                             int threads) {
  const int heads = params.shape.kv_heads * params.shape.group.value();
  const int words = params.shape.value_dim * BytesOf(params.output_type) / sizeof(uint2);
  const int tokens = TokensToPoison(params, sequence);
#pragma unroll 1
  for (int i = thread; i < tokens * heads; i += threads) {
    const QueryRow row = {QueryOf(sequence, i / heads), i % heads};
    auto* output = reinterpret_cast<uint2*>(AddressOf(params.output, row));
#pragma unroll 1
    for (int word = 0; word < words; ++word) output[word] = {~0U, ~0U};
    if (params.lse.data != nullptr) *reinterpret_cast<uint32_t*>(AddressOf(params.lse, row)) = ~0U;
  }
}

// For a planned batch, by `threads` threads of every block of one kernel. `pool_entries` is that of
// the WorkCounts. Each sequence that is not sound is reported, and passed to poison().
template <typename Poison>
QUIRE_DEVICE void ForEachFault(const AttendParams& params, uint32_t pool_entries, int thread,
                               Poison poison) {
  if (pool_entries <= params.cache.pool_entries) [[likely]] {
    return;
  }
#pragma unroll 1
  for (int s = static_cast<int>(blockIdx.x); s < params.batch.sequences; s += gridDim.x) {
    const Sequence sequence = params.work.sequences[s];
    if (IsSound(params, sequence)) continue;
    if (thread == 0) ReportFault(params, sequence, params.work.faults[s]);
    poison(sequence);
  }
}

QUIRE_DEVICE void HandleFaults(const AttendParams& params, uint32_t pool_entries, int thread,
                               int threads) {
  ForEachFault(params, pool_entries, thread, [&](const Sequence& sequence) {
    if (sequence.pool_entries == kFaulty) PoisonRows(params, sequence, thread, threads);
  });
}

}  // namespace quire::cuda
