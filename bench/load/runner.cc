#include "bench/load/runner.h"

#include <algorithm>
#include <atomic>
#include <deque>
#include <iterator>
#include <random>
#include <thread>
#include <utility>

#include "absl/strings/str_format.h"
#include "bench/load/sample_check.h"
#include "kv_cache/cache_options.h"
#include "quire/paged_kv_cache.h"
#include "util/errors.h"
#include "util/progress.h"
#include "util/status_macros.h"

namespace quire::load {
namespace {

std::string RandomSalt() {
  std::random_device entropy;
  return absl::StrFormat("%08x%08x%08x", entropy(), entropy(), entropy());
}

// A row of a long prompt takes milliseconds in float64, which is longer than its step did.
std::vector<RowVerdict> JudgeOnEveryCore(const StandInModel& model,
                                         std::span<const Sample> samples) {
  const SampleChecker checker(model);
  std::vector<RowVerdict> verdicts(samples.size());
  ProgressBar progress("check", std::ssize(samples));
  std::atomic<int64_t> next = 0;
  std::vector<std::jthread> threads(std::max(std::thread::hardware_concurrency(), 1U));
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int64_t index = next++; index < std::ssize(samples); index = next++) {
        verdicts[index] = checker.Judge(samples[index]);
        progress.Update(index);
      }
    });
  }
  threads.clear();
  return verdicts;
}

}  // namespace

absl::Status CheckFits(const Request& request, const ModelShape& model, const TargetInfo& target) {
  if (request.input_tokens == 0) return InvalidArgument("a request has no prompt");
  if (request.length() > target.max_sequence_length) {
    return InvalidArgument("a request has %d tokens, but --max-sequence-length is %d",
                           request.length(), target.max_sequence_length);
  }
  int64_t total = 0;
  for (size_t group = 0; group < model.groups.size(); ++group) {
    const AttentionConfig& config = model.groups[group].config;
    int32_t pages = PagesFor(request.length(), config.page_size);
    if (config.window.left >= 0) {
      pages = std::min<int64_t>(pages, PagesFor<int64_t>(config.window.left, config.page_size) + 1);
    }
    if (pages > target.pages[group]) {
      return InvalidArgument(
          "a request of %d tokens needs %d pages, but the cache has %d; raise --pages or "
          "--cache-size",
          request.length(), pages, target.pages[group]);
    }
    total += pages;
  }
  if (target.page_quota > 0 && total > target.page_quota) {
    return InvalidArgument("a request of %d tokens needs %d pages, but a session may hold %d",
                           request.length(), total, target.page_quota);
  }
  return absl::OkStatus();
}

int64_t CacheBytes(const ModelShape& model, const std::vector<int32_t>& pages_by_group) {
  size_t bytes = 0;
  for (size_t index = 0; index < model.groups.size(); ++index) {
    const ModelGroup& group = model.groups[index];
    bytes += pages_by_group[index] * PageBytes({group.config, group.layers});
  }
  return static_cast<int64_t>(bytes);
}

absl::StatusOr<Runner> Runner::Create(Target& target, int32_t clients, int32_t token_budget,
                                      Clock& clock) {
  Runner runner(target, clock);
  for (int32_t client = 0; client < clients; ++client) {
    QUIRE_ASSIGN_OR_RETURN(runner.connections_.emplace_back(), target.Connect(token_budget));
  }
  return runner;
}

std::vector<Outcome> Runner::SkipWhatCannotFit(std::span<const Request> requests) const {
  std::vector<Outcome> outcomes(requests.size());
  for (size_t index = 0; index < requests.size(); ++index) {
    outcomes[index].reason = CheckFits(requests[index], target_->model().shape(), target_->info());
    if (!outcomes[index].reason.ok()) outcomes[index].fate = Fate::kSkipped;
  }
  return outcomes;
}

