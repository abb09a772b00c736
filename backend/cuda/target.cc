#include "backend/cuda/target.h"

#include <algorithm>

#include "kernels/cuda/planner/block.h"
#include "util/status_macros.h"

namespace quire {

cuda::Launch CudaTarget::SimpleLaunch(cuda::Kernel kernel, int64_t threads) const {
  constexpr int64_t kBlocksPerSm = 8;
  const int64_t blocks = cuda::CeilDiv<int64_t>(threads, cuda::kSimpleThreads);
  return {.kernel = kernel,
          .blocks = static_cast<int>(std::min(blocks, kBlocksPerSm * gpu.sms)),
          .threads = cuda::kSimpleThreads,
          .starts_early = gpu.Has(cuda::kEarlyLaunch)};
}

cuda::Launch CudaTarget::AppendLaunch(const cuda::AttendParams& params) const {
  const int64_t heads = int64_t{params.batch.tokens} * params.shape.kv_heads;
  return SimpleLaunch(cuda::AppendKernel(), heads * cuda::StoresPerHead(params.shape));
}

absl::Status CudaTarget::Load(std::initializer_list<std::pair<cuda::Kernel, int>> kernels) const {
  const ScopedDevice scope(device);
  for (const auto& [kernel, limit] : kernels) {
    if (kernel == nullptr) continue;
    QUIRE_RETURN_IF_ERROR(
        CudaStatus(cudaFuncSetAttribute(kernel, cudaFuncAttributeMaxDynamicSharedMemorySize, limit),
                   "loading a kernel"));
  }
  return absl::OkStatus();
}

cuda::Launch LaunchOf(const ChosenKernel& kernel, const cuda::Shape& shape, int blocks) {
  if (!kernel) return {};
  return {.kernel = kernel.spec->entry(shape, kernel.tile),
          .blocks = blocks,
          .threads = kernel.tile.threads,
          .shared_bytes = kernel.tile.shared_bytes};
}

void Launcher::RunSurvey(const cuda::PlannerParams& planner) {
  if (!planner.is_surveyed()) return;
  Run({cuda::SurveyKernel(), planner.batch.sequences, cuda::kPlannerThreads}, planner);
}

}  // namespace quire
