#include "backend/cuda/dense_plan.h"

#include <algorithm>
#include <array>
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

// A kernel's launch for each kind of call. None has a kernel if the plan lacks this one.
class Instances {
 public:
  Instances(ChosenKernel kernel, const cuda::Shape& shape, int blocks) {
    for (size_t calls = 0; calls < launches_.size(); ++calls) {
      kernel.tile.calls = static_cast<cuda::Calls>(calls);
      launches_[calls] = LaunchOf(kernel, shape, blocks);
    }
  }

  const cuda::Launch& operator[](cuda::Calls calls) const {
    return launches_[static_cast<size_t>(calls)];
  }

  absl::Status Load(const CudaTarget& target) const {
    for (const cuda::Launch& launch : launches_) {
      QUIRE_RETURN_IF_ERROR(target.Load({{launch.kernel, target.device_shared_bytes}}));
    }
    return absl::OkStatus();
  }

 private:
  std::array<cuda::Launch, 3> launches_;
};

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
                 .blocks = layout.planner.blocks.value(),
                 .threads = cuda::kPlannerThreads,
                 .shared_bytes = layout.planner_shared_bytes},
        narrow_(selection.narrow, layout.planner.shape,
                selection.narrow_model.spans * selection.narrow_model.span_blocks),
        wide_(selection.wide, layout.planner.shape, selection.wide_model.blocks),
        params_{.work = layout.planner.work,
                .shape = layout.planner.shape,
                .segments = selection.segments,
                .merges_in_order = config.batch_invariant,
                .stages = selection.narrow.tile.stages,
                .narrow_merges = !selection.wide && !selection.has_merge_kernel,
                .converts_fp8 = target.gpu.Has(cuda::kFp8Conversion),
                .first_fault = target.faults->address()} {
    planner_params_.overlaps = target.gpu.Has(cuda::kEarlyLaunch);
    planner_params_.forced_parts = config.batch_invariant ? 0 : target.kv_splits;
  }

  absl::Status LoadKernels() const {
    const int bytes = target_.device_shared_bytes;
    QUIRE_RETURN_IF_ERROR(narrow_.Load(target_));
    QUIRE_RETURN_IF_ERROR(wide_.Load(target_));
    return target_.Load({{planner_.kernel, bytes - cuda::kPlannerStaticBytes},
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
    params_.span_blocks = direct ? direct.span_blocks : selection_.narrow_model.span_blocks;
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

  cuda::Calls CallsOf(cuda::Role role) const {
    const bool is_narrow = role == cuda::Role::kNarrow;
    // Only a wide kernel has segments, and over an fp16 cache it has them in every instance.
    const bool needs_segments = !is_narrow && params_.segments &&
                                (config_.batch_invariant || config_.kv_type != DType::kFloat16);
    if (params_.scoring.has_options || needs_segments) return cuda::Calls::kAny;
    if (direct_) return cuda::Calls::kDirect;
    return is_narrow && !selection_.narrow_can_be_plain ? cuda::Calls::kAny : cuda::Calls::kPlain;
  }

  cuda::Launch LaunchFor(cuda::Role role) const {
    cuda::Launch planned = (role == cuda::Role::kNarrow ? narrow_ : wide_)[CallsOf(role)];
    if (role == cuda::Role::kNarrow) {
      planned.cluster_blocks = params_.span_blocks << direct_.model.cluster_shift;
    }
    if (!direct_) return planned;
    if (direct_.role != role) return {};
    planned.blocks = direct_.blocks;
    return planned;
  }

  void EnqueueAttention(Launcher& launcher) {
    EnqueueAppend(launcher);
    launcher.Run(LaunchFor(cuda::Role::kNarrow), params_);
    if (selection_.has_merge_kernel && !direct_) {
      launcher.Run({cuda::MergePartsKernel(), target_.gpu.sms, cuda::kMergeThreads}, params_);
    }
    const cuda::Launch wide = LaunchFor(cuda::Role::kWide);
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
  Instances narrow_;
  Instances wide_;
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
