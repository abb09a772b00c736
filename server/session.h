// What one client holds in the cache, and the requests that change it.

#pragma once

#include <atomic>
#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "model/model_shape.h"
#include "quire/paged_kv_cache.h"
#include "quire/v1/attention.pb.h"
#include "server/call.h"
#include "server/metrics.h"
#include "server/region.h"
#include "server/transfer.h"

namespace quire {

// What the sessions of one server share.
struct SessionContext {
  const ModelShape& model;
  const v1::Limits& limits;
  RegionKinds regions;
  PagedKvCache& cache;
  const DeviceAccess& access;
  Metrics& metrics;
  const std::atomic<bool>& draining;
};

// A response that may still be waiting for the device.
struct Reply {
  v1::SessionRequest::OperationCase operation = v1::SessionRequest::OPERATION_NOT_SET;
  v1::SessionResponse response = {};
  std::unique_ptr<Transfer> transfer = nullptr;  // If set, its Finish completes the response.
};

// Thread-safe. The destructor aborts the steps and frees the sequences; every Reply must have been
// destroyed by then.
class Session {
 public:
  Session(const SessionContext& context, Call call);
  ~Session();

  Reply Handle(const v1::SessionRequest& request);

  // Aborts the steps that have timed out, unless a request is in progress: Handle then does.
  void ExpireSteps();

 private:
  struct Sequence {
    SequenceId id = {};
    std::optional<uint64_t> step = {};
  };

  struct Step {
    StepId id = {};
    std::vector<uint64_t> sequences = {};
    int64_t tokens = 0;
    Clock::time_point began = {};
    Clock::time_point last_named = {};
  };

  using Steps = std::map<uint64_t, Step>;

  absl::Status Dispatch(const v1::SessionRequest& request, Reply& reply);
  absl::Status Admit(const v1::Admit& request, v1::Admitted& result);
  absl::Status BeginStep(const v1::BeginStep& request);
  absl::Status AttendLayer(const v1::AttendLayer& request, Reply& reply);
  absl::Status Commit(const v1::Commit& request);
  absl::Status Abort(const v1::Abort& request);
  absl::Status Fork(const v1::Fork& request);
  absl::Status Truncate(const v1::Truncate& request);
  absl::Status Free(const v1::Free& request);
  absl::Status ConfigureLayer(const v1::ConfigureLayer& request);

  absl::Status CheckLayer(int32_t layer) const;
  absl::Status CheckRoomFor(const char* field, uint64_t sequence) const;
  absl::StatusOr<SequenceId> FindIdle(const char* field, uint64_t sequence) const;
  absl::StatusOr<Steps::iterator> FindStep(uint64_t step);
  Steps::iterator Forget(Steps::iterator step);
  void ExpireStepsLocked();

  const SessionContext& context_;
  const std::shared_ptr<PageQuota> quota_;

  std::mutex mutex_;
  Call call_;  // Its deadline is that of the request in progress.
  std::unordered_map<uint64_t, Sequence> sequences_;
  Steps steps_;
  RegionTable regions_;
  std::vector<v1::ConfigureLayer> layers_;  // With the model's scale and cap filled in.
  std::string scales_;                      // All FP8 scales, as a part of the prefix scope.
};

}  // namespace quire
