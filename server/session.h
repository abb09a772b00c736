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
#include "server/exchange.h"
#include "server/layer_settings.h"
#include "server/metrics.h"
#include "server/moves.h"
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
  Session(const SessionContext& context, Exchange& exchange, Call call);
  ~Session();

  Reply Handle(const v1::SessionRequest& request);

  // The server has been waiting for this client from `since` until now. Aborts the steps that have
  // had step_timeout of such waiting since a request last named them.
  void CountSilence(Clock::time_point since);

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
    Clock::duration silence = {};
  };

  using Steps = std::map<uint64_t, Step>;

  absl::Status Dispatch(const v1::SessionRequest& request, Reply& reply);
  absl::Status Admit(const v1::Admit& request, v1::Admitted& result);
  absl::Status Lookup(const v1::Lookup& request, v1::SessionResponse& response) const;
  absl::Status GetLength(const v1::GetLength& request, v1::SessionResponse& response) const;
  absl::Status DropPrefixes();
  absl::Status BeginStep(const v1::BeginStep& request);
  absl::Status AttendLayer(const v1::AttendLayer& request, Reply& reply);
  absl::Status Commit(const v1::Commit& request);
  absl::Status Abort(const v1::Abort& request);
  absl::Status Fork(const v1::Fork& request);
  absl::Status Truncate(const v1::Truncate& request);
  absl::Status Free(const v1::Free& request);
  absl::Status ConfigureLayer(const v1::ConfigureLayer& request);
  absl::Status BeginExport(const v1::BeginExport& request, v1::ExportSize& result);
  absl::Status BeginImport(const v1::BeginImport& request);
  absl::Status FinishImport(const v1::FinishImport& request, v1::SessionResponse& response);

  absl::Status CheckAdmitting() const;
  absl::StatusOr<PrefixScope> ScopeOf(int prompt_tokens, const std::string& salt) const;
  absl::Status CheckRoomFor(const char* field, uint64_t sequence) const;
  absl::StatusOr<SequenceId> FindIdle(const char* field, uint64_t sequence) const;
  absl::StatusOr<Steps::iterator> FindStep(uint64_t step);
  Steps::iterator Forget(Steps::iterator step);

  const SessionContext& context_;
  Exchange& exchange_;
  const std::shared_ptr<PageQuota> quota_;

  std::mutex mutex_;
  Call call_;  // Its deadline is that of the request in progress.
  std::unordered_map<uint64_t, Sequence> sequences_;
  Steps steps_;
  RegionTable regions_;
  LayerSettings layers_;
  Moves moves_;
};

}  // namespace quire
