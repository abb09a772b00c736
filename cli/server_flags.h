// The flags that more than one command takes: those that shape a server, and those that reach one.

#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "cli/command.h"
#include "model/model_shape.h"
#include "quire/backend.h"
#include "quire/kv_cache_types.h"

namespace quire {

struct ClientOptions;

// The backend, the model and the cache. `quire load` passes them on to the server that it starts.
struct ServerFlags {
  std::string backend = "auto";
  int32_t device = 0;
  int32_t threads = 0;
  std::string model = "tiny";
  int32_t layers = 0;
  int32_t tensor_parallel = 1;
  std::string dtype = "bf16";
  std::string kv_dtype;
  int32_t pages = 0;        // Of each layer group. 0 if not given.
  uint64_t cache_size = 0;  // 0 if not given.
  uint64_t host_cache_size = 0;
  int32_t page_size = 16;
  bool batch_invariant = false;
  int32_t max_sequences = CacheOptions{}.max_sequences;
  int32_t max_sequence_length = CacheOptions{}.max_sequence_length;
  int32_t max_step_tokens = CacheOptions{}.max_step_tokens;

  void Declare(Flags& flags);

  // After the parse: refuses a value that would pass for a flag that was not given.
  absl::Status Check(const Flags& flags) const;

  // The arguments that give `quire serve` these values.
  std::vector<std::string> ToArguments() const;

  absl::StatusOr<ModelShape> Model() const;
  absl::StatusOr<std::unique_ptr<AttentionBackend>> Backend() const;

  // The cache for `shape`. With neither --pages nor --cache-size, it takes half of a GPU's free
  // memory, or on the host a quarter of it and at most 2 GiB.
  absl::StatusOr<CacheOptions> Cache(const ModelShape& shape, const Device& on) const;
};

// --target, --token-file, --tls-ca, --tls-cert and --tls-key.
struct TargetFlags {
  std::string target;  // Empty if not given.
  std::string token_file;
  std::string ca_file;
  std::string certificate_file;
  std::string key_file;

  void Declare(Flags& flags);

  // After the parse: refuses credentials without a target.
  absl::Status Check(const Flags& flags) const;

  // Reads the files. The result is for Client::Connect (client/client.h).
  absl::StatusOr<ClientOptions> Options() const;
};

// Refuses any of `names` that was given. `why` is as in "without --trace".
absl::Status RefuseGiven(const Flags& flags, std::initializer_list<const char*> names,
                         const char* why);

// The text of a certificate or key, or none if `path` is empty.
absl::StatusOr<std::string> ReadPemFile(const std::string& path);

}  // namespace quire
