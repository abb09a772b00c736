#include "backend/cuda/cuda_backend.h"

#include <algorithm>
#include <cstdint>
#include <string_view>
#include <utility>

#include "absl/strings/str_format.h"
#include "backend/cuda/arguments.h"
#include "backend/cuda/dense_plan.h"
#include "backend/cuda/selection.h"
#include "backend/cuda/shape.h"
#include "backend/cuda/support.h"
#include "backend/cuda/token_plan.h"
#include "backend/cuda/workspace.h"
#include "backend/cuda_device/runtime.h"
#include "kernels/cuda/kernels.h"
#include "util/status_macros.h"

namespace quire {
namespace {

class CudaBackend final : public AttentionBackend {
 public:
  CudaBackend(std::unique_ptr<Device> device, CudaTarget target)
      : device_(std::move(device)), target_(std::move(target)) {}

  std::string_view name() const override { return "cuda"; }
  Device& device() const override { return *device_; }

  FeatureSet Features() const override {
    return kDefaultFeatures + FeatureSet{Feature::kTreeDepths,    Feature::kKeysBeyondLimit,
                                         Feature::kKeyRanges,     Feature::kSelection,
                                         Feature::kPackedFormats, Feature::kTopKeys,
                                         Feature::kFp8Output};
  }

  absl::Status Supports(const AttentionConfig& config) const override {
    return CudaSupports(config);
  }

  absl::StatusOr<size_t> WorkspaceBytes(const AttentionConfig& config,
                                        const BatchLimits& limits) const override {
    if (RoleOf(config) != cuda::Role::kNarrow) {
      QUIRE_ASSIGN_OR_RETURN(const auto plan, MakeTokenPlan(target_, config, limits, nullptr));
      return plan->workspace_bytes();
    }
    QUIRE_ASSIGN_OR_RETURN(const KernelSelection selection,
                           SelectKernels(config, limits, target_.gpu));
    QUIRE_ASSIGN_OR_RETURN(const WorkspaceLayout layout,
                           LayOutWorkspace(config, limits, selection, nullptr));
    return layout.bytes;
  }

  // The planner sets up the workspace anew each step, so there is nothing to enqueue.
  absl::StatusOr<std::unique_ptr<Plan>> Prepare(const AttentionConfig& config,
                                                const BatchLimits& limits, Workspace workspace,
                                                Stream /*stream*/) override {
    QUIRE_RETURN_IF_ERROR(target_.faults->Take());
    if (RoleOf(config) == cuda::Role::kNarrow) {
      return PrepareDensePlan(target_, config, limits, workspace.data);
    }
    QUIRE_ASSIGN_OR_RETURN(auto plan, MakeTokenPlan(target_, config, limits, workspace.data));
    QUIRE_RETURN_IF_ERROR(plan->LoadKernels());
    return plan;
  }

  absl::Status WriteKv(const WriteKvArgs& args, Stream stream) override {
    QUIRE_ASSIGN_OR_RETURN(const cuda::WriteParams params, Translate(args));
    return Run(cuda::WriteKernel(), Stores(params.shape, args.num_tokens), &params, stream);
  }

  absl::Status CopyPages(const CopyPagesArgs& args, Stream stream) override {
    QUIRE_ASSIGN_OR_RETURN(const cuda::CopyParams params, Translate(args));
    const int64_t tokens = int64_t{args.count} * args.config.page_size;
    return Run(cuda::CopyPagesKernel(), Stores(params.shape, tokens), &params, stream);
  }

  absl::Status Merge(const MergeArgs& args, Stream stream) override {
    const cuda::MergePairParams params = Translate(args);
    const int64_t rows = int64_t{args.num_tokens} * args.heads;
    return Run(cuda::MergePairKernel(), rows * cuda::kWarpSize, &params, stream);
  }

 private:
  static int64_t Stores(const cuda::Shape& shape, int64_t tokens) {
    return tokens * shape.kv_heads * cuda::StoresPerHead(shape);
  }

  absl::Status Run(cuda::Kernel kernel, int64_t threads, const void* params, Stream stream) const {
    QUIRE_RETURN_IF_ERROR(target_.faults->Take());
    const ScopedDevice scope(target_.device);
    return CudaStatus(
        cuda::Enqueue(target_.SimpleLaunch(kernel, threads), {params}, CudaStream(stream)),
        "launching a kernel");
  }

  std::unique_ptr<Device> device_;
  CudaTarget target_;
};

cuda::ArchFeatures FeaturesOf(const GpuFeatures& features) {
  return (features.fp8_conversion ? cuda::kFp8Conversion : 0) |
         (features.early_launch ? cuda::kEarlyLaunch : 0) |
         (features.tensor_copies ? cuda::kTensorCopies : 0) |
         (features.clusters ? cuda::kClusters : 0) | (features.wgmma ? cuda::kWgmma : 0);
}

absl::StatusOr<cuda::Gpu> GpuOf(const DeviceInfo& info, const BackendOptions& options) {
  const cuda::Arch& oldest = cuda::kArchs.front();
  if (info.compute_capability < oldest.capability) {
    return absl::UnavailableError(absl::StrFormat(
        "device %d (%s) is sm_%d; cuda needs sm_%d or later, so use the cpu backend", info.index,
        info.name, info.compute_capability, oldest.capability));
  }
  // A build may have only an older card's code for this one, and that lacks the newer features.
  const ScopedDevice scope(info.index);
  cudaFuncAttributes code = {};
  QUIRE_RETURN_IF_ERROR(
      CudaStatus(cudaFuncGetAttributes(&code, cuda::WriteKernel()), "loading a kernel"));

  cuda::Gpu gpu = {cuda::ArchOf(info.compute_capability), info.processors};
  gpu.features &= cuda::ArchOf(code.ptxVersion).features & ~FeaturesOf(options.without);
  if (options.force_sm80) gpu.features = oldest.features;
  const size_t allowed = options.max_shared_bytes > 0 ? options.max_shared_bytes : SIZE_MAX;
  gpu.shared_bytes = static_cast<int>(std::min(info.shared_bytes_per_block, allowed));
  for (int blocks = 2; blocks <= cuda::kMaxClusterBlocks && gpu.Has(cuda::kClusters); blocks *= 2) {
    QUIRE_RETURN_IF_ERROR(
        CudaStatus(cuda::CountClusters(blocks, info.shared_bytes_per_block, gpu.clusters[blocks]),
                   "asking how many clusters fit"));
  }
  return gpu;
}

}  // namespace

absl::StatusOr<std::unique_ptr<AttentionBackend>> CreateCudaBackend(const BackendOptions& options) {
  QUIRE_ASSIGN_OR_RETURN(std::unique_ptr<Device> device, OpenCudaDevice(options.device));
  const DeviceInfo& info = device->info();
  QUIRE_ASSIGN_OR_RETURN(const cuda::Gpu gpu, GpuOf(info, options));
  QUIRE_ASSIGN_OR_RETURN(std::unique_ptr<FaultRecord> faults, FaultRecord::Create(info.index));
  CudaTarget target = {.device = info.index,
                       .gpu = gpu,
                       .device_shared_bytes = static_cast<int>(info.shared_bytes_per_block),
                       .kv_splits = options.kv_splits,
                       .faults = std::move(faults)};
  return std::make_unique<CudaBackend>(std::move(device), std::move(target));
}

}  // namespace quire
