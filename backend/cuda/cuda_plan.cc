#include "backend/cuda/cuda_plan.h"

#include <algorithm>
#include <string>
#include <utility>

#include "backend/cuda/arguments.h"
#include "backend/cuda/tensor_maps.h"
#include "backend/cuda/workspace.h"
#include "backend/cuda_device/runtime.h"
#include "kernels/cuda/planner/state.h"
#include "util/status_macros.h"

namespace quire {
namespace {

// Those that the plan lacks have no kernel.
struct Launches {
  cuda::Launch planner;
  cuda::Launch append;
  cuda::Launch narrow;
  cuda::Launch wide;
  cuda::Launch merge;
};

cuda::Launch LaunchOf(const ChosenKernel& kernel, const cuda::Shape& shape, int rows, int blocks) {
  if (!kernel) return {};
  return {.kernel = kernel.spec->entry(shape, kernel.tile, rows),
          .blocks = blocks,
          .threads = kernel.tile.threads,
          .shared_bytes = kernel.tile.shared_bytes};
}

Launches LaunchesOf(const CudaTarget& target, const cuda::Shape& shape, const BatchLimits& limits,
                    const KernelSelection& selection) {
  const int entry_bytes = cuda::PlannerSharedBytes(limits.max_sequences);
  Launches launches = {
      .planner = {.kernel = cuda::PlannerKernel(entry_bytes > 0),
                  .blocks = 1,
                  .threads = cuda::kPlannerThreads,
                  .shared_bytes = entry_bytes},
      .narrow = LaunchOf(selection.narrow, shape, selection.narrow_model.tile_rows.value(),
                         selection.narrow_model.spans),
      .wide =
          LaunchOf(selection.wide, shape, selection.wide.tile.rows, selection.wide_model.blocks)};
  if (!selection.fuses_append) {
    launches.append =
        target.SimpleLaunch(cuda::AppendKernel(), int64_t{limits.max_tokens} * shape.kv_heads *
                                                      cuda::StoresPerHead(shape));
  }
  if (selection.has_merge_kernel) {
    launches.merge = {.kernel = cuda::MergePartsKernel(),
                      .blocks = target.gpu.sms,
                      .threads = cuda::kSimpleThreads};
  }
  for (cuda::Launch* launch :
       {&launches.planner, &launches.narrow, &launches.wide, &launches.merge}) {
    launch->starts_early = target.gpu.Has(cuda::kEarlyLaunch);
  }
  return launches;
}

class CudaPlan final : public Plan {
 public:
  CudaPlan(const CudaTarget& target, const AttentionConfig& config, const BatchLimits& limits,
           const KernelSelection& selection, const cuda::PlannerParams& planner)
      : device_(target.device),
        config_(config),
        limits_(limits),
        selection_(selection),
        launches_(LaunchesOf(target, planner.shape, limits, selection)),
        planner_(planner),
        params_{.work = planner.work,
                .shape = planner.shape,
                .stages = selection.narrow.tile.stages,
                .follows_narrow = bool{selection.narrow},
                .converts_fp8 = target.gpu.Has(cuda::kFp8Conversion)} {
    planner_.overlaps = target.gpu.Has(cuda::kEarlyLaunch);
    planner_.forced_parts = config.batch_invariant ? 0 : target.kv_splits;
  }

  // Every plan sets a kernel's limit to the same value, so none can lower another's.
  absl::Status RaiseSharedMemoryLimits(int device_bytes) const {
    const ScopedDevice scope(device_);
    const auto raise = [](const cuda::Launch& launch, int bytes) {
      if (launch.kernel == nullptr) return absl::OkStatus();
      return CudaStatus(
          cudaFuncSetAttribute(launch.kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, bytes),
          "loading a kernel");
    };
    QUIRE_RETURN_IF_ERROR(
        raise(launches_.planner, cuda::PlannerSharedBytes(cuda::kMaxSharedEntries)));
    QUIRE_RETURN_IF_ERROR(raise(launches_.append, 0));
    QUIRE_RETURN_IF_ERROR(raise(launches_.merge, 0));
    QUIRE_RETURN_IF_ERROR(raise(launches_.narrow, device_bytes));
    return raise(launches_.wide, device_bytes);
  }

  absl::Status Schedule(const Batch& batch, Stream stream) override {
    batch_ = batch;
    planner_.batch = ViewOf(config_, limits_, batch);
    planner_.mask = params_.mask = MaskOf(config_, batch.shard);
    planner_.shares_prefixes = selection_.shares_prefixes && batch.shard.world_size == 1 &&
                               batch.num_sequences <= cuda::kMaxSharingSequences;
    const ScopedDevice scope(device_);
    return CudaStatus(cuda::Enqueue(launches_.planner, {&planner_}, CudaStream(stream)),
                      "launching the planner");
  }

  absl::Status Attend(const AttendArgs& args, Stream stream) override {
    QUIRE_RETURN_IF_ERROR(TranslateAttend(config_, batch_, planner_.batch, args, params_));
    const ScopedDevice scope(device_);
    cudaError_t error = cudaSuccess;
    const auto enqueue = [&](const cuda::Launch& launch, const auto*... more) {
      if (launch.kernel == nullptr || error != cudaSuccess) return;
      error = cuda::Enqueue(launch, {&params_, more...}, CudaStream(stream));
    };
    if (params_.append.keys.data != nullptr && !selection_.fuses_append) {
      enqueue(launches_.append);
      params_.append = {};
    }
    enqueue(launches_.narrow);
    const bool copies_boxes =
        selection_.wide && (selection_.wide.spec->needs & cuda::kTensorCopies) != 0;
    const cuda::TensorMaps maps =
        copies_boxes ? MapCache(params_.shape, params_.cache, selection_.wide.tile.keys)
                     : cuda::TensorMaps{};
    enqueue(launches_.wide, &maps);
    enqueue(launches_.merge);
    return CudaStatus(error, "launching attention");
  }

  std::string Describe() const override { return selection_.Describe(); }

 private:
  int device_;
  AttentionConfig config_;
  BatchLimits limits_;
  KernelSelection selection_;
  Launches launches_;
  Batch batch_;
  cuda::PlannerParams planner_;
  cuda::AttendParams params_;
};

}  // namespace

cuda::Launch CudaTarget::SimpleLaunch(cuda::Kernel kernel, int64_t threads) const {
  constexpr int64_t kBlocksPerSm = 8;
  const int64_t blocks = cuda::CeilDiv<int64_t>(threads, cuda::kSimpleThreads);
  return {.kernel = kernel,
          .blocks = static_cast<int>(std::min(blocks, kBlocksPerSm * gpu.sms)),
          .threads = cuda::kSimpleThreads,
          .starts_early = gpu.Has(cuda::kEarlyLaunch)};
}

absl::StatusOr<std::unique_ptr<Plan>> PrepareCudaPlan(const CudaTarget& target,
                                                      const AttentionConfig& config,
                                                      const BatchLimits& limits, void* workspace) {
  QUIRE_ASSIGN_OR_RETURN(const KernelSelection selection,
                         SelectKernels(config, limits, target.gpu));
  QUIRE_ASSIGN_OR_RETURN(const WorkspaceLayout layout,
                         LayOutWorkspace(config, limits, selection, workspace));
  auto plan = std::make_unique<CudaPlan>(target, config, limits, selection, layout.planner);
  QUIRE_RETURN_IF_ERROR(plan->RaiseSharedMemoryLimits(target.device_shared_bytes));
  return plan;
}

}  // namespace quire
