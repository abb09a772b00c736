// Times the host's work in the cache manager, and prints the figures as JSON.
//
//   cache_bench [TRACE]

#include <sys/resource.h>

#include <algorithm>
#include <cmath>
#include <memory>
#include <nlohmann/json.hpp>
#include <random>
#include <string>
#include <utility>
#include <vector>

#include "absl/strings/str_format.h"
#include "bench/load/cache_replay.h"
#include "bench/load/clock.h"
#include "bench/load/trace.h"
#include "bench/table.h"
#include "quire/paged_kv_cache.h"
#include "util/status_macros.h"

namespace quire {
namespace {

using Json = nlohmann::ordered_json;

constexpr int32_t kPageSize = 16;
constexpr int32_t kContext = 12 * 1024;
constexpr int32_t kRounds = 15;
constexpr int32_t kStepsPerRound = 4 * kPageSize;
constexpr int32_t kReplayPages = 200'000;

// Runs no attention, so that what is timed is the cache's own work, its uploads included.
class IdleBackend final : public AttentionBackend {
 public:
  explicit IdleBackend(Device& device) : device_(device) {}

  std::string_view name() const override { return "idle"; }
  Device& device() const override { return device_; }
  absl::Status Supports(const AttentionConfig&) const override { return absl::OkStatus(); }
  absl::StatusOr<size_t> WorkspaceBytes(const AttentionConfig&, const BatchLimits&) const override {
    return 0;
  }
  absl::StatusOr<std::unique_ptr<Plan>> Prepare(const AttentionConfig&, const BatchLimits&,
                                                Workspace, Stream) override {
    return std::make_unique<IdlePlan>();
  }
  absl::Status WriteKv(const WriteKvArgs&, Stream) override { return absl::OkStatus(); }
  absl::Status CopyPages(const CopyPagesArgs&, Stream) override { return absl::OkStatus(); }
  absl::Status Merge(const MergeArgs&, Stream) override { return absl::OkStatus(); }

 private:
  class IdlePlan final : public Plan {
   public:
    absl::Status Schedule(const Batch&, Stream) override { return absl::OkStatus(); }
    absl::Status Attend(const AttendArgs&, Stream) override { return absl::OkStatus(); }
    std::string Describe() const override { return "nothing"; }
  };

