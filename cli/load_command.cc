#include "cli/load_command.h"

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <ctime>
#include <filesystem>
#include <iostream>
#include <optional>
#include <utility>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_cat.h"
#include "bench/load/cache_replay.h"
#include "bench/load/child_server.h"
#include "bench/load/direct_target.h"
#include "bench/load/remote_target.h"
#include "cli/load_flags.h"
#include "cli/version.h"
#include "client/client.h"
#include "util/errors.h"
#include "util/progress.h"
#include "util/status_macros.h"
#include "util/text_file.h"

namespace quire {
namespace {

// The default --max-sequence-length of --cache-only, which has no page tables to keep small.
constexpr int32_t kLongestReplayed = 1 << 24;

std::atomic<bool> interrupted = false;

// The first signal ends the run with a report, and a later one ends the process. One that follows
// at once is the same request: `timeout` signals its child and then the child's group.
void OnInterrupt(int signal) {
  constexpr time_t kSameRequestSeconds = 1;
  static std::atomic<time_t> first = 0;
  const time_t now = std::time(nullptr);
  if (time_t unset = 0;
      !first.compare_exchange_strong(unset, now) && now - first > kSameRequestSeconds) {
    std::_Exit(128 + signal);
  }
  interrupted = true;
}

class LoadCommand final : public Command {
 public:
  void DeclareFlags(Flags& flags) override { flags_.Declare(flags); }

  absl::Status Run(const Flags& flags) override {
    QUIRE_RETURN_IF_ERROR(flags_.Resolve(flags));
    if (!flags_.json_path.empty()) QUIRE_RETURN_IF_ERROR(CheckWritable(flags_.json_path));
    QUIRE_RETURN_IF_ERROR(flags_.cache_only ? ReplayCaches(flags) : RunLoads(flags));
    QUIRE_RETURN_IF_ERROR(Report());
    if (sweep_) return sweep_->Verdict();
    for (const load::Summary& run : runs_) QUIRE_RETURN_IF_ERROR(run.Verdict());
    return absl::OkStatus();
  }

 private:
  // All sizes go through the workload together, since a pipe can be read only once.
  absl::Status ReplayCaches(const Flags& flags) {
    std::vector<load::CacheReplay> replays;
    for (const ServerFlags& server : flags_.Servers()) {
      QUIRE_ASSIGN_OR_RETURN(load::CacheReplay replay, OpenReplay(server, flags));
      replays.push_back(std::move(replay));
    }
    const load::Clock clock;
    const double start = clock.Now();
    QUIRE_RETURN_IF_ERROR(ForEachRequest([&](const load::Request& request) {
      for (load::CacheReplay& replay : replays) QUIRE_RETURN_IF_ERROR(replay.Add(request));
      return absl::OkStatus();
    }));
    for (const load::CacheReplay& replay : replays) {
      load::Summary& run = runs_.emplace_back(replay.Summarise());
      run.seconds = clock.Now() - start;
      if (!flags.Given("--model")) run.held_bytes = std::nullopt;  // Those of a toy would mislead.
    }
    return absl::OkStatus();
  }

  absl::StatusOr<load::CacheReplay> OpenReplay(ServerFlags server, const Flags& flags) {
    const bool unlimited = server.pages == 0 && server.cache_size == 0;
    if (unlimited) server.pages = load::kUnlimitedPages;
    QUIRE_ASSIGN_OR_RETURN(ModelShape model, server.Model());
    QUIRE_ASSIGN_OR_RETURN(CacheOptions cache, server.Cache(model, *OpenHostDevice()));
    if (!flags.Given("--max-sequence-length")) cache.max_sequence_length = kLongestReplayed;
    flags_.Describe(model, unlimited ? 0 : cache.groups[0].num_pages, setup_);
    return load::CacheReplay::Create(std::move(model), std::move(cache));
  }

  absl::Status ForEachRequest(absl::FunctionRef<absl::Status(const load::Request&)> visit) const {
    if (flags_.trace.empty()) {
      QUIRE_ASSIGN_OR_RETURN(const std::vector<load::Request> requests, flags_.Requests());
      ProgressBar progress("replay", std::ssize(requests));
      for (const load::Request& request : requests) {
        progress.Update(&request - requests.data());
        QUIRE_RETURN_IF_ERROR(visit(request));
      }
      return absl::OkStatus();
    }
    QUIRE_ASSIGN_OR_RETURN(const load::TraceOptions options, flags_.TraceOptions());
    QUIRE_ASSIGN_OR_RETURN(std::unique_ptr<TextStream> text, TextStream::Open(flags_.trace));
    load::Trace trace(std::move(text), options);
    ProgressBar progress("replay", flags_.limit);
    for (int64_t done = 0;; progress.Update(++done)) {
      const absl::StatusOr<std::optional<load::Request>> next = trace.Next();
      if (!next.ok()) return flags_.BlameTrace(next.status());
      const std::optional<load::Request>& request = *next;
      if (!request) return absl::OkStatus();
      QUIRE_RETURN_IF_ERROR(visit(*request));
    }
  }