void Runner::WarmUp(std::span<const Request> requests, const RunOptions& options) {
  constexpr int32_t kDecodes = 4;
  std::vector<Request> shortened;
  for (Request request : requests.first(std::min<size_t>(options.warmup, requests.size()))) {
    request.input_tokens = std::min(request.input_tokens, options.engine.token_budget);
    request.shared_tokens = std::min(request.shared_tokens, request.input_tokens);
    request.output_tokens = std::min(request.output_tokens, kDecodes);
    shortened.push_back(std::move(request));
  }
  const EngineOptions one_at_a_time = {.concurrency = 1,
                                       .token_budget = options.engine.token_budget,
                                       .patience = 0,
                                       .salt = RandomSalt(),
                                       .interrupted = options.engine.interrupted};
  // What fails here fails again in the run, which reports it.
  for (const std::unique_ptr<Connection>& connection : connections_) {
    std::vector<Outcome> outcomes = SkipWhatCannotFit(shortened);
    RequestPool pool(shortened, outcomes, *clock_, nullptr);
    Engine(target_->model(), *connection, pool, one_at_a_time, options.seed).Run();
    connection->Flush().IgnoreError();
  }
}

void Runner::SettleUnfinished(std::span<Outcome> outcomes) {
  absl::Status lost;
  for (const std::unique_ptr<Connection>& connection : connections_) {
    lost.Update(connection->health());
    lost.Update(connection->Flush());
  }
  for (Outcome& outcome : outcomes) {
    if (lost.ok() || outcome.fate != Fate::kUnfinished) continue;
    outcome.fate = Fate::kFailed;
    outcome.reason = lost;
  }
}

void Runner::Check(std::span<const Request> requests, const std::vector<Sample>& samples,
                   Summary& summary) const {
  const std::vector<RowVerdict> verdicts = JudgeOnEveryCore(target_->model(), samples);
  summary.checked_rows = std::ssize(samples);
  for (size_t index = 0; index < samples.size(); ++index) {
    const Sample& sample = samples[index];
    const RowVerdict& verdict = verdicts[index];
    if (verdict.ok() || summary.wrong_rows.count++ > 0) continue;
    summary.wrong_rows.example =
        absl::StrFormat("request %d, position %d, layer %d, head %d is off by %.3g, above %.3g",
                        sample.request - requests.data() + 1, sample.position, sample.layer,
                        sample.head, verdict.error, verdict.tolerance);
  }
}

Summary Runner::Run(std::span<const Request> requests, RunOptions options) {
  if (options.engine.salt.empty()) options.engine.salt = RandomSalt();
  WarmUp(requests, options);
  const CacheTotals before = target_->Totals().value_or(CacheTotals{});

  std::vector<Outcome> outcomes = SkipWhatCannotFit(requests);
  ProgressBar progress("load", std::ranges::count(outcomes, Fate::kUnfinished, &Outcome::fate));
  progress.Update(0);
  RequestPool pool(requests, outcomes, *clock_, [&](int64_t ended) { progress.Update(ended); });
  std::deque<Engine> engines;
  {
    std::vector<std::jthread> threads;
    const auto clients = static_cast<int32_t>(connections_.size());
    for (int32_t client = 0; client < clients; ++client) {
      EngineOptions share = options.engine;
      share.concurrency = static_cast<int32_t>((int64_t{share.concurrency} + client) / clients);
      Engine& engine = engines.emplace_back(target_->model(), *connections_[client], pool,
                                            std::move(share), options.seed + client);
      threads.emplace_back([&engine] { engine.Run(); });
    }
  }
  progress.Clear();
  SettleUnfinished(outcomes);

  Summary summary = Summarise(requests, outcomes);
  summary.cache_bytes = CacheBytes(target_->model().shape(), target_->info().pages);
  summary.host_cache_bytes = static_cast<int64_t>(target_->info().host_bytes);
  summary.interrupted = options.engine.interrupted != nullptr && *options.engine.interrupted;
  if (options.engine.concurrency > 0) summary.offered_rate = std::nullopt;
  summary.skipped_seconds = pool.skipped_seconds();
  if (const absl::StatusOr<CacheTotals> after = target_->Totals(); after.ok()) {
    summary.peak_pages = after->peak_pages;
    summary.host_cached_tokens = after->host_tokens - before.host_tokens;
  }
  std::vector<Sample> samples;
  for (Engine& engine : engines) {
    summary.steps += engine.steps();
    std::ranges::move(engine.samples(), std::back_inserter(samples));
  }
  if (!samples.empty()) Check(requests, samples, summary);
  return summary;
}

}  // namespace quire::load
