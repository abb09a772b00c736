#include "server/service.h"

#include <algorithm>
#include <chrono>
#include <limits>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/memory/memory.h"
#include "absl/strings/str_format.h"
#include "proto/convert.h"
#include "quire/interrupt.h"
#include "server/log.h"
#include "server/stateless.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace quire {
namespace {

constexpr uint64_t kMinMessageBytes = 1024;
constexpr uint64_t kMaxMessageBytes = std::numeric_limits<int32_t>::max();  // Protobuf's own.

absl::Status ValidateOptions(const ServiceOptions& options, const Device& device) {
  const ServiceLimits& limits = options.limits;
  if (limits.max_message_bytes < kMinMessageBytes || limits.max_message_bytes > kMaxMessageBytes) {
    return InvalidArgument("max_message_bytes is %d, but must be from %d to %d",
                           limits.max_message_bytes, kMinMessageBytes, kMaxMessageBytes);
  }
  if (limits.max_message_memory / kMinMessagesInMemory < limits.max_message_bytes) {
    return InvalidArgument(
        "max_message_memory is %d, but must be at least %d times max_message_bytes, %d",
        limits.max_message_memory, kMinMessagesInMemory, limits.max_message_bytes);
  }
  if (limits.max_staging_bytes < kMinMessageBytes) {
    return InvalidArgument("max_staging_bytes is %d, but must be at least %d",
                           limits.max_staging_bytes, kMinMessageBytes);
  }
  if (options.regions.cuda_ipc && device.info().kind != DeviceKind::kCuda) {
    return absl::FailedPreconditionError(
        "CUDA IPC regions need a backend on a GPU, and this one runs on the host");
  }
  return absl::OkStatus();
}

v1::Limits Describe(const ServiceLimits& from, const CacheOptions& cache) {
  v1::Limits to;
  to.set_max_message_bytes(static_cast<int64_t>(from.max_message_bytes));
  to.set_max_step_tokens(cache.max_step_tokens);
  to.set_max_queued_calls(from.max_queued_calls);
  to.set_max_sequence_length(cache.max_sequence_length);
  to.set_max_sessions(from.max_sessions);
  to.set_max_sequences(cache.max_sequences);
  to.set_max_session_pages(from.max_session_pages);
  to.set_max_session_sequences(from.max_session_sequences > 0
                                   ? std::min(from.max_session_sequences, cache.max_sequences)
                                   : cache.max_sequences);
  to.set_max_session_steps(from.max_session_steps);
  to.set_max_session_regions(from.max_session_regions);
  to.set_max_staging_bytes(static_cast<int64_t>(from.max_staging_bytes));
  to.set_step_timeout_ms(from.step_timeout.count());
  to.set_max_message_memory(static_cast<int64_t>(from.max_message_memory));
  to.set_max_unreserved_bytes(kMaxUnreservedBytes);
  to.set_max_import_bytes(static_cast<int64_t>(from.max_import_bytes));
  return to;
}

v1::GetInfoResponse Describe(const AttentionBackend& backend, const ServiceOptions& options) {
  v1::GetInfoResponse info;
  info.set_version(options.version);
  info.set_backend(std::string(backend.name()));
  info.set_device(backend.device().info().name);
  info.set_device_index(backend.device().info().index);
  info.set_shared_memory(options.regions.shared_memory);
  info.set_cuda_ipc(options.regions.cuda_ipc);
  const CacheOptions& cache = options.cache;
  info.set_host_cache_bytes(static_cast<int64_t>(cache.host_bytes));
  *info.mutable_model() = ToProto(options.model);
  for (int group = 0; group < info.model().groups_size(); ++group) {
    const LayerGroup& pool = cache.groups[group];
    info.mutable_model()->mutable_groups(group)->set_pages(pool.num_pages);
    info.set_cache_bytes(info.cache_bytes() +
                         static_cast<int64_t>(PageBytes(pool)) * pool.num_pages);
  }
  *info.mutable_limits() = Describe(options.limits, cache);
  return info;
}

absl::Status Stopping() { return absl::UnavailableError("the server is stopping; use another"); }

}  // namespace

