// The interface that every attention backend implements.

#pragma once

#include <cstddef>
#include <memory>
#include <string>
#include <string_view>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "quire/device.h"
#include "quire/features.h"
#include "quire/types.h"

namespace quire {

// Attention for one layer group within fixed limits. A plan owns its workspace's contents, runs on
// one stream at a time and must not outlive its backend.
//
// No call allocates or waits for the device, so each can be captured in a graph and replayed after
// the batch's arrays have been changed in place.
class Plan {
 public:
  virtual ~Plan() = default;

  // Once a step: remembers `batch` and divides its work. It may enqueue work.
  virtual absl::Status Schedule(const Batch& batch, Stream stream) = 0;

  // Once a layer: attends over the batch last scheduled.
  virtual absl::Status Attend(const AttendArgs& args, Stream stream) = 0;

  // Both, for a batch that serves a single layer. A small one is quicker this way. Call Schedule
  // again before the next Attend.
  virtual absl::Status AttendOnce(const Batch& batch, const AttendArgs& args, Stream stream) {
    const absl::Status status = Schedule(batch, stream);
    return status.ok() ? Attend(args, stream) : status;
  }

  // Once a layer, in place of Attend, if the config's kv_format is kIndex132.
  virtual absl::Status TopKeys(const TopKeysArgs& /*args*/, Stream /*stream*/) {
    return absl::UnimplementedError("this plan does not compute TopKeys");
  }

  // Names the kernels that Attend runs, for reports. The wording may change between releases.
  virtual std::string Describe() const = 0;
};

// Thread-safe. A backend that cannot do something returns Unimplemented and says what; a bad
// argument gives InvalidArgument and names the field. Either way nothing has been enqueued. A bad
// value that only a GPU can see makes its sequence's rows NaN, and a later call returns the error.
class AttentionBackend {
 public:
  virtual ~AttentionBackend() = default;

  virtual std::string_view name() const = 0;

  // Where this backend's arguments live.
  virtual Device& device() const = 0;

  // What it computes. CreateBackend's checks refuse every other feature on its behalf.
  virtual FeatureSet Features() const { return kDefaultFeatures; }

  // OK if the backend computes the types and shape of `config`, and otherwise the reason.
  virtual absl::Status Supports(const AttentionConfig& config) const = 0;

  // The workspace that Prepare needs for any batch within `limits`.
  virtual absl::StatusOr<size_t> WorkspaceBytes(const AttentionConfig& config,
                                                const BatchLimits& limits) const = 0;

  // Once per graph shape: fixes kernels, grids and addresses, and enqueues the workspace's set-up.
  // The workspace may hold anything beforehand.
  virtual absl::StatusOr<std::unique_ptr<Plan>> Prepare(const AttentionConfig& config,
                                                        const BatchLimits& limits,
                                                        Workspace workspace, Stream stream) = 0;

  virtual absl::Status WriteKv(const WriteKvArgs& args, Stream stream) = 0;
  virtual absl::Status CopyPages(const CopyPagesArgs& args, Stream stream) = 0;
  virtual absl::Status Merge(const MergeArgs& args, Stream stream) = 0;
};

}  // namespace quire
