#include "cli/study_flags.h"

#include <iostream>

#include "cli/version.h"
#include "util/text_file.h"

namespace quire {

void StudyFlags::Declare(Flags& flags) {
  flags.Switch("--check", run.check, "Compare 64 rows of each case with float64");
  flags.Switch("--quick", run.quick, "Fewer and shorter rounds, and on a CPU smaller cases");
  flags.Text("--json", "FILE", json_path, "Write the results as JSON; - is standard output");
  flags.Text("--backend", "NAME", backend, "auto, or a backend that `quire info` lists");
  flags.Number("--device", backend_options.device, 0, "Which GPU");
  flags.Number("--threads", backend_options.threads, 1,
               "Host threads (default: one for each core)");
  flags.Number("--kv-splits", backend_options.kv_splits, 1,
               "Cut each sequence's keys into this many parts (default: the backend's choice)");
  flags.Switch("--force-sm80", backend_options.force_sm80, "Use the sm_80 kernels on a newer GPU");
  flags.Bytes("--max-shared-bytes", max_shared_bytes, "Limit a block's shared memory, as in 99KiB");
  flags.Number("--kv-limit", run.kv_limit, 1,
               "Prepare for this many keys, as an engine does, and run at each case's lengths");
}

absl::Status StudyFlags::CheckOutput() const {
  return json_path.empty() ? absl::OkStatus() : CheckWritable(json_path);
}

absl::StatusOr<std::unique_ptr<AttentionBackend>> StudyFlags::OpenBackend() const {
  return CreateBackend(backend, Options());
}

BackendOptions StudyFlags::Options() const {
  BackendOptions options = backend_options;
  options.max_shared_bytes = max_shared_bytes;
  return options;
}

RunInfo StudyFlags::Describe(const std::string& opened_backend, const std::string& device) const {
  return {.device = device,
          .backend = opened_backend,
          .commit = kProgramCommit,
          .quick = run.quick,
          .kv_limit = run.kv_limit,
          .backend_options = Options()};
}

std::ostream& StudyFlags::Text() const { return json_path == "-" ? std::cerr : std::cout; }

}  // namespace quire
