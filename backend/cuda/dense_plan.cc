#include "backend/cuda/dense_plan.h"

#include <algorithm>
#include <string>
#include <utility>

#include "backend/cuda/arguments.h"
#include "backend/cuda/direct.h"
#include "backend/cuda/tensor_maps.h"
#include "backend/cuda/workspace.h"
#include "kernels/cuda/planner/block.h"
#include "kernels/cuda/planner/tables.h"
#include "util/status_macros.h"

namespace quire {
namespace {

cuda::Launch LeanLaunch(const KernelSelection& selection, const cuda::Shape& shape) {
  ChosenKernel narrow = selection.narrow;
  narrow.tile.is_lean = selection.can_be_lean;
  return LaunchOf(narrow, shape, selection.narrow_model.spans);
}

class DensePlan final : public Plan {
 public:
  DensePlan(const CudaTarget& target, const AttentionConfig& config, const BatchLimits& limits,
            const KernelSelection& selection, const WorkspaceLayout& layout)
      : target_(target),
        config_(config),
        limits_(limits),
        selection_(selection),
        planner_params_(layout.planner),
        planner_{.kernel = cuda::PlannerKernel(layout.planner_shared_bytes > 0),
                 .blocks = 1,
                 .threads = cuda::kPlannerThreads,
                 .shared_bytes = layout.planner_shared_bytes},
        narrow_(LaunchOf(selection.narrow, layout.planner.shape, selection.narrow_model.spans)),
        lean_(LeanLaunch(selection, layout.planner.shape)),
        wide_(LaunchOf(selection.wide, layout.planner.shape, selection.wide_model.blocks)),
        params_{.work = layout.planner.work,
                .shape = layout.planner.shape,
                .first_fault = target.faults->address(),
                .segments = selection.segments,
                .merges_in_order = config.batch_invariant,
                .stages = selection.narrow.tile.stages,
                .narrow_merges = !selection.wide && !selection.has_merge_kernel,
                .converts_fp8 = target.gpu.Has(cuda::kFp8Conversion)} {
    planner_params_.overlaps = target.gpu.Has(cuda::kEarlyLaunch);
    planner_params_.forced_parts = config.batch_invariant ? 0 : target.kv_splits;
  }

  absl::Status LoadKernels() const {
    const int bytes = target_.device_shared_bytes;
    return target_.Load({{planner_.kernel, bytes - cuda::kPlannerStaticBytes},
                         {narrow_.kernel, bytes},
                         {lean_.kernel, bytes},
                         {wide_.kernel, bytes},
                         {cuda::SurveyKernel(), 0},
                         {cuda::AppendKernel(), 0},
                         {cuda::MergePartsKernel(), 0},
                         {cuda::DirectAppendKernel(), 0}});
  }

  absl::Status Schedule(const Batch& batch, Stream stream) override {
    QUIRE_RETURN_IF_ERROR(target_.faults->Take());
    Remember(batch, {});
    Launcher launcher(target_, stream);
    EnqueuePlanner(launcher);
    return launcher.status();
  }

  absl::Status Attend(const AttendArgs& args, Stream stream) override {
    QUIRE_RETURN_IF_ERROR(target_.faults->Take());
    QUIRE_RETURN_IF_ERROR(TranslateAttend(config_, batch_, args, params_));
    Launcher launcher(target_, stream);
    EnqueueAttention(launcher);
    return launcher.status();
  }

  absl::Status AttendOnce(const Batch& batch, const AttendArgs& args, Stream stream) override {
    QUIRE_RETURN_IF_ERROR(target_.faults->Take());
    const BatchLimits limits = {batch.num_sequences, batch.num_tokens,
                                std::min(limits_.max_query_len, batch.num_tokens),
                                limits_.max_kv_len};
    const DirectRun direct = target_.kv_splits > 0 || batch.key_ranges
                                 ? DirectRun()
                                 : ChooseDirectRun(config_, limits, selection_, target_.gpu);
    // Only the planner's list of sequences lets every SM share in appending whole prompts.
    const bool appends_prompts =
        direct.role == cuda::Role::kWide && args.append.keys.data != nullptr;
    Remember(batch, appends_prompts ? DirectRun() : direct);
    QUIRE_RETURN_IF_ERROR(TranslateAttend(config_, batch_, args, params_));
    Launcher launcher(target_, stream);
    EnqueuePlanner(launcher);
    EnqueueAttention(launcher);
    return launcher.status();
  }

