// Creates backends by name. Thread-safe.

#pragma once

#include <cstddef>
#include <functional>
#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "quire/backend.h"

namespace quire {

// The parts of a GPU's architecture that decide which kernels it gets.
struct GpuFeatures {
  bool fp8_conversion = false;  // From sm_89 on.
  bool early_launch = false;    // From sm_90 on: a kernel may start before the previous one ends.
  bool tensor_copies = false;   // From sm_90 on.
  bool wgmma = false;           // sm_90 alone.
  bool clusters = false;        // From sm_90 on: blocks may write each other's shared memory.

  friend bool operator==(const GpuFeatures&, const GpuFeatures&) = default;
};

struct BackendOptions {
  int device = 0;   // Which GPU.
  int threads = 0;  // Host threads; 0 is one for each core that the process may use.
  // Cuts each sequence's keys into this many parts where the kernel can split; 0 lets it choose.
  // Results differ only by rounding. batch_invariant takes precedence.
  int kv_splits = 0;
  // `cuda` only: use the kernels of an sm_80 card on a newer one.
  bool force_sm80 = false;
  // `cuda` only: use at most this much shared memory per block; 0 is the device's limit.
  size_t max_shared_bytes = 0;
  // `cuda` only: features to leave unused, so that one card can run the kernels that others get.
  GpuFeatures without = {};
};

using BackendFactory =
    std::function<absl::StatusOr<std::unique_ptr<AttentionBackend>>(const BackendOptions&)>;

// AlreadyExists if `name` is taken. `reference`, `cpu` and `cuda` are built in.
absl::Status RegisterBackend(std::string name, BackendFactory factory);

std::vector<std::string> BackendNames();

// `auto` is `cuda` where a device answers and `cpu` otherwise; name() says which. The backend's
// arguments are checked as validation.h describes before they reach the implementation.
// Unavailable if its device is absent.
absl::StatusOr<std::unique_ptr<AttentionBackend>> CreateBackend(std::string_view name,
                                                                const BackendOptions& options = {});

// What Supports would answer for a built-in backend, without touching a device.
absl::Status BackendSupports(std::string_view name, const AttentionConfig& config);

}  // namespace quire
