// Pinned memory through which small arrays reach the device without a wait.

#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "absl/types/span.h"
#include "quire/device.h"

namespace quire {

// Slots used in turn. None is written again until the work that reads it has run, so the host
// waits only when it is a whole ring ahead of the device. Not thread-safe.
class StagingRing {
 public:
  static absl::StatusOr<StagingRing> Create(Device& device, size_t slot_values);

  // Calls `send`, which fills the slot and enqueues its readers on `stream`.
  absl::Status Use(Stream stream, absl::FunctionRef<absl::Status(absl::Span<int32_t>)> send);

 private:
  StagingRing() = default;

  Buffer memory_;
  size_t slot_values_ = 0;
  std::vector<std::unique_ptr<Event>> slot_read_;
  size_t next_ = 0;
};

}  // namespace quire
