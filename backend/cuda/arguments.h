// The interface's arguments as the kernels take them. A tensor that the kernels cannot read in
// 16-byte pieces is InvalidArgument, and is named.

#pragma once

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/cuda/params.h"
#include "kernels/cuda/planner/params.h"
#include "quire/types.h"

namespace quire {

cuda::Mask MaskOf(const AttentionConfig& config, const Batch& batch);

cuda::BatchView ViewOf(const AttentionConfig& config, const BatchLimits& limits,
                       const Batch& batch);

// Sets the fields of `params` that change from layer to layer. REQUIRES: its batch is set.
absl::Status TranslateAttend(const AttentionConfig& config, const Batch& batch,
                             const AttendArgs& args, cuda::AttendParams& params);

absl::StatusOr<cuda::WriteParams> Translate(const WriteKvArgs& args);
absl::StatusOr<cuda::CopyParams> Translate(const CopyPagesArgs& args);
cuda::MergePairParams Translate(const MergeArgs& args);

}  // namespace quire