  absl::Status RunLoads(const Flags& flags) {
    QUIRE_ASSIGN_OR_RETURN(requests_, flags_.Requests());
    for (const ServerFlags& server : flags_.Servers()) {
      if (interrupted) break;
      const absl::Status status = RunLoad(server, flags);
      // The sizes that have run are not lost to one that cannot start.
      if (!status.ok() && !runs_.empty()) QUIRE_RETURN_IF_ERROR(Report());
      QUIRE_RETURN_IF_ERROR(status);
    }
    return absl::OkStatus();
  }

  absl::Status RunLoad(const ServerFlags& server, const Flags& flags) {
    std::unique_ptr<load::ChildServer> child;
    QUIRE_ASSIGN_OR_RETURN(const std::unique_ptr<load::Target> target, OpenTarget(server, child));
    const load::TargetInfo& info = target->info();
    if (flags.Given("--token-budget") && flags_.token_budget > info.max_step_tokens) {
      return InvalidArgument(
          "--token-budget is %d, but the server's limits allow %d over this transport; lower it",
          flags_.token_budget, info.max_step_tokens);
    }
    flags_.token_budget = std::min(flags_.token_budget, info.max_step_tokens);
    setup_.backend = info.backend;
    setup_.device = info.device;
    if (!info.commit.empty()) setup_.commit = info.commit;
    flags_.Describe(target->model().shape(), std::ranges::max(info.pages), setup_);

    load::Clock clock;
    QUIRE_ASSIGN_OR_RETURN(load::Runner runner, load::Runner::Create(*target, flags_.clients,
                                                                     flags_.token_budget, clock));
    load::RunOptions options = flags_.Options();
    options.engine.interrupted = &interrupted;
    for (const int signal : {SIGINT, SIGTERM}) std::signal(signal, OnInterrupt);
    if (!flags_.sweep) {
      runs_.push_back(runner.Run(requests_, options));
      return absl::OkStatus();
    }
    sweep_ = load::RunSweep(flags_.objective, [&](double rate) {
      load::DrawArrivals(rate, options.seed, requests_);
      return runner.Run(requests_, options);
    });
    runs_.push_back(sweep_->Shown());
    return absl::OkStatus();
  }

  absl::StatusOr<std::unique_ptr<load::Target>> OpenTarget(
      const ServerFlags& server, std::unique_ptr<load::ChildServer>& child) const {
    if (flags_.transport == "direct") {
      QUIRE_ASSIGN_OR_RETURN(ModelShape model, server.Model());
      QUIRE_ASSIGN_OR_RETURN(std::unique_ptr<AttentionBackend> backend, server.Backend());
      QUIRE_ASSIGN_OR_RETURN(CacheOptions cache, server.Cache(model, backend->device()));
      cache.max_open_steps = flags_.clients;
      return load::OpenDirectTarget(std::move(backend), std::move(model), std::move(cache));
    }
    load::Transport transport = load::Transport::kInline;
    if (flags_.transport == "shm") transport = load::Transport::kSharedMemory;
    if (flags_.transport == "cuda-ipc") transport = load::Transport::kCudaIpc;
    if (!flags_.target.target.empty()) {
      QUIRE_ASSIGN_OR_RETURN(const ClientOptions options, flags_.target.Options());
      return load::OpenRemoteTarget(options, transport);
    }
    QUIRE_RETURN_IF_ERROR(server.Model().status());
    std::vector<std::string> command = {std::filesystem::read_symlink("/proc/self/exe"), "serve",
                                        "--listen=127.0.0.1:0", "--log-level=warning"};
    for (std::string& argument : server.ToArguments()) command.push_back(std::move(argument));
    command.push_back(absl::StrCat("--max-sessions=", flags_.clients));
    command.push_back(absl::StrCat("--max-queued-calls=", flags_.clients));
    if (transport != load::Transport::kInline) command.push_back("--allow-" + flags_.transport);
    QUIRE_ASSIGN_OR_RETURN(child, load::ChildServer::Start(std::move(command)));
    return load::OpenRemoteTarget({.target = child->address()}, transport);
  }

  absl::Status Report() const {
    const load::Summary& summary = runs_.back();
    load::Series series = {.sweep = sweep_ ? &*sweep_ : nullptr};
    if (runs_.size() > 1) series.sizes = runs_;
    if (flags_.json_path != "-") {
      std::cout << load::ReportText(setup_, summary, series) << std::flush;
    } else if (setup_.from_trace && !summary.has_prefixes) {
      std::cerr << load::kNoPrefixData << "\n";
    }
    if (flags_.json_path.empty()) return absl::OkStatus();
    return WriteTextFile(flags_.json_path, load::ReportJson(setup_, summary, series));
  }

  LoadFlags flags_;
  std::vector<load::Request> requests_;
  std::vector<load::Summary> runs_;  // One for each size of cache.
  std::optional<load::Sweep> sweep_;
  load::Setup setup_ = {.commit = kProgramCommit};
};

}  // namespace

std::unique_ptr<Command> MakeLoadCommand() { return std::make_unique<LoadCommand>(); }

}  // namespace quire
