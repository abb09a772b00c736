#include "cli/serve_command.h"

#include <malloc.h>
#include <signal.h>  // NOLINT(modernize-deprecated-headers): POSIX declares its part here.

#include <algorithm>
#include <chrono>
#include <iostream>
#include <map>
#include <optional>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_split.h"
#include "cli/remote_bench.h"
#include "cli/server_flags.h"
#include "cli/version.h"
#include "quire/registry.h"
#include "server/log.h"
#include "server/server.h"
#include "util/errors.h"
#include "util/printable.h"
#include "util/status_macros.h"

namespace quire {
namespace {

using std::chrono::milliseconds;

// After a fault no call can succeed, so this is only for clients to hear why.
constexpr milliseconds kGraceAfterFault(1000);
// An idle gRPC client in C++ looks at its connection every 5 s, and must not be taken for dead.
constexpr double kMinKeepaliveSeconds = 10;

// Capped at two weeks, which gRPC's 32-bit counts of milliseconds can hold.
milliseconds FromSeconds(double seconds) {
  constexpr double kLongest = 14 * 24 * 3600;
  return milliseconds(static_cast<int64_t>(std::min(seconds, kLongest) * 1000));
}

double ToSeconds(milliseconds time) { return std::chrono::duration<double>(time).count(); }

// glibc gives threads heaps of their own, and each keeps what it has freed. The process would then
// hold the sum of their peaks, however few messages are in memory at once.
void UseOneHeap() {
#ifdef M_ARENA_MAX
  mallopt(M_ARENA_MAX, 1);
#endif
}

// Keeps SIGTERM, SIGINT and SIGUSR1 for AwaitStop. Threads inherit that, so create it before any.
class Signals {
 public:
  Signals() {
    sigemptyset(&signals_);
    for (const int number : {SIGTERM, SIGINT, SIGUSR1}) sigaddset(&signals_, number);
    pthread_sigmask(SIG_BLOCK, &signals_, nullptr);
    signal(SIGPIPE, SIG_IGN);  // A log's reader may go away.
  }

  // Whether one that stops the server arrives within `time`, which is under a second.
  bool AwaitStop(milliseconds time, Service& service) const {
    const timespec timeout = {.tv_sec = 0, .tv_nsec = std::chrono::nanoseconds(time).count()};
    const int number = sigtimedwait(&signals_, nullptr, &timeout);
    if (number != SIGUSR1) return number > 0;
    service.cache().DropPrefixes();
    Log(LogLevel::kInfo, "all prefixes were dropped");
    return false;
  }

 private:
  sigset_t signals_ = {};
};

void LogStart(const Service& service, const Server& server, const ModelShape& model,
              const std::vector<Credential>& credentials) {
  for (const absl::string_view line : absl::StrSplit(Describe(model), '\n')) {
    Log(LogLevel::kInfo, "model", {{"shape", std::string(line)}});
  }
  std::map<std::string, int64_t> tokens;
  for (const Credential& credential : credentials) ++tokens[credential.tenant];
  for (const auto& [tenant, count] : tokens) {
    Log(LogLevel::kInfo, "tenant", {{"name", tenant}, {"tokens", count}});
  }
  const v1::GetInfoResponse& info = service.info();
  Log(LogLevel::kInfo, "serving",
      {{"address", server.address().ToString()},
       {"version", info.version()},
       {"backend", info.backend()},
       {"device", info.device()},
       {"model", info.model().name()},
       {"pages", service.GetStats().total_pages()},
       {"cache_bytes", info.cache_bytes()},
       {"host_cache_bytes", info.host_cache_bytes()}});
}

class ServeCommand final : public Command {
 public:
  void DeclareFlags(Flags& flags) override {
    flags.Text("--listen", "HOST:PORT", listen_, "Or unix:PATH; port 0 picks a free one");
    shape_.Declare(flags);
    flags.TakeLast("--backend");
    flags.Switch("--allow-shm", regions_.shared_memory, "Accept POSIX shared-memory regions");
    flags.Switch("--allow-cuda-ipc", regions_.cuda_ipc, "Accept CUDA IPC regions");
    DeclareLimits(flags);

    flags.Text("--token-file", "FILE", token_file_,
               "Require a bearer token: lines of TENANT TOKEN");
    flags.Text("--tls-cert", "FILE", certificate_file_, "Use TLS with this PEM certificate chain");
    flags.Text("--tls-key", "FILE", key_file_, "Its private key");
    flags.Text("--tls-client-ca", "FILE", client_ca_file_,
               "Require client certificates that this authority has signed");
    flags.Switch("--allow-unauthenticated", allow_unauthenticated_,
                 "Listen beyond loopback with neither tokens nor client certificates");

    flags.Text("--metrics", "HOST:PORT", metrics_, "Serve Prometheus metrics at /metrics");
    flags.Switch("--allow-public-metrics", allow_public_metrics_,
                 "Serve them, unauthenticated, beyond loopback");
    flags.Choice("--log-format", log_format_, {"text", "json"}, "Of the log on standard error");
    flags.Choice("--log-level", log_level_, {"debug", "info", "warning", "error"},
                 "debug adds every failed request");
  }

