#include "cli/load_flags.h"

#include <algorithm>
#include <array>
#include <filesystem>
#include <iostream>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "quire/dtype.h"
#include "util/errors.h"
#include "util/status_macros.h"
#include "util/text_file.h"

namespace quire {
namespace {

constexpr int32_t kSyntheticConcurrency = 16;
constexpr int64_t kMaxSyntheticRequests = 10'000'000;
constexpr int32_t kMaxClients = 1024;
constexpr int32_t kMaxConcurrency = 1'000'000;
constexpr int32_t kMaxSizes = 64;
constexpr double kLongestIdleSeconds = 2;
constexpr double kSlowest = 1e-6;

std::vector<uint64_t> OrZero(std::vector<uint64_t> sizes) {
  if (sizes.empty()) sizes.push_back(0);
  return sizes;
}

absl::Status AtMost(const char* name, int64_t value, int64_t most) {
  if (value <= most) return absl::OkStatus();
  return InvalidArgument("%s is %d, but may be at most %d", name, value, most);
}

absl::StatusOr<load::TokenRange> ToRange(const char* name, const std::vector<int32_t>& values) {
  if (values.empty() || values.size() > 2 || values.front() > values.back()) {
    return InvalidArgument("%s is %s, but must be one length, or the least and the most", name,
                           absl::StrJoin(values, ","));
  }
  QUIRE_RETURN_IF_ERROR(AtMost(name, values.back(), load::kMaxRequestTokens));
  return load::TokenRange{values.front(), values.back()};
}

}  // namespace

void LoadFlags::Declare(Flags& flags) {
  flags.Text("--trace", "FILE", trace, "CSV or JSON Lines (default: synthetic requests)");
  flags.Texts("--columns", "FIELD=NAME", columns,
              "The trace's names for time, input, output and hash_ids");
  flags.Choice("--time-unit", time_unit, {"s", "ms", "us", "ns"},
               "Of the trace's times, if they are numbers");
  flags.Number("--block-size", block_size, 1,
               "Tokens for each of hash_ids (default: 512, or Qwen-Bailian's 16)");
  flags.Number("--limit", limit, 1, "Run so many requests (default: the whole trace, or 64)");
  flags.Numbers("--input-tokens", input_tokens, 1, "Synthetic prompts' length, or LEAST,MOST");
  flags.Numbers("--output-tokens", output_tokens, 1, "Synthetic outputs' length, or LEAST,MOST");
  flags.Number("--shared-prefix", shared_prefix, 0, "Tokens that all synthetic prompts start with");
  flags.Number("--seed", seed, 0, "For synthetic lengths, Poisson arrivals and checked rows");

  flags.Number("--speed", speed, kSlowest,
               "Arrive at the trace's times, so much faster (default: 1)");
  flags.Number("--rate", rate, kSlowest, "Arrive at random, so many requests a second");
  flags.Number("--concurrency", concurrency, 1,
               "Keep so many requests outstanding (default without a trace: 16)");
  flags.Switch("--sweep", sweep, "Find the highest rate that meets --max-ttft and --max-tpot");
  flags.AtMostOneOf({"--speed", "--rate", "--concurrency", "--sweep"});
  flags.Number("--max-ttft", objective.ttft, 0, "Objective for p99 time to first token, in ms");
  flags.Number("--max-tpot", objective.tpot, 0, "Objective for p99 time per output token, in ms");

  flags.Number("--clients", clients, 1, "Engines, each with its own connection");
  flags.Number("--token-budget", token_budget, 1, "Tokens of one step");
  flags.Number("--max-batch", max_batch, 1, "Sequences that one engine runs at once");
  flags.Number("--step-overhead", step_overhead_ms, 0,
               "Milliseconds that the rest of the model adds to a step");
  flags.Number("--warmup", warmup, 0, "Short requests that each engine runs first, unreported");
  flags.Text("--salt", "TEXT", salt,
             "Find what earlier runs with this salt cached (default: start cold)");
  flags.Choice("--transport", transport, {"inline", "shm", "cuda-ipc", "direct"},
               "How tensors travel; direct needs no server");
  flags.Switch("--check", check, "Compare sampled output rows with float64 attention");
  flags.Switch("--cache-only", cache_only, "Only find the prefix hit rate, one request at a time");
  flags.Text("--json", "FILE", json_path, "Also write JSON; with -, write only that");
  target.Declare(flags);
  server.Declare(flags);
  flags.ByteList("--cache-size", cache_sizes,
                 "As in 8GiB, or a list for a run at each (default: as `quire serve`)");
  flags.AtMostOneOf({"--pages", "--cache-size"});
  flags.ByteList("--host-cache-size", host_cache_sizes,
                 "Of the host tier, or a list, in which 0 is none");
}

absl::Status LoadFlags::CheckSizes(const Flags& flags) const {
  const size_t count = OrZero(cache_sizes).size() * OrZero(host_cache_sizes).size();
  QUIRE_RETURN_IF_ERROR(
      AtMost("the number of runs that the sizes ask for", static_cast<int64_t>(count), kMaxSizes));
  const std::vector<ServerFlags> servers = Servers();
  for (const ServerFlags& each : servers) QUIRE_RETURN_IF_ERROR(each.Check(flags));
  if (sweep && servers.size() > 1) {
    return InvalidArgument("--sweep takes one size of cache, not %d; run it for each",
                           servers.size());
  }
  if (cache_only && cache_sizes.empty() && server.pages == 0) {
    return RefuseGiven(flags, {"--host-cache-size"},
                       "without --cache-size or --pages, since nothing is then evicted");
  }
  const bool sized = !cache_sizes.empty() || !host_cache_sizes.empty();
  if (!sized || flags.Given("--model")) return absl::OkStatus();
  if (cache_only) {
    return InvalidArgument(
        "what a size holds depends on the model; give --model, as in --model llama-3-8b");
  }
  std::cerr << "quire load: without --model, the cache is sized for the toy model `tiny`\n";
  return absl::OkStatus();
}

std::vector<ServerFlags> LoadFlags::Servers() const {
  std::vector<ServerFlags> servers;
  for (const uint64_t size : OrZero(cache_sizes)) {
    for (const uint64_t host_size : OrZero(host_cache_sizes)) {
      ServerFlags& sized = servers.emplace_back(server);
      sized.cache_size = size;
      sized.host_cache_size = host_size;
    }
  }
  return servers;
}

absl::Status LoadFlags::Resolve(const Flags& flags) {
  QUIRE_RETURN_IF_ERROR(target.Check(flags));
  if (trace.empty()) {
    QUIRE_RETURN_IF_ERROR(RefuseGiven(
        flags, {"--speed", "--columns", "--time-unit", "--block-size"}, "without --trace"));
  } else {
    QUIRE_RETURN_IF_ERROR(RefuseGiven(
        flags, {"--input-tokens", "--output-tokens", "--shared-prefix"}, "with --trace"));
  }
  QUIRE_RETURN_IF_ERROR(
      sweep ? RefuseGiven(flags, {"--salt"}, "with --sweep, whose trials start cold")
            : RefuseGiven(flags, {"--max-ttft", "--max-tpot"}, "without --sweep"));
  if (target.target.empty()) {
    QUIRE_RETURN_IF_ERROR(
        RefuseGiven(flags, {"--salt"}, "without --target, since the cache is new"));
  } else {
    QUIRE_RETURN_IF_ERROR(RefuseGiven(
        flags,
        {"--backend", "--device", "--threads", "--model", "--layers", "--tp", "--dtype",
         "--kv-dtype", "--pages", "--cache-size", "--host-cache-size", "--batch-invariant",
         "--page-size", "--max-sequences", "--max-sequence-length", "--max-step-tokens"},
        "with --target, whose server has its own"));
  }
  QUIRE_RETURN_IF_ERROR(CheckSizes(flags));
  if (transport == "direct") {
    QUIRE_RETURN_IF_ERROR(RefuseGiven(flags, {"--target"}, "with --transport direct"));
  }
  if (cache_only) {
    return RefuseGiven(
        flags,
        {"--target", "--transport", "--speed", "--rate", "--concurrency", "--sweep", "--clients",
         "--token-budget", "--max-batch", "--step-overhead", "--warmup", "--check", "--backend",
         "--device", "--threads", "--max-sequences", "--batch-invariant"},
        "with --cache-only");
  }

  QUIRE_RETURN_IF_ERROR(AtMost("--clients", clients, kMaxClients));
  QUIRE_RETURN_IF_ERROR(AtMost("--concurrency", concurrency, kMaxConcurrency));
  if (concurrency > 0 && concurrency < clients) {
    return InvalidArgument(
        "--concurrency is %d, which leaves some of the %d clients idle; raise it", concurrency,
        clients);
  }
  if (speed == 0 && rate == 0 && concurrency == 0 && !sweep) {
    if (trace.empty()) {
      concurrency = std::max(kSyntheticConcurrency, clients);
    } else {
      speed = 1;
    }
  }
  return absl::OkStatus();
}

absl::StatusOr<load::TraceOptions> LoadFlags::TraceOptions() const {
  constexpr std::array<std::string_view, load::kFieldCount> kFields = {"time", "input", "output",
                                                                       "hash_ids"};
  load::TraceOptions options = {
      .time_unit = load::SecondsIn(time_unit), .block_tokens = block_size, .limit = limit};
  for (const std::string& column : columns) {
    const size_t mark = std::min(column.find('='), column.size());
    const auto field =
        static_cast<size_t>(std::ranges::find(kFields, column.substr(0, mark)) - kFields.begin());
    if (field == kFields.size() || mark + 1 >= column.size() || !options.columns[field].empty()) {
      return InvalidArgument(
          "--columns has %s; give each of time=NAME, input=NAME, output=NAME and hash_ids=NAME at "
          "most once",
          Quote(column));
    }
    options.columns[field] = column.substr(mark + 1);
  }
  return options;
}

absl::Status LoadFlags::BlameTrace(const absl::Status& status) const {
  return {status.code(), absl::StrCat(Printable(trace), ": ", status.message())};
}

absl::StatusOr<std::vector<load::Request>> LoadFlags::Requests() const {
  std::vector<load::Request> requests;
  if (trace.empty()) {
    load::SyntheticOptions options = {.shared_prefix = shared_prefix,
                                      .seed = static_cast<uint64_t>(seed)};
    QUIRE_RETURN_IF_ERROR(AtMost("--limit", limit, kMaxSyntheticRequests));
    if (limit > 0) options.requests = limit;
    QUIRE_ASSIGN_OR_RETURN(options.input, ToRange("--input-tokens", input_tokens));
    QUIRE_ASSIGN_OR_RETURN(options.output, ToRange("--output-tokens", output_tokens));
    requests = load::SyntheticRequests(options);
  } else {
    QUIRE_ASSIGN_OR_RETURN(const load::TraceOptions options, TraceOptions());
    QUIRE_ASSIGN_OR_RETURN(std::unique_ptr<TextStream> text, TextStream::Open(trace));
    absl::StatusOr<std::vector<load::Request>> read = load::ReadTrace(std::move(text), options);
    if (!read.ok()) return BlameTrace(read.status());
    requests = *std::move(read);
  }
  if (rate > 0) load::DrawArrivals(rate, seed, requests);
  if (speed > 0) {
    for (load::Request& request : requests) request.arrival /= speed;
  }
  return requests;
}

load::RunOptions LoadFlags::Options() const {
  return {.engine = {.concurrency = concurrency,
                     .token_budget = token_budget,
                     .max_batch = max_batch,
                     .step_overhead = step_overhead_ms / 1e3,
                     // Only a server of the run's own can have nothing else to do meanwhile.
                     .longest_idle =
                         target.target.empty() ? std::optional(kLongestIdleSeconds) : std::nullopt,
                     .check = check,
                     .salt = salt},
          .warmup = warmup,
          .seed = static_cast<uint64_t>(seed)};
}

void LoadFlags::Describe(const ModelShape& model, int64_t pages, load::Setup& setup) const {
  setup.shape = quire::Describe(model);
  setup.from_trace = !trace.empty();
  setup.step_overhead_ms = step_overhead_ms;
  setup.settings.clear();
  const auto add = [&setup]<typename Value>(const char* name, Value value) {
    if constexpr (std::is_same_v<Value, int32_t>) {
      setup.settings.emplace_back(name, int64_t{value});
    } else {
      setup.settings.emplace_back(name, std::move(value));
    }
  };
  if (trace.empty()) {
    add("input_tokens", absl::StrJoin(input_tokens, ","));
    add("output_tokens", absl::StrJoin(output_tokens, ","));
    add("shared_prefix", shared_prefix);
  } else {
    add("trace", std::filesystem::path(trace).filename().string());
    if (!columns.empty()) add("columns", absl::StrJoin(columns, ","));
    if (!time_unit.empty()) add("time_unit", time_unit);
    if (block_size > 0) add("block_size", block_size);
  }
  if (limit > 0) add("limit", limit);
  if (seed > 0) add("seed", seed);
  const AttentionConfig& config = model.groups[0].config;
  add("model", model.name);
  add("layers", model.num_layers());
  if (server.tensor_parallel > 1) add("tp", server.tensor_parallel);
  add("dtype", std::string(DTypeName(config.query_type)));
  add("kv_dtype", std::string(DTypeName(config.kv_type)));
  add("page_size", config.page_size);
  if (pages > 0) add("pages", pages);
  if (cache_only) return add("cache_only", true);

  if (config.batch_invariant) add("batch_invariant", true);
  if (speed > 0) add("speed", speed);
  if (rate > 0) add("rate", rate);
  if (concurrency > 0) add("concurrency", concurrency);
  if (sweep) add("sweep", true);
  add("transport", transport);
  add("clients", clients);
  add("token_budget", token_budget);
  add("max_batch", max_batch);
  add("step_overhead", step_overhead_ms);
  add("warmup", warmup);
  if (!salt.empty()) add("salt", salt);
  add("check", check);
}

}  // namespace quire
