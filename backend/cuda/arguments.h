// The interface's arguments as the kernels take them. A tensor that the kernels cannot read in
// 16-byte pieces is InvalidArgument, and is named.

#pragma once

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/cuda/indexer/params.h"
#include "kernels/cuda/params.h"
#include "kernels/cuda/planner/params.h"
#include "kernels/cuda/sparse/params.h"
#include "quire/types.h"

namespace quire {

// Sets the fields of both that change from step to step.
void TranslateBatch(const AttentionConfig& config, const BatchLimits& limits, const Batch& batch,
                    cuda::PlannerParams& planner, cuda::AttendParams& params);

cuda::Packing PackingOf(const AttentionConfig& config);

// Sets the fields of `params` that change from layer to layer. REQUIRES: its batch is set.
absl::Status TranslateAttend(const AttentionConfig& config, const Batch& batch,
                             const AttendArgs& args, cuda::AttendParams& params);

// The same for the sparse kernels and the indexer. REQUIRES: for the first, TranslateAttend has
// run.
absl::Status TranslateLists(const AttentionConfig& config, const AttendArgs& args,
                            const cuda::AttendParams& params, cuda::SparseParams& sparse);
absl::Status TranslateTopKeys(const AttentionConfig& config, const TopKeysArgs& args,
                              cuda::AttendParams& params, cuda::IndexerParams& indexer);

absl::StatusOr<cuda::WriteParams> Translate(const WriteKvArgs& args);
absl::StatusOr<cuda::CopyParams> Translate(const CopyPagesArgs& args);
cuda::MergePairParams Translate(const MergeArgs& args);

}  // namespace quire
