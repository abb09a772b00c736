// Times the host tier on the GPU, or at a token size on the CPU, and prints the figures as JSON.
//
//   tier_bench

#include <algorithm>
#include <array>
#include <chrono>
#include <cmath>
#include <memory>
#include <nlohmann/json.hpp>
#include <numeric>
#include <string>
#include <utility>
#include <vector>

#include "absl/functional/function_ref.h"
#include "absl/strings/str_format.h"
#include "bench/table.h"
#include "quire/paged_kv_cache.h"
#include "quire/registry.h"
#include "util/status_macros.h"

namespace quire {
namespace {

using Json = nlohmann::ordered_json;
using Tokens = std::vector<TokenId>;

// Llama 3 8B.
constexpr AttentionConfig kShape = {
    .query_heads = 32, .kv_heads = 8, .key_dim = 128, .value_dim = 128};
constexpr int32_t kRounds = 7;

struct Sizes {
  int32_t layers = 32;
  int32_t prefix = 8192;  // Tokens that come back from the host.
  int32_t sequences = 32;
  int32_t context = 2048;
  int32_t steps = 32;    // Of a round.
  int32_t prompt = 512;  // New tokens beside each step of the second workload.
};

constexpr Sizes kCpuSizes = {
    .layers = 2, .prefix = 256, .sequences = 4, .context = 64, .steps = 8, .prompt = 32};

absl::StatusOr<double> Seconds(absl::FunctionRef<absl::Status()> work) {
  const auto start = std::chrono::steady_clock::now();
  QUIRE_RETURN_IF_ERROR(work());
  return std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
}

double Median(std::vector<double> values) {
  std::ranges::sort(values);
  return values[values.size() / 2];
}

double Rounded(double value) { return std::round(value * 1000) / 1000; }

// A cache, and a model of zeros that steps through it.
class Engine {
 public:
  static absl::StatusOr<Engine> Create(AttentionBackend& backend, const Sizes& sizes,
                                       int32_t page_size, int32_t tokens, int32_t host_tokens) {
    LayerGroup group = {kShape, Tokens(sizes.layers), tokens / page_size};
    group.config.page_size = page_size;
    std::iota(group.layers.begin(), group.layers.end(), 0);
    Engine engine(backend.device());
    engine.page_bytes_ = PageBytes(group);
    const size_t bytes = sizeof(uint16_t) * sizes.prefix * kShape.query_heads * kShape.key_dim;
    QUIRE_ASSIGN_OR_RETURN(engine.stream_, engine.device_.CreateStream());
    QUIRE_ASSIGN_OR_RETURN(engine.zeros_, engine.device_.Allocate(bytes));
    QUIRE_ASSIGN_OR_RETURN(engine.output_, engine.device_.Allocate(bytes));
    QUIRE_RETURN_IF_ERROR(engine.device_.Fill(engine.zeros_.get(), 0, bytes, engine.stream()));
    QUIRE_ASSIGN_OR_RETURN(
        engine.cache_,
        PagedKvCache::Create(backend, {.groups = {group},
                                       .max_sequences = sizes.sequences + 1,
                                       .share_prefixes = true,
                                       .host_bytes = host_tokens / page_size * PageBytes(group)}));
    return engine;
  }

  PagedKvCache& cache() { return *cache_; }
  size_t page_bytes() const { return page_bytes_; }
  Stream stream() const { return stream_->get(); }

  Tokens NewPrompt(int32_t length) { return Tokens(length, ++prompts_); }

  // Waits before the Commit, as an engine does to sample.
  absl::Status Step(absl::Span<const StepEntry> entries) {
    const auto rows = [&](int32_t heads) {
      return DenseRows<const void>(zeros_.get(), heads, kShape.key_dim);
    };
    const AttendArgs args = {
        .query = rows(kShape.query_heads),
        .output = DenseRows<void>(output_.get(), kShape.query_heads, kShape.value_dim),
        .append = {.keys = rows(kShape.kv_heads), .values = rows(kShape.kv_heads)}};
    QUIRE_ASSIGN_OR_RETURN(const StepId step, cache_->BeginStep(entries, stream()));
    for (int32_t layer = 0; layer < cache_->num_layers(); ++layer) {
      QUIRE_RETURN_IF_ERROR(cache_->Attend(step, layer, args, stream()));
    }
    QUIRE_RETURN_IF_ERROR(device_.Synchronize(stream()));
    return cache_->Commit(step);
  }

