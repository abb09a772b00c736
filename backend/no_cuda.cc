// The CUDA entry points of a build without a CUDA Toolkit.

#include "backend/cuda/cuda_backend.h"
#include "quire/device.h"

namespace quire {
namespace {

absl::Status NotBuilt() {
  return absl::UnavailableError("this build has no CUDA; install a CUDA Toolkit and build again");
}

}  // namespace

absl::StatusOr<std::unique_ptr<Device>> OpenCudaDevice(int /*index*/) { return NotBuilt(); }

absl::StatusOr<std::unique_ptr<AttentionBackend>> CreateCudaBackend(
    const BackendOptions& /*options*/) {
  return NotBuilt();
}

}  // namespace quire
