// What a server holds, and how much of it one client may take.

#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "model/model_shape.h"
#include "quire/kv_cache_types.h"
#include "server/benchmark_runner.h"

namespace quire {

// max_message_memory is at least this many times max_message_bytes. MessageMemory says why.
inline constexpr uint64_t kMinMessagesInMemory = 8;

// Limits in attention.proto says what each one means.
struct ServiceLimits {
  uint64_t max_message_bytes = uint64_t{256} << 20;
  uint64_t max_message_memory = uint64_t{2} << 30;
  uint64_t max_import_bytes = 0;                   // 0 is no limit.
  uint64_t max_staging_bytes = uint64_t{4} << 30;  // Also of all calls together.
  int32_t max_sessions = 64;
  int32_t max_queued_calls = 128;
  int64_t max_session_pages = 0;      // 0 is no quota.
  int32_t max_session_sequences = 0;  // 0 is the cache's limit.
  int32_t max_session_steps = 8;
  int32_t max_session_regions = 16;
  // Also how long a client may take to read a response, or to send a request that holds memory.
  std::chrono::milliseconds step_timeout = std::chrono::seconds(60);
  std::chrono::milliseconds benchmark_timeout = std::chrono::minutes(10);
  uint64_t max_benchmark_bytes = 0;  // 0 is half of the device's free memory.
};

struct RegionKinds {
  bool shared_memory = false;
  bool cuda_ipc = false;
};

// `limits` with the model's groups, of `pages` each, and its placeholders. Prefixes are shared.
inline CacheOptions CacheFor(const ModelShape& model, int32_t pages, CacheOptions limits = {}) {
  for (const ModelGroup& group : model.groups) {
    limits.groups.push_back({group.config, group.layers, pages, group.chunk, group.sees_spans});
  }
  limits.share_prefixes = true;
  limits.placeholder_ids = model.placeholder_ids;
  return limits;
}

struct ServiceOptions {
  ModelShape model = {};
  CacheOptions cache = {};  // From CacheFor. Its max_open_steps follows from `limits`.
  ServiceLimits limits = {};
  RegionKinds regions = {};
  BenchmarkRunner benchmark = {};  // Without it, Benchmark is Unimplemented.
  std::string version = {};
};

}  // namespace quire