  std::string Describe() const override { return selection_.Describe(); }

 private:
  void Remember(const Batch& batch, const DirectRun& direct) {
    batch_ = batch;
    direct_ = direct;
    params_.direct = direct.model;
    params_.follows_narrow = !direct && selection_.narrow;
    TranslateBatch(config_, limits_, batch, planner_params_, params_);
    planner_params_.shares_prefixes = selection_.shares_prefixes && batch.shard.world_size == 1 &&
                                      !batch.key_ranges &&
                                      batch.num_sequences <= cuda::kMaxSharingSequences;
  }

  void EnqueuePlanner(Launcher& launcher) const {
    if (direct_) return;
    launcher.RunSurvey(planner_params_);
    launcher.Run(planner_, planner_params_);
  }

  // One sequence may read what another appends, so only a lone one has its append fused.
  void EnqueueAppend(Launcher& launcher) {
    if (params_.append.keys.data == nullptr) return;
    if (direct_ && batch_.num_sequences == 1) return;
    if (direct_) {
      launcher.Run({cuda::DirectAppendKernel(), batch_.num_sequences, cuda::kSimpleThreads},
                   params_);
    } else {
      launcher.Run(target_.AppendLaunch(params_), params_, cuda::Packing{});
    }
    params_.append = {};
  }

  cuda::Launch LaunchFor(cuda::Role role, cuda::Launch planned) const {
    if (!direct_) return planned;
    if (direct_.role != role) return {};
    planned.blocks = direct_.blocks;
    planned.cluster_blocks = 1 << direct_.model.cluster_shift;
    return planned;
  }

  void EnqueueAttention(Launcher& launcher) {
    EnqueueAppend(launcher);
    const bool is_plain = !direct_ && !params_.scoring.has_options;
    launcher.Run(LaunchFor(cuda::Role::kNarrow, is_plain ? lean_ : narrow_), params_);
    if (selection_.has_merge_kernel && !direct_) {
      launcher.Run({cuda::MergePartsKernel(), target_.gpu.sms, cuda::kMergeThreads}, params_);
    }
    const cuda::Launch wide = LaunchFor(cuda::Role::kWide, wide_);
    if (wide.kernel == nullptr) return;
    const bool copies_boxes = (selection_.wide.spec->needs & cuda::kTensorCopies) != 0;
    launcher.Run(wide, params_,
                 copies_boxes ? MapCache(params_, selection_.wide.tile.keys) : cuda::TensorMaps{});
  }

  const CudaTarget& target_;
  AttentionConfig config_;
  BatchLimits limits_;
  KernelSelection selection_;
  cuda::PlannerParams planner_params_;
  cuda::Launch planner_;
  cuda::Launch narrow_;  // These three have no kernel if the plan lacks them.
  cuda::Launch lean_;
  cuda::Launch wide_;
  cuda::AttendParams params_;
  Batch batch_;
  DirectRun direct_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<Plan>> PrepareDensePlan(const CudaTarget& target,
                                                       const AttentionConfig& config,
                                                       const BatchLimits& limits, void* workspace) {
  QUIRE_ASSIGN_OR_RETURN(const KernelSelection selection,
                         SelectKernels(config, limits, target.gpu));
  QUIRE_ASSIGN_OR_RETURN(const WorkspaceLayout layout,
                         LayOutWorkspace(config, limits, selection, workspace));
  auto plan = std::make_unique<DensePlan>(target, config, limits, selection, layout);
  QUIRE_RETURN_IF_ERROR(plan->LoadKernels());
  return plan;
}

}  // namespace quire
