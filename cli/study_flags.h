// The flags that `quire bench` and `quire roofline` share: the backend, the effort and the output.

#pragma once

#include <cstdint>
#include <memory>
#include <ostream>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "bench/harness/result.h"
#include "bench/harness/runner.h"
#include "cli/command.h"
#include "quire/registry.h"

namespace quire {

struct StudyFlags {
  std::string backend = "auto";
  BackendOptions backend_options;
  uint64_t max_shared_bytes = 0;
  std::vector<std::string> without;
  RunOptions run;
  std::string json_path;

  void Declare(Flags& flags);

  // Fails now on a feature that has no such name, or if the JSON could not be written at the end.
  absl::Status Check() const;

  absl::StatusOr<std::unique_ptr<AttentionBackend>> OpenBackend() const;
  BackendOptions Options() const;

  RunInfo Describe(const std::string& opened_backend, const std::string& device) const;

  // Standard output, unless the JSON goes there.
  std::ostream& Text() const;
};

}  // namespace quire