  absl::Status Run(const Flags& flags) override {
    QUIRE_RETURN_IF_ERROR(CheckFlags(flags));
    SizeMessages(flags);
    UseOneHeap();
    const Signals signals;
    StartLog();
    QUIRE_ASSIGN_OR_RETURN(const ServerOptions server_options, ReadServerOptions());
    QUIRE_ASSIGN_OR_RETURN(const std::optional<Address> metrics, ReadMetricsAddress());
    QUIRE_ASSIGN_OR_RETURN(const ModelShape model, shape_.Model());
    QUIRE_ASSIGN_OR_RETURN(const auto backend, shape_.Backend());
    if (shape_.backend == "auto" && backend->name() != "cuda") {
      Log(LogLevel::kWarning, "no GPU answers, so auto chose the CPU",
          {{"reason", std::string(CreateBackend("cuda").status().message())}});
    }
    QUIRE_ASSIGN_OR_RETURN(const auto service, CreateService(*backend, model));
    std::string announcement;
    if (metrics) {
      QUIRE_ASSIGN_OR_RETURN(const Address bound, service->metrics().Expose(*metrics));
      announcement = absl::StrCat("metrics on ", bound.ToString(), "\n");
    }
    QUIRE_ASSIGN_OR_RETURN(const auto server, Server::Start(*service, server_options));
    LogStart(*service, *server, model, server_options.tokens);
    std::cout << "listening on " << server->address().ToString() << "\n"
              << announcement << std::flush;

    while (service->fault().ok() && !signals.AwaitStop(milliseconds(100), *service)) {
    }
    const milliseconds grace = service->fault().ok() ? FromSeconds(grace_) : kGraceAfterFault;
    Log(LogLevel::kInfo, "draining", {{"grace_ms", grace.count()}});
    server->Stop(grace, /*hurry=*/[&] { return signals.AwaitStop({}, *service); });
    Log(LogLevel::kInfo, "stopped");
    return service->fault();
  }

 private:
  void DeclareLimits(Flags& flags) {
    flags.Bytes("--max-message-bytes", limits_.max_message_bytes, "Of a request or a response");
    flags.Bytes("--max-message-memory", limits_.max_message_memory,
                "Of all requests and responses in progress; 8 times the last or more");
    flags.Bytes("--max-import-bytes", limits_.max_import_bytes,
                "Of an import (default: whatever fits in the pages)");
    flags.Bytes("--max-staging-bytes", limits_.max_staging_bytes,
                "Of the tensors on their way to and from the device");
    flags.Number("--max-sessions", limits_.max_sessions, 1, "Open at once");
    flags.Number("--max-queued-calls", limits_.max_queued_calls, 1, "Waiting for the device");
    flags.Number("--max-session-pages", limits_.max_session_pages, 1,
                 "A session's page quota (default: none)");
    flags.Number("--max-session-sequences", limits_.max_session_sequences, 1,
                 "A session's sequences (default: --max-sequences)");
    flags.Number("--max-session-steps", limits_.max_session_steps, 1, "A session's open steps");
    flags.Number("--max-session-regions", limits_.max_session_regions, 1, "A session's regions");
    flags.Bytes("--max-benchmark-bytes", limits_.max_benchmark_bytes,
                "Of a benchmark's memory (default: half of what is free)");
    flags.Number("--benchmark-timeout", benchmark_timeout_, 0,
                 "Seconds that a benchmark may run; 0 refuses them all");
    flags.Number("--step-timeout", step_timeout_, 0.001,
                 "Seconds of silence after which an open step is aborted");
    flags.Number("--keepalive", keepalive_, kMinKeepaliveSeconds,
                 "Seconds before a quiet client is pinged, and for it to answer");
    flags.Number("--grace", grace_, 0, "Seconds that calls get to end after SIGTERM");
  }

