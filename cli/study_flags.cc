#include "cli/study_flags.h"

#include <algorithm>
#include <iostream>

#include "absl/strings/str_join.h"
#include "bench/harness/gpu_features.h"
#include "cli/version.h"
#include "util/errors.h"
#include "util/text_file.h"

namespace quire {
namespace {

std::string FeatureNames() {
  return absl::StrJoin(kGpuFeatures, ", ", [](std::string* text, const NamedGpuFeature& feature) {
    *text += feature.name;
  });
}

}  // namespace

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
  flags.Texts("--without", "FEATURE", without, "Leave these unused on a GPU: " + FeatureNames());
  flags.Bytes("--max-shared-bytes", max_shared_bytes, "Limit a block's shared memory, as in 99KiB");
  flags.Number("--kv-limit", run.kv_limit, 1,
               "Prepare for this many keys, as an engine does, and run at each case's lengths");
}

absl::Status StudyFlags::Check() const {
  for (const std::string& name : without) {
    if (std::ranges::any_of(kGpuFeatures, [&](const auto& known) { return name == known.name; }))
      continue;
    return InvalidArgument("--without names \"%s\"; the features are %s", Printable(name),
                           FeatureNames());
  }
  return json_path.empty() ? absl::OkStatus() : CheckWritable(json_path);
}

absl::StatusOr<std::unique_ptr<AttentionBackend>> StudyFlags::OpenBackend() const {
  return CreateBackend(backend, Options());
}

BackendOptions StudyFlags::Options() const {
  BackendOptions options = backend_options;
  options.max_shared_bytes = max_shared_bytes;
  for (const auto& [name, member] : kGpuFeatures) {
    options.without.*member = std::ranges::count(without, name) > 0;
  }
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