  // Computes what is not cached of `prompt`, in one step with `others`.
  absl::StatusOr<SequenceId> Prefill(const Tokens& prompt, std::vector<StepEntry> others = {}) {
    QUIRE_ASSIGN_OR_RETURN(const Admission admitted, cache_->Admit(prompt));
    others.push_back({admitted.sequence, absl::MakeSpan(prompt).subspan(admitted.cached_tokens)});
    QUIRE_RETURN_IF_ERROR(Step(others));
    return admitted.sequence;
  }

  absl::Status Serve(const Tokens& prompt, std::vector<StepEntry> others = {}) {
    QUIRE_ASSIGN_OR_RETURN(const SequenceId sequence, Prefill(prompt, std::move(others)));
    return cache_->Free(sequence);
  }

 private:
  explicit Engine(Device& device) : device_(device) {}

  Device& device_;
  std::unique_ptr<OwnedStream> stream_;
  Buffer zeros_;
  Buffer output_;
  std::unique_ptr<PagedKvCache> cache_;
  size_t page_bytes_ = 0;
  TokenId prompts_ = 0;
};

// Two prompts take turns on a device that holds one, so that each is found whole on the host.
absl::Status AddPageIn(AttentionBackend& backend, const Sizes& sizes, int32_t page_size,
                       Json& rows) {
  QUIRE_ASSIGN_OR_RETURN(Engine engine,
                         Engine::Create(backend, sizes, page_size, sizes.prefix, 2 * sizes.prefix));
  const int32_t length = sizes.prefix - page_size + 1;
  const std::array prompts = {engine.NewPrompt(length), engine.NewPrompt(length)};
  for (const Tokens& prompt : prompts) {
    QUIRE_RETURN_IF_ERROR(engine.Serve(prompt));
    QUIRE_RETURN_IF_ERROR(engine.cache().Synchronize());
  }
  Device& device = backend.device();
  const int32_t pages = length / page_size;
  const size_t bytes = pages * engine.page_bytes();
  QUIRE_ASSIGN_OR_RETURN(const Buffer pinned, device.AllocatePinned(bytes));
  QUIRE_ASSIGN_OR_RETURN(const Buffer target, device.Allocate(bytes));
  std::fill_n(pinned.get(), bytes, std::byte{});
  const auto copy = [&] {
    QUIRE_RETURN_IF_ERROR(device.Copy(target.get(), pinned.get(), bytes, engine.stream()));
    return device.Synchronize(engine.stream());
  };
  std::vector<double> hits(kRounds);
  std::vector<double> copies(kRounds);
  for (int32_t round = 0; round < kRounds; ++round) {
    QUIRE_ASSIGN_OR_RETURN(hits[round], Seconds([&] { return engine.Serve(prompts[round % 2]); }));
    QUIRE_ASSIGN_OR_RETURN(copies[round], Seconds(copy));
  }
  if (engine.cache().Stats().loaded_pages != int64_t{kRounds} * pages) {
    return absl::InternalError("some pages did not come from the host");
  }
  const double gigabytes = static_cast<double>(bytes) / 1e9;
  rows.push_back({absl::StrFormat("Host hit, pages of %d, against a pinned copy (GB/s)", page_size),
                  Rounded(gigabytes / Median(hits)), Rounded(gigabytes / Median(copies)),
                  Rounded(Median(copies) / Median(hits))});
  return absl::OkStatus();
}

// A decoding batch on a full device, where every new page evicts a cached one.
class Decoder {
 public:
  static absl::StatusOr<Decoder> Create(AttentionBackend& backend, const Sizes& sizes, bool tier) {
    const int32_t spare = 2 * kRounds * sizes.steps * sizes.sequences + sizes.prefix;
    QUIRE_ASSIGN_OR_RETURN(Engine engine, Engine::Create(backend, sizes, kShape.page_size,
                                                         sizes.sequences * sizes.context + spare,
                                                         tier ? sizes.prefix : 0));
    Decoder decoder(std::move(engine), sizes);
    QUIRE_RETURN_IF_ERROR(decoder.Fill());
    return decoder;
  }

  CacheStats Stats() { return engine_.cache().Stats(); }