  absl::Status CheckFlags(const Flags& flags) const {
    QUIRE_RETURN_IF_ERROR(shape_.Check(flags));
    if (flags.Given("--max-benchmark-bytes") && limits_.max_benchmark_bytes == 0) {
      return InvalidArgument(
          "--max-benchmark-bytes is 0; give a size, or refuse benchmarks with --benchmark-timeout "
          "0");
    }
    if (flags.Given("--max-import-bytes") && limits_.max_import_bytes == 0) {
      return InvalidArgument("--max-import-bytes is 0; give a size, or 1 to refuse every import");
    }
    if (!metrics_.empty()) return absl::OkStatus();
    return RefuseGiven(flags, {"--allow-public-metrics"}, "without --metrics");
  }

  // Of the two limits on messages, one that was not given makes way for one that was.
  void SizeMessages(const Flags& flags) {
    uint64_t& each = limits_.max_message_bytes;
    uint64_t& all = limits_.max_message_memory;
    if (!flags.Given("--max-message-bytes")) each = std::min(each, all / kMinMessagesInMemory);
    if (!flags.Given("--max-message-memory")) all = std::max(all, each * kMinMessagesInMemory);
  }

  void StartLog() const {
    const std::map<std::string, LogLevel> levels = {{"debug", LogLevel::kDebug},
                                                    {"info", LogLevel::kInfo},
                                                    {"warning", LogLevel::kWarning},
                                                    {"error", LogLevel::kError}};
    ConfigureLog(levels.at(log_level_),
                 log_format_ == "json" ? LogFormat::kJson : LogFormat::kText);
    CaptureLibraryLogs();
  }

  absl::StatusOr<ServerOptions> ReadServerOptions() const {
    ServerOptions options = {.allow_unauthenticated = allow_unauthenticated_,
                             .keepalive = FromSeconds(keepalive_)};
    QUIRE_ASSIGN_OR_RETURN(options.listen, Address::Parse(listen_));
    QUIRE_ASSIGN_OR_RETURN(options.certificate, ReadPemFile(certificate_file_));
    QUIRE_ASSIGN_OR_RETURN(options.key, ReadPemFile(key_file_));
    QUIRE_ASSIGN_OR_RETURN(options.client_ca, ReadPemFile(client_ca_file_));
    if (!token_file_.empty()) {
      QUIRE_ASSIGN_OR_RETURN(options.tokens, ReadTokenFile(token_file_));
    }
    QUIRE_RETURN_IF_ERROR(ValidateServerOptions(options));
    return options;
  }

  absl::StatusOr<std::optional<Address>> ReadMetricsAddress() const {
    if (metrics_.empty()) return std::nullopt;
    QUIRE_ASSIGN_OR_RETURN(Address address, Address::Parse(metrics_));
    if (address.port < 0) return InvalidArgument("--metrics takes HOST:PORT, and no Unix socket");
    if (!address.IsLocal() && !allow_public_metrics_) {
      return InvalidArgument(
          "anyone who reaches %s could read the metrics; accept that with --allow-public-metrics",
          Printable(metrics_));
    }
    return address;
  }

  absl::StatusOr<std::unique_ptr<Service>> CreateService(AttentionBackend& backend,
                                                         ModelShape model) const {
    ServiceOptions options = {.model = std::move(model),
                              .limits = limits_,
                              .regions = regions_,
                              .benchmark = ServeBenchmark,
                              .version = absl::StrCat(kProgramVersion, "+", kProgramCommit)};
    QUIRE_ASSIGN_OR_RETURN(options.cache, shape_.Cache(options.model, backend.device()));
    options.limits.step_timeout = FromSeconds(step_timeout_);
    options.limits.benchmark_timeout = FromSeconds(benchmark_timeout_);
    return Service::Create(backend, std::move(options));
  }

  std::string listen_ = "127.0.0.1:50051";
  ServerFlags shape_;
  RegionKinds regions_;
  ServiceLimits limits_;
  double benchmark_timeout_ = ToSeconds(limits_.benchmark_timeout);
  double step_timeout_ = ToSeconds(limits_.step_timeout);
  double keepalive_ = ToSeconds(ServerOptions{}.keepalive);
  double grace_ = 10;
  std::string token_file_;
  std::string certificate_file_;
  std::string key_file_;
  std::string client_ca_file_;
  bool allow_unauthenticated_ = false;
  std::string metrics_;
  bool allow_public_metrics_ = false;
  std::string log_format_ = "text";
  std::string log_level_ = "info";
};

}  // namespace

std::unique_ptr<Command> MakeServeCommand() { return std::make_unique<ServeCommand>(); }

}  // namespace quire