absl::StatusOr<std::unique_ptr<Service>> Service::Create(AttentionBackend& backend,
                                                         ServiceOptions options) {
  QUIRE_RETURN_IF_ERROR(ValidateOptions(options, backend.device()));
  // So that only its own limit ever refuses a session a step. An open step holds a sequence.
  options.cache.max_open_steps = static_cast<int32_t>(
      std::min<int64_t>(int64_t{options.limits.max_sessions} * options.limits.max_session_steps,
                        options.cache.max_sequences));
  QUIRE_ASSIGN_OR_RETURN(auto stream, backend.device().CreateStream());
  QUIRE_ASSIGN_OR_RETURN(auto cache, PagedKvCache::Create(backend, options.cache));
  return absl::WrapUnique(
      new Service(backend, std::move(options), std::move(stream), std::move(cache)));
}

Service::Service(AttentionBackend& backend, ServiceOptions options,
                 std::unique_ptr<OwnedStream> stream, std::unique_ptr<PagedKvCache> cache)
    : backend_(backend),
      options_(std::move(options)),
      info_(Describe(backend, options_)),
      metrics_([this] { return GetStats(); }),
      executor_(std::move(stream), options_.limits.max_queued_calls, metrics_),
      cache_(std::move(cache)),
      staging_(backend.device(), options_.limits.max_staging_bytes),
      messages_(info_.limits()),
      access_{backend.device(), executor_, staging_, messages_},
      session_context_{options_.model, info_.limits(), options_.regions, *cache_,
                       access_,        metrics_,       draining_} {}

Service::~Service() { metrics_.StopExposing(); }

v1::GetStatsResponse Service::GetStats() const {
  v1::GetStatsResponse stats;
  {
    // First, because a session is counted until it has freed its pages.
    const std::lock_guard lock(mutex_);
    stats.set_sessions(sessions_);
  }
  const CacheStats cache = cache_->Stats();
  stats.set_total_pages(cache.pages.total);
  stats.set_pages_in_use(cache.pages.in_use);
  stats.set_cached_pages(cache.pages.cached);
  stats.set_free_pages(cache.pages.free);
  stats.set_peak_pages_in_use(cache.peak_pages_in_use);
  stats.set_admitted_tokens(cache.admitted_tokens);
  stats.set_cached_tokens(cache.cached_tokens);
  stats.set_evicted_pages(cache.evicted_pages);
  stats.set_sequences(static_cast<int32_t>(cache.sequences));
  stats.set_queued_calls(executor_.queued());
  stats.set_host_pages(cache.host_pages.total);
  stats.set_host_cached_pages(cache.host_pages.cached);
  stats.set_host_tokens(cache.host_tokens);
  stats.set_saved_pages(cache.saved_pages);
  stats.set_loaded_pages(cache.loaded_pages);
  stats.set_host_evicted_pages(cache.host_evicted_pages);
  stats.set_unsaved_pages(cache.unsaved_pages);
  return stats;
}

absl::Status Service::CheckOpen() const {
  if (!Serving()) return Stopping();
  if (!benchmarking_) return absl::OkStatus();
  return absl::UnavailableError("a benchmark has the device; try again when it has ended");
}

absl::Status Service::RunSession(const Call& call, Transport& transport) {
  {
    const std::lock_guard lock(mutex_);
    QUIRE_RETURN_IF_ERROR(CheckOpen());
    if (sessions_ >= options_.limits.max_sessions) {
      return absl::ResourceExhaustedError(absl::StrFormat(
          "%d sessions are open, which is max_sessions; try again later", sessions_));
    }
    ++sessions_;
  }
  const absl::Cleanup leave = [this] {
    const std::lock_guard lock(mutex_);
    --sessions_;
  };
  Log(LogLevel::kInfo, "a session began", {{"peer", call.peer}, {"tenant", call.tenant}});
  ServeSession(session_context_, watchdog_, call, transport);
  Log(LogLevel::kInfo, "a session ended", {{"peer", call.peer}, {"tenant", call.tenant}});
  return call.CheckWanted();
}