  // Milliseconds a step.
  absl::StatusOr<double> Round(bool with_prompts) {
    const auto steps = [&] {
      for (int32_t step = 0; step < sizes_.steps; ++step) {
        QUIRE_RETURN_IF_ERROR(with_prompts ? engine_.Serve(engine_.NewPrompt(sizes_.prompt), batch_)
                                           : engine_.Step(batch_));
      }
      return engine_.cache().Synchronize();
    };
    QUIRE_ASSIGN_OR_RETURN(const double seconds, Seconds(steps));
    return seconds * 1e3 / sizes_.steps;
  }

 private:
  Decoder(Engine engine, const Sizes& sizes) : engine_(std::move(engine)), sizes_(sizes) {}

  absl::Status Fill() {
    static constexpr TokenId kNext = 0;
    for (int32_t index = 0; index < sizes_.sequences; ++index) {
      const Tokens prompt = engine_.NewPrompt(sizes_.context - index % kShape.page_size);
      QUIRE_ASSIGN_OR_RETURN(const SequenceId sequence, engine_.Prefill(prompt));
      batch_.push_back({sequence, {&kNext, 1}});
    }
    while (Stats().pages.free > 0) {
      QUIRE_RETURN_IF_ERROR(engine_.Serve(engine_.NewPrompt(sizes_.prompt)));
      QUIRE_RETURN_IF_ERROR(engine_.cache().Synchronize());
    }
    return absl::OkStatus();
  }

  Engine engine_;
  Sizes sizes_;
  std::vector<StepEntry> batch_;
};

absl::Status AddDecode(AttentionBackend& backend, const Sizes& sizes, Json& rows) {
  QUIRE_ASSIGN_OR_RETURN(Decoder tiered, Decoder::Create(backend, sizes, /*tier=*/true));
  QUIRE_ASSIGN_OR_RETURN(Decoder plain, Decoder::Create(backend, sizes, /*tier=*/false));
  for (const bool with_prompts : {false, true}) {
    const CacheStats before = tiered.Stats();
    std::vector<double> with(kRounds);
    std::vector<double> without(kRounds);
    std::vector<double> ratios;
    for (int32_t round = 0; round < kRounds; ++round) {
      QUIRE_ASSIGN_OR_RETURN(with[round], tiered.Round(with_prompts));
      QUIRE_ASSIGN_OR_RETURN(without[round], plain.Round(with_prompts));
      ratios.push_back(with[round] / without[round]);
    }
    const CacheStats after = tiered.Stats();
    const int64_t evicted = after.evicted_pages - before.evicted_pages;
    rows.push_back({absl::StrFormat(
                        "Decode step%s, against no tier (ms); the tier kept %d of %d evicted pages",
                        with_prompts ? " with a prompt" : "",
                        evicted - (after.unsaved_pages - before.unsaved_pages), evicted),
                    Rounded(Median(with)), Rounded(Median(without)), Rounded(Median(ratios))});
  }
  return absl::OkStatus();
}

absl::StatusOr<ResultTable> Run() {
  QUIRE_ASSIGN_OR_RETURN(const std::unique_ptr<AttentionBackend> backend, CreateBackend("auto"));
  const DeviceInfo& device = backend->device().info();
  const Sizes sizes = device.kind == DeviceKind::kHost ? kCpuSizes : Sizes();
  Json rows = Json::array();
  for (const int32_t page_size : {16, 64}) {
    QUIRE_RETURN_IF_ERROR(AddPageIn(*backend, sizes, page_size, rows));
  }
  QUIRE_RETURN_IF_ERROR(AddDecode(*backend, sizes, rows));
  const std::string method = absl::StrFormat(
      "%d layers of Llama 3 8B in bf16; medians of %d rounds that alternate with the baseline. A "
      "host hit runs from Admit to Commit of a prompt of about %d tokens, whose last token is "
      "computed and whose other pages come from the host; the baseline is one copy of as many "
      "bytes. Decode has %d sequences of %d tokens or more on a full device, alone or beside a new "
      "prompt of %d tokens in every step, and waits for the device before each Commit.",
      sizes.layers, kRounds, sizes.prefix, sizes.sequences, sizes.context, sizes.prompt);
  return ResultTable{.title = "The host tier",
                     .device = device.name,
                     .command = "build/bench/bin/tier_bench",
                     .method = method,
                     .columns = {"Measurement", "Tier", "Baseline", "Ratio"},
                     .rows = rows};
}

}  // namespace
}  // namespace quire

int main() { return quire::PrintTable("tier_bench", quire::Run()); }
