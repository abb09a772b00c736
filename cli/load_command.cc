#include "cli/load_command.h"

#include <algorithm>
#include <atomic>
#include <csignal>
#include <cstdlib>
#include <ctime>
#include <filesystem>
#include <iostream>
#include <limits>
#include <utility>

#include "absl/strings/str_cat.h"
#include "bench/load/cache_replay.h"
#include "bench/load/child_server.h"
#include "bench/load/direct_target.h"
#include "bench/load/remote_target.h"
#include "cli/load_flags.h"
#include "cli/version.h"
#include "client/client.h"
#include "util/errors.h"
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
    QUIRE_ASSIGN_OR_RETURN(requests_, flags_.Requests());
    return flags_.cache_only ? ReplayCache(flags) : RunLoad(flags);
  }

 private:
  absl::Status ReplayCache(const Flags& flags) {
    ServerFlags server = flags_.server;
    const bool unbounded = server.pages == 0 && server.cache_size == 0;
    if (unbounded) server.pages = std::numeric_limits<int32_t>::max();
    QUIRE_ASSIGN_OR_RETURN(const ModelShape model, server.Model());
    QUIRE_ASSIGN_OR_RETURN(CacheOptions cache, server.Cache(model, *OpenHostDevice()));
    if (!flags.Given("--max-sequence-length")) cache.max_sequence_length = kLongestReplayed;
    flags_.Describe(model, unbounded ? 0 : cache.groups[0].num_pages, setup_);
    QUIRE_ASSIGN_OR_RETURN(const load::Summary summary,
                           load::ReplayCache(requests_, model, std::move(cache)));
    QUIRE_RETURN_IF_ERROR(Report(summary, nullptr));
    return summary.Verdict();
  }

  absl::Status RunLoad(const Flags& flags) {
    std::unique_ptr<load::ChildServer> child;
    QUIRE_ASSIGN_OR_RETURN(const std::unique_ptr<load::Target> target, OpenTarget(child));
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
      const load::Summary summary = runner.Run(requests_, options);
      QUIRE_RETURN_IF_ERROR(Report(summary, nullptr));
      return summary.Verdict();
    }
    const load::Sweep sweep = load::RunSweep(flags_.objective, [&](double rate) {
      load::DrawArrivals(rate, options.seed, requests_);
      return runner.Run(requests_, options);
    });
    QUIRE_RETURN_IF_ERROR(Report(sweep.Shown(), &sweep));
    return sweep.Verdict();
  }

  absl::StatusOr<std::unique_ptr<load::Target>> OpenTarget(
      std::unique_ptr<load::ChildServer>& child) const {
    const ServerFlags& server = flags_.server;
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

  absl::Status Report(const load::Summary& summary, const load::Sweep* sweep) const {
    if (flags_.json_path != "-") {
      std::cout << load::ReportText(setup_, summary, sweep) << std::flush;
    }
    if (flags_.json_path.empty()) return absl::OkStatus();
    return WriteTextFile(flags_.json_path, load::ReportJson(setup_, summary, sweep));
  }

  LoadFlags flags_;
  std::vector<load::Request> requests_;
  load::Setup setup_ = {.commit = kProgramCommit};
};

}  // namespace

std::unique_ptr<Command> MakeLoadCommand() { return std::make_unique<LoadCommand>(); }

}  // namespace quire
