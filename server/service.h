// quire.v1.AttentionService without its transport: the cache, the executor, and who may use them.

#pragma once

#include <atomic>
#include <cstdint>
#include <memory>
#include <mutex>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "quire/backend.h"
#include "quire/paged_kv_cache.h"
#include "quire/v1/attention.pb.h"
#include "server/call.h"
#include "server/exchange.h"
#include "server/executor.h"
#include "server/metrics.h"
#include "server/service_options.h"
#include "server/session_stream.h"
#include "server/staging.h"
#include "server/watchdog.h"

namespace quire {

// Thread-safe. Each call runs on its caller's thread, and all have returned before it is destroyed.
class Service {
 public:
  // Allocates the cache. `backend` outlives the service.
  static absl::StatusOr<std::unique_ptr<Service>> Create(AttentionBackend& backend,
                                                         ServiceOptions options);
  ~Service();

  // The calls of attention.proto.
  const v1::GetInfoResponse& info() const { return info_; }
  v1::GetStatsResponse GetStats() const;
  absl::Status RunSession(const Call& call, Transport& transport);
  absl::Status Attend(const Call& call, Transport& transport);
  absl::Status Benchmark(const Call& call, Transport& transport);

  // For what no client may ask, such as dropping every tenant's prefixes.
  PagedKvCache& cache() { return *cache_; }

  // Refuses new calls and new sequences, and stops a benchmark. All else goes on.
  void Drain() { draining_ = true; }

  // Whether it is neither draining nor broken.
  bool Serving() const { return !draining_ && fault().ok(); }

  // OK, or the failure that has left the device unusable.
  absl::Status fault() const { return executor_.fault(); }

  Metrics& metrics() { return metrics_; }

 private:
  Service(AttentionBackend& backend, ServiceOptions options, std::unique_ptr<OwnedStream> stream,
          std::unique_ptr<PagedKvCache> cache);

  // OK if a new call may use the device. REQUIRES: mutex_ is held.
  absl::Status CheckOpen() const;
  absl::Status RunBenchmark(const Call& call, Transport& transport);

  AttentionBackend& backend_;
  const ServiceOptions options_;
  const v1::GetInfoResponse info_;
  Metrics metrics_;
  Executor executor_;
  const std::unique_ptr<PagedKvCache> cache_;  // Destroyed before the executor's stream.
  StagingPool staging_;
  MessageMemory messages_;
  const DeviceAccess access_;
  std::atomic<bool> draining_ = false;
  const SessionContext session_context_;
  Watchdog watchdog_;

  mutable std::mutex mutex_;
  int32_t sessions_ = 0;
  int32_t attend_calls_ = 0;
  bool benchmarking_ = false;
};

}  // namespace quire