  Device& device_;
};

absl::Status RunStep(PagedKvCache& cache, absl::Span<const StepEntry> entries, Stream stream) {
  static constexpr float kUnread = 0;
  QUIRE_ASSIGN_OR_RETURN(const StepId step, cache.BeginStep(entries, stream));
  QUIRE_RETURN_IF_ERROR(cache.Attend(step, 0, {.append = {.keys = {&kUnread}}}, stream));
  return cache.Commit(step);
}

// Microseconds for one decode step. Every round has its share of the steps that fill a page.
absl::StatusOr<double> TimeDecode(Device& device, int32_t sequences) {
  constexpr int32_t kLongest = kContext + kPageSize + kRounds * kStepsPerRound;
  const AttentionConfig smallest = {
      .query_heads = 1, .kv_heads = 1, .key_dim = 1, .value_dim = 1, .page_size = kPageSize};
  IdleBackend backend(device);
  QUIRE_ASSIGN_OR_RETURN(const std::unique_ptr<OwnedStream> stream, device.CreateStream());
  QUIRE_ASSIGN_OR_RETURN(
      const std::unique_ptr<PagedKvCache> cache,
      PagedKvCache::Create(backend, {.groups = {{smallest, {0}, sequences * kLongest / kPageSize}},
                                     .max_sequences = sequences,
                                     .share_prefixes = true}));
  std::mt19937 random(0);
  std::vector<TokenId> newest(sequences);
  std::vector<StepEntry> entries;
  for (int32_t index = 0; index < sequences; ++index) {
    const std::vector<TokenId> prompt(kContext + random() % kPageSize, index);
    QUIRE_ASSIGN_OR_RETURN(const Admission admitted, cache->Admit(prompt));
    QUIRE_RETURN_IF_ERROR(RunStep(*cache, {{admitted.sequence, prompt}}, stream->get()));
    entries.push_back({admitted.sequence, {&newest[index], 1}});
  }

  const load::Clock clock;
  std::vector<double> rounds;
  for (int32_t round = 0; round < kRounds; ++round) {
    const double start = clock.Now();
    for (int32_t step = 0; step < kStepsPerRound; ++step) {
      std::ranges::fill(newest, step);
      QUIRE_RETURN_IF_ERROR(RunStep(*cache, entries, stream->get()));
    }
    QUIRE_RETURN_IF_ERROR(device.Synchronize(stream->get()));
    rounds.push_back((clock.Now() - start) * 1e6 / kStepsPerRound);
  }
  std::ranges::sort(rounds);
  return rounds[kRounds / 2];
}

absl::Status AddReplay(const std::string& path, Json& rows) {
  const load::Clock clock;
  const double start = clock.Now();
  QUIRE_ASSIGN_OR_RETURN(std::unique_ptr<TextStream> text, TextStream::Open(path));
  QUIRE_ASSIGN_OR_RETURN(const std::vector<load::Request> requests,
                         load::ReadTrace(std::move(text)));
  QUIRE_ASSIGN_OR_RETURN(const ModelShape model, LoadModel("tiny", {.page_size = kPageSize}));
  const ModelGroup& group = model.groups[0];
  QUIRE_ASSIGN_OR_RETURN(
      load::CacheReplay cache,
      load::CacheReplay::Create(
          model, {.groups = {{group.config, group.layers, kReplayPages}}, .share_prefixes = true}));
  for (const load::Request& request : requests) QUIRE_RETURN_IF_ERROR(cache.Add(request));
  const load::Summary summary = cache.Summarise();
  rusage usage = {};
  getrusage(RUSAGE_SELF, &usage);
  const std::string replay = absl::StrFormat("Replay of %d requests", summary.succeeded);
  rows.push_back({replay + ": time", std::round((clock.Now() - start) * 100) / 100, "s"});
  rows.push_back({replay + ": peak memory", usage.ru_maxrss / 1024, "MiB"});
  rows.push_back({replay + ": input", summary.input_tokens, "tokens"});
  rows.push_back({replay + ": cached", summary.cached_tokens, "tokens"});
  return absl::OkStatus();
}

absl::StatusOr<ResultTable> Run(const std::vector<std::string>& traces) {
  Json rows = Json::array();
  // First, while the process's peak memory is the replay's.
  for (const std::string& trace : traces) QUIRE_RETURN_IF_ERROR(AddReplay(trace, rows));

  std::vector<std::unique_ptr<Device>> devices;
  devices.push_back(OpenHostDevice());
  if (auto gpu = OpenCudaDevice(0); gpu.ok()) devices.push_back(*std::move(gpu));
  std::string names;
  for (const std::unique_ptr<Device>& device : devices) {
    names += (names.empty() ? "" : " with ") + device->info().name;
    for (const int32_t sequences : {26, 256, 2560}) {
      QUIRE_ASSIGN_OR_RETURN(const double microseconds, TimeDecode(*device, sequences));
      rows.push_back({absl::StrFormat("Decode step of %d sequences, tables on the %s", sequences,
                                      device->info().kind == DeviceKind::kHost ? "host" : "GPU"),
                      std::round(microseconds * 10) / 10, "us"});
    }
  }
  const std::string method = absl::StrFormat(
      "A decode step is BeginStep, one Attend and Commit on sequences of %d tokens, over a backend "
      "that runs no attention: the median of %d rounds, each the mean of %d steps and ending when "
      "the device is idle. The replay is that of `quire load --cache-only --pages %d`, reading the "
      "trace included. Pages hold %d tokens.",
      kContext, kRounds, kStepsPerRound, kReplayPages, kPageSize);
  return ResultTable{.title = "The cache manager",
                     .device = names,
                     .command = "build/bench/bin/cache_bench mooncake_conversation.jsonl",
                     .method = method,
                     .columns = {"Measurement", "Value", "Unit"},
                     .rows = rows};
}

}  // namespace
}  // namespace quire

int main(int argc, char** argv) {
  return quire::PrintTable("cache_bench", quire::Run({argv + 1, argv + argc}));
}
