// The end of a sparse row, which may have more to report than a dense one.

#pragma once

#include "kernels/cuda/common/faults.cuh"
#include "kernels/cuda/common/results.cuh"
#include "kernels/cuda/sparse/params.h"

namespace quire::cuda {

// As RowEnd::Finish. REQUIRES: total.max is the row's largest score.
QUIRE_DEVICE float FinishSparseRow(const AttendParams& params, const SparseParams& sparse,
                                   const QueryRow& row, int kv_head, RowTotal total, bool stores) {
  if (stores && sparse.max_scores.data != nullptr) {
    *reinterpret_cast<float*>(AddressOf(sparse.max_scores, row)) = kLn2 * total.max;
  }
  float* lse = LseAddress(params, row);
  if (stores && sparse.lse_omits_sinks && lse != nullptr) *lse = LseOf(params, total);
  return RowEnd(params, row, kv_head).Finish(params, total, stores && !sparse.lse_omits_sinks);
}

QUIRE_DEVICE void StoreSparseOutput(const AttendParams& params, const SparseParams& sparse,
                                    const QueryRow& row, int kv_head, int column,
                                    const Partial& result) {
  StoreColumns(params, row, column, result.output,
               FinishSparseRow(params, sparse, row, kv_head, result.total, column == 0));
}

// By a warpgroup of every block.
QUIRE_DEVICE void HandleSparseFaults(const AttendParams& params, const SparseParams& sparse) {
  if (sparse.tokens == nullptr) return;
  HandleFaults(params, params.work.counts->pool_entries, ThreadHere() % kWarpgroupSize,
               kWarpgroupSize);
}

}  // namespace quire::cuda
