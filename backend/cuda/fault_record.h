// Where kernels record the first bad value that they find in a batch, for a later call to return.

#pragma once

#include <memory>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "kernels/cuda/fault.h"

namespace quire {

// Thread-safe.
class FaultRecord {
 public:
  static absl::StatusOr<std::unique_ptr<FaultRecord>> Create(int device);
  ~FaultRecord();
  FaultRecord(const FaultRecord&) = delete;
  FaultRecord& operator=(const FaultRecord&) = delete;

  // In host memory that every device can write. It stays valid for the life of the process, since a
  // captured graph may outlive the backend.
  cuda::Fault* address() const { return fault_; }

  // InvalidArgument, once, if a fault has been recorded. It does not wait for the device.
  absl::Status Take() const;

 private:
  explicit FaultRecord(cuda::Fault* fault) : fault_(fault) {}

  cuda::Fault* fault_;
};

}  // namespace quire
