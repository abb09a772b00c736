// Adds up the parts of a sparse call. Every row has as many, so there are no tasks to read.

#include "kernels/cuda/common/records.cuh"
#include "kernels/cuda/kernels.h"
#include "kernels/cuda/sparse/pieces.h"
#include "kernels/cuda/sparse/results.cuh"

namespace quire::cuda {
namespace {

__global__ void __launch_bounds__(kSimpleThreads)
    MergeSparse(const __grid_constant__ AttendParams params,
                const __grid_constant__ SparseParams sparse) {
  LetNextKernelStart();
  PrefetchParams<kPlannedParamBytes>(params);
  const int shift = sparse.split.merge_shift;
  const int heads = params.shape.kv_heads * params.shape.group.value();
  const int warp = (static_cast<int>(blockIdx.x) * (kSimpleThreads / kWarpSize)) + Warp();
  const int row = warp / MergeWarps(params.shape, sparse.split);
  const int lanes = kWarpSize >> shift;
  const int column =
      4 * ((warp % MergeWarps(params.shape, sparse.split) * lanes) + (Lane() & (lanes - 1)));
  const int token = row / heads;
  const int head = row % heads;
  // The kernel before has waited for the plan, and only then let this one start.
  Sequence sequence = {};
  if (token < params.batch.tokens) {
    sequence =
        (sparse.tokens != nullptr ? LoadRecord(sparse.tokens + token) : TokenAt(sparse, token))
            .sequence;
  }
  WaitForPreviousKernel();
  if (sequence.q_len == 0) return;

  const PartList parts = SparseParts(params, sparse, token, head);
  const int first_part = Lane() >> (5 - shift);
  const int rows = column < params.shape.value_dim ? 1 : 0;
  Partial sums[1];
  if (parts.count <= 2) {
    AddParts<2>(params, parts, first_part, 1 << shift, 0, rows, column, sums);
  } else {
    AddParts<kSparseMergeLoads>(params, parts, first_part, 1 << shift, 0, rows, column, sums);
  }
  AddAcrossLanes(sums[0], lanes);
  if (rows == 0 || first_part > 0) return;
  StoreSparseOutput(params, sparse, {QueryOf(sequence, token - sequence.first_token), head},
                    params.shape.group.Divide(head), column, sums[0]);
}

}  // namespace

Kernel MergeSparseKernel() { return AsKernel(MergeSparse); }

}  // namespace quire::cuda
