// What every caller of the CUDA runtime needs: the right GPU, and errors as statuses.

#pragma once

#include <cuda_runtime_api.h>

#include <string_view>

#include "absl/status/status.h"
#include "quire/types.h"

namespace quire {

// Makes a GPU current on this thread, and restores the previous one when destroyed. Costs one
// cudaGetDevice if that GPU is current already. If it cannot be selected, the calls made inside the
// scope fail and say why.
class ScopedDevice {
 public:
  explicit ScopedDevice(int index);
  ~ScopedDevice();

  ScopedDevice(const ScopedDevice&) = delete;
  ScopedDevice& operator=(const ScopedDevice&) = delete;

 private:
  int previous_ = -1;  // Negative if there is nothing to restore.
};

// OK for cudaSuccess. Otherwise `what` and the runtime's words for `error`: ResourceExhausted when
// memory runs out, DataLoss after a fault that ruins the context, Unavailable without a usable GPU.
// Clears the thread's last error, so that the next launch is not blamed for this one.
absl::Status CudaStatus(cudaError_t error, std::string_view what);

inline cudaStream_t CudaStream(Stream stream) { return static_cast<cudaStream_t>(stream.handle); }

}  // namespace quire
