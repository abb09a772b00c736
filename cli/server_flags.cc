#include "cli/server_flags.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_join.h"
#include "client/client.h"
#include "quire/dtype.h"
#include "quire/paged_kv_cache.h"
#include "quire/registry.h"
#include "server/service_options.h"
#include "server/tokens.h"
#include "util/errors.h"
#include "util/printable.h"
#include "util/status_macros.h"
#include "util/text_file.h"

namespace quire {
namespace {

constexpr size_t kMaxHostCacheBytes = size_t{2} << 30;
constexpr size_t kMaxPemBytes = 4 << 20;

absl::StatusOr<DType> ParseDTypeFlag(const char* flag, const std::string& name) {
  absl::StatusOr<DType> type = ParseDType(name);
  if (type.ok()) return type;
  return InvalidArgument("%s: %s", flag, type.status().message());
}

}  // namespace

void ServerFlags::Declare(Flags& flags) {
  flags.Text("--backend", "NAME", backend, "auto, or a backend that `quire info` lists");
  flags.Number("--device", device, 0, "Which GPU");
  flags.Number("--threads", threads, 1, "Host threads (default: one for each core)");
  flags.Text("--model", "NAME|FILE", model,
             absl::StrCat("A Hugging Face config.json, or ", absl::StrJoin(ModelPresets(), ", ")));
  flags.Number("--layers", layers, 1, "Keep only the model's first layers");
  flags.Number("--tp", tensor_parallel, 1, "Keep one of this many ranks' share of the heads");
  flags.Text("--dtype", "T", dtype, "Of Q, K, V and the output: fp16, bf16 or fp32");
  flags.Text("--kv-dtype", "T", kv_dtype, "Of the cache, which may also be fp8 (default: --dtype)");
  flags.Number("--pages", pages, 1, "Pages of each layer group");
  flags.Bytes("--cache-size", cache_size,
              "As in 8GiB (default: half of a GPU's free memory; on a CPU up to 2GiB)");
  flags.AtMostOneOf({"--pages", "--cache-size"});
  flags.Bytes("--host-cache-size", host_cache_size,
              "Pinned host memory that keeps the prefixes which the device evicts");
  flags.Number("--page-size", page_size, 1, "Tokens of a page");
  flags.Switch("--batch-invariant", batch_invariant,
               "Give a row the same bits in any batch and at any page size, at a cost in speed");
  flags.Number("--max-sequences", max_sequences, 1, "Sequences of all sessions together");
  flags.Number("--max-sequence-length", max_sequence_length, 1, "Tokens of a sequence");
  flags.Number("--max-step-tokens", max_step_tokens, 1, "Tokens of a step");
}

absl::Status ServerFlags::Check(const Flags& flags) const {
  if (flags.Given("--cache-size") && cache_size == 0) {
    return InvalidArgument("--cache-size is 0; give a size such as 8GiB");
  }
  return absl::OkStatus();
}

std::vector<std::string> ServerFlags::ToArguments() const {
  std::vector<std::string> arguments = {"--backend=" + backend, "--model=" + model,
                                        "--dtype=" + dtype};
  if (!kv_dtype.empty()) arguments.push_back("--kv-dtype=" + kv_dtype);
  if (batch_invariant) arguments.emplace_back("--batch-invariant");
  const auto add = [&](const char* flag, auto value) {
    if (value != 0) arguments.push_back(absl::StrCat(flag, "=", value));
  };
  add("--device", device);
  add("--threads", threads);
  add("--layers", layers);
  add("--tp", tensor_parallel);
  add("--pages", pages);
  add("--cache-size", cache_size);
  add("--host-cache-size", host_cache_size);
  add("--page-size", page_size);
  add("--max-sequences", max_sequences);
  add("--max-sequence-length", max_sequence_length);
  add("--max-step-tokens", max_step_tokens);
  return arguments;
}

absl::StatusOr<ModelShape> ServerFlags::Model() const {
  ModelOptions options = {
      .layers = layers, .tensor_parallel = tensor_parallel, .page_size = page_size};
  QUIRE_ASSIGN_OR_RETURN(options.query_type, ParseDTypeFlag("--dtype", dtype));
  if (options.query_type == DType::kFloat8E4M3) {
    return InvalidArgument("--dtype is fp8, which only the cache can be; give it as --kv-dtype");
  }
  if (!kv_dtype.empty()) {
    QUIRE_ASSIGN_OR_RETURN(options.kv_type, ParseDTypeFlag("--kv-dtype", kv_dtype));
  }
  QUIRE_ASSIGN_OR_RETURN(ModelShape shape, LoadModel(model, options));
  for (ModelGroup& group : shape.groups) group.config.batch_invariant = batch_invariant;
  return shape;
}

absl::StatusOr<std::unique_ptr<AttentionBackend>> ServerFlags::Backend() const {
  return CreateBackend(backend, {.device = device, .threads = threads});
}

absl::StatusOr<CacheOptions> ServerFlags::Cache(const ModelShape& shape, const Device& on) const {
  CacheOptions options = CacheFor(shape, pages,
                                  {.max_sequences = max_sequences,
                                   .max_sequence_length = max_sequence_length,
                                   .max_step_tokens = max_step_tokens,
                                   .host_bytes = host_cache_size});
  if (pages > 0) return options;
  size_t bytes = cache_size;
  if (bytes == 0) {
    QUIRE_ASSIGN_OR_RETURN(const size_t free_bytes, on.FreeBytes());
    const bool on_host = on.info().kind == DeviceKind::kHost;
    bytes = on_host ? std::min(free_bytes / 4, kMaxHostCacheBytes) : free_bytes / 2;
  }
  QUIRE_RETURN_IF_ERROR(FitPages(bytes, options));
  return options;
}

void TargetFlags::Declare(Flags& flags) {
  flags.Text("--target", "HOST:PORT", target, "Use the `quire serve` that listens there");
  flags.Text("--token-file", "FILE", token_file, "Holds the bearer token for --target");
  flags.Text("--tls-ca", "FILE", ca_file, "Reach --target over TLS, trusting this authority");
  flags.Text("--tls-cert", "FILE", certificate_file, "This client's certificate, for mutual TLS");
  flags.Text("--tls-key", "FILE", key_file, "Its private key");
}

absl::Status TargetFlags::Check(const Flags& flags) const {
  if (!target.empty()) return absl::OkStatus();
  return RefuseGiven(flags, {"--token-file", "--tls-ca", "--tls-cert", "--tls-key"},
                     "without --target");
}

absl::StatusOr<ClientOptions> TargetFlags::Options() const {
  ClientOptions options = {.target = target};
  if (!token_file.empty()) {
    QUIRE_ASSIGN_OR_RETURN(const std::vector<Credential> credentials, ReadTokenFile(token_file));
    if (credentials.size() > 1) {
      return InvalidArgument("%s has %d tokens; give a client a file with its own alone",
                             Printable(token_file), credentials.size());
    }
    options.token = credentials.front().token;
  }
  QUIRE_ASSIGN_OR_RETURN(options.ca, ReadPemFile(ca_file));
  QUIRE_ASSIGN_OR_RETURN(options.certificate, ReadPemFile(certificate_file));
  QUIRE_ASSIGN_OR_RETURN(options.key, ReadPemFile(key_file));
  return options;
}

absl::Status RefuseGiven(const Flags& flags, std::initializer_list<const char*> names,
                         const char* why) {
  for (const char* name : names) {
    if (flags.Given(name)) return InvalidArgument("%s has no effect %s; leave it out", name, why);
  }
  return absl::OkStatus();
}

absl::StatusOr<std::string> ReadPemFile(const std::string& path) {
  if (path.empty()) return std::string();
  QUIRE_ASSIGN_OR_RETURN(std::string text, ReadTextFile(path, kMaxPemBytes));
  // An empty file must not pass for a flag that was not given, which would turn TLS off.
  if (text.find("-----BEGIN ") == std::string::npos) {
    return InvalidArgument("%s has no \"-----BEGIN\" line; convert it to PEM", Printable(path));
  }
  return text;
}

}  // namespace quire
