#include "server/metrics.h"

#include <prometheus/counter.h>
#include <prometheus/exposer.h>
#include <prometheus/histogram.h>
#include <prometheus/registry.h>

#include <exception>
#include <initializer_list>
#include <utility>
#include <vector>

#include "absl/strings/str_cat.h"

namespace quire {
namespace {

using prometheus::MetricFamily;
using prometheus::MetricType;

// Reads the cache at each scrape, so that no request pays for keeping gauges current.
class StatsCollector final : public prometheus::Collectable {
 public:
  explicit StatsCollector(std::function<v1::GetStatsResponse()> stats) : stats_(std::move(stats)) {}

  std::vector<MetricFamily> Collect() const override {
    const v1::GetStatsResponse stats = stats_();
    return {
        States("quire_pages", "Pages of the KV cache.",
               {{"in_use", stats.pages_in_use()},
                {"cached", stats.cached_pages()},
                {"free", stats.free_pages()}}),
        States("quire_host_pages", "Pages of the host tier.",
               {{"cached", stats.host_cached_pages()},
                {"other", stats.host_pages() - stats.host_cached_pages()}}),
        Gauge("quire_sessions", "Open sessions.", stats.sessions()),
        Gauge("quire_sequences", "Live sequences.", stats.sequences()),
        Gauge("quire_queued_calls", "Calls waiting for the device.", stats.queued_calls()),
        Counter("quire_admitted_tokens_total", "Tokens of admitted prompts.",
                stats.admitted_tokens()),
        Counter("quire_cached_tokens_total", "Admitted tokens that were in the cache.",
                stats.cached_tokens()),
        Counter("quire_evicted_pages_total", "Cached pages whose room was needed.",
                stats.evicted_pages()),
        Counter("quire_host_tokens_total", "Cached tokens that only the host tier had.",
                stats.host_tokens()),
        Counter("quire_saved_pages_total", "Pages copied to the host tier.", stats.saved_pages()),
        Counter("quire_loaded_pages_total", "Pages copied back from the host tier.",
                stats.loaded_pages()),
        Counter("quire_host_evicted_pages_total", "Pages pushed out of the host tier.",
                stats.host_evicted_pages()),
        Counter("quire_unsaved_pages_total", "Evicted pages that the host tier did not keep.",
                stats.unsaved_pages())};
  }

 private:
  static prometheus::ClientMetric Sample(int64_t value) {
    prometheus::ClientMetric sample;
    sample.gauge.value = sample.counter.value = static_cast<double>(value);
    return sample;
  }
  static MetricFamily States(const char* name, const char* help,
                             std::initializer_list<std::pair<const char*, int64_t>> counts) {
    MetricFamily family = {name, help, MetricType::Gauge, {}};
    for (const auto& [state, count] : counts) {
      family.metric.push_back(Sample(count));
      family.metric.back().label = {{"state", state}};
    }
    return family;
  }
  static MetricFamily Gauge(const char* name, const char* help, int64_t value) {
    return {name, help, MetricType::Gauge, {Sample(value)}};
  }
  static MetricFamily Counter(const char* name, const char* help, int64_t value) {
    return {name, help, MetricType::Counter, {Sample(value)}};
  }

  const std::function<v1::GetStatsResponse()> stats_;
};

double Seconds(Clock::duration time) { return std::chrono::duration<double>(time).count(); }

}  // namespace

struct Metrics::State {
  prometheus::Family<prometheus::Counter>& Counters(const char* name, const char* help) const {
    return prometheus::BuildCounter().Name(name).Help(help).Register(*registry);
  }

  prometheus::Histogram& Times(const char* name, const char* help) const {
    const prometheus::Histogram::BucketBoundaries seconds = {
        1e-5, 3e-5, 1e-4, 3e-4, 1e-3, 3e-3, 0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30};
    return prometheus::BuildHistogram().Name(name).Help(help).Register(*registry).Add({}, seconds);
  }

  std::shared_ptr<StatsCollector> collector;
  std::shared_ptr<prometheus::Registry> registry = std::make_shared<prometheus::Registry>();
  prometheus::Family<prometheus::Counter>& requests =
      Counters("quire_requests_total", "Calls and session requests that have ended.");
  prometheus::Family<prometheus::Counter>& errors =
      Counters("quire_errors_total", "Calls and session requests that failed.");
  prometheus::Counter& step_tokens =
      Counters("quire_step_tokens_total", "Tokens of committed steps.").Add({});
  prometheus::Counter& expired_steps =
      Counters("quire_expired_steps_total", "Steps aborted for their client's silence.").Add({});
  prometheus::Histogram& queue_time = Times("quire_queue_seconds", "Waits for the device.");
  prometheus::Histogram& step_time = Times("quire_step_seconds", "From BeginStep to Commit.");
  std::unique_ptr<prometheus::Exposer> exposer = nullptr;
};

Metrics::Metrics(std::function<v1::GetStatsResponse()> stats)
    : state_(new State{.collector = std::make_shared<StatsCollector>(std::move(stats))}) {}

Metrics::~Metrics() = default;

absl::StatusOr<Address> Metrics::Expose(Address address) {
  if (address.host == "localhost") address.host = "127.0.0.1";
  try {
    state_->exposer = std::make_unique<prometheus::Exposer>(address.ToString());
  } catch (const std::exception&) {
    return absl::UnavailableError(
        absl::StrCat("cannot serve metrics on ", address.ToString(),
                     "; check that the port is free and that the host is an IP address here"));
  }
  state_->exposer->RegisterCollectable(state_->registry);
  state_->exposer->RegisterCollectable(state_->collector);
  address.port = state_->exposer->GetListeningPorts().front();
  return address;
}

void Metrics::StopExposing() { state_->exposer.reset(); }

void Metrics::CountRequest(const std::string& operation, absl::StatusCode code) {
  state_->requests.Add({{"operation", operation}}).Increment();
  if (code == absl::StatusCode::kOk) return;
  state_->errors.Add({{"operation", operation}, {"code", absl::StatusCodeToString(code)}})
      .Increment();
}

void Metrics::ObserveQueueTime(Clock::duration time) { state_->queue_time.Observe(Seconds(time)); }

void Metrics::ObserveStep(Clock::duration time, int64_t tokens) {
  state_->step_time.Observe(Seconds(time));
  state_->step_tokens.Increment(static_cast<double>(tokens));
}

void Metrics::CountExpiredStep() { state_->expired_steps.Increment(); }

}  // namespace quire