absl::Status Service::Attend(const Call& call, Transport& transport) {
  {
    const std::lock_guard lock(mutex_);
    QUIRE_RETURN_IF_ERROR(CheckOpen());
    // Wherever they wait, for memory, staging or the device, each has a thread. One may be running.
    if (attend_calls_ > options_.limits.max_queued_calls) {
      return absl::ResourceExhaustedError(
          absl::StrFormat("%d Attend calls are waiting, which is max_queued_calls; try again later",
                          attend_calls_ - 1));
    }
    ++attend_calls_;
  }
  const absl::Cleanup leave = [this] {
    const std::lock_guard lock(mutex_);
    --attend_calls_;
  };
  Exchange exchange(messages_, watchdog_, call, transport);
  ByteBudget::Lease response_memory;
  v1::AttendResponse response;
  {
    v1::AttendRequest request;
    QUIRE_RETURN_IF_ERROR(exchange.ReceiveOnly(request));
    QUIRE_ASSIGN_OR_RETURN(response_memory, AttendStateless(backend_, access_, info_.limits(), call,
                                                            request, response));
  }
  exchange.ReleaseRequest();
  exchange.Send(response);
  return absl::OkStatus();
}

absl::Status Service::Benchmark(const Call& call, Transport& transport) {
  if (!options_.benchmark || options_.limits.benchmark_timeout.count() == 0) {
    return Unimplemented("this server runs no benchmarks");
  }
  {
    const std::lock_guard lock(mutex_);
    QUIRE_RETURN_IF_ERROR(CheckOpen());
    if (sessions_ > 0) {
      return absl::FailedPreconditionError(absl::StrFormat(
          "a benchmark needs the device to itself, but %d sessions are open; close them first",
          sessions_));
    }
    benchmarking_ = true;
  }
  const absl::Cleanup leave = [this] {
    const std::lock_guard lock(mutex_);
    benchmarking_ = false;
  };
  return RunBenchmark(call, transport);
}

absl::Status Service::RunBenchmark(const Call& call, Transport& transport) {
  Exchange exchange(messages_, watchdog_, call, transport);
  v1::BenchmarkRequest request;
  QUIRE_RETURN_IF_ERROR(exchange.ReceiveOnly(request));
  const std::chrono::milliseconds timeout = options_.limits.benchmark_timeout;
  const Clock::time_point end = Clock::now() + timeout;
  absl::Status stopped;
  BenchmarkContext context = {.backend = backend_,
                              .max_bytes = options_.limits.max_benchmark_bytes};
  context.should_stop = [&] {
    if (call.Gone()) stopped.Update(absl::CancelledError("it was cancelled"));
    if (draining_) stopped.Update(Stopping());
    if (Clock::now() >= end) {
      stopped.Update(absl::DeadlineExceededError(absl::StrFormat(
          "a benchmark may run for %d ms here; choose fewer cases", timeout.count())));
    }
    return !stopped.ok();
  };
  context.emit = [&](const v1::BenchmarkResponse& result) {
    if (stopped.ok()) exchange.Send(result);  // A case that was cut short is no failure of its own.
  };

  Log(LogLevel::kInfo, "a benchmark began", {{"peer", call.peer}, {"tenant", call.tenant}});
  return executor_.Run(call, [&](Stream stream) {
    Device& device = backend_.device();
    QUIRE_RETURN_IF_ERROR(device.Synchronize(stream));
    if (context.max_bytes == 0) {
      QUIRE_ASSIGN_OR_RETURN(const size_t free_bytes, device.FreeBytes());
      context.max_bytes = std::max<size_t>(free_bytes / 2, 1);
    }
    const InterruptScope interrupt(context.should_stop);
    const absl::Status status = options_.benchmark(request, context);
    // The runner reports a kernel's fault as one failed case, but the device does not recover.
    QUIRE_RETURN_IF_ERROR(device.Synchronize(stream));
    return stopped.ok() ? status : stopped;
  });
}

}  // namespace quire
