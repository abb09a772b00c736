#include "backend/conformance/cache_checks.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "backend/conformance/random.h"
#include "util/status_macros.h"

namespace quire::conformance {

absl::Status Explained(const Scenario& scenario, const absl::Status& status) {
  if (status.ok() || IsSkip(status)) return status;
  return {status.code(), absl::StrCat(scenario.ToString(), "\n", status.message())};
}

absl::Status CheckPageCopies(Harness& harness, const Scenario& scenario, int64_t pages,
                             absl::FunctionRef<PageRuns(Pool&, int64_t page)> runs_of) {
  DeviceMemory memory(harness);
  Pool pool(scenario, pages);
  uint64_t drawn = 0;
  for (int64_t page = 0; page < pages; ++page) {
    for (const std::span<std::byte> run : runs_of(pool, page)) {
      std::ranges::generate(run, [&] { return static_cast<std::byte>(Hash(drawn++)); });
    }
  }
  CopyPagesArgs args = {.config = scenario.config, .cache = pool.Upload(memory)};

  std::vector<int64_t> sources = {0, -1, 0, pages - 2, pages, 2};
  std::vector<int64_t> targets = {pages - 1, 3, 4, 1, 3, pages};
  for (size_t i = 0; i < sources.size(); ++i) {
    if (sources[i] >= 0 && std::max(sources[i], targets[i]) < pages) {
      const PageRuns from = runs_of(pool, sources[i]);
      const PageRuns to = runs_of(pool, targets[i]);
      for (size_t run = 0; run < from.size(); ++run) std::ranges::copy(from[run], to[run].begin());
    }
    sources[i] = pool.PageId(sources[i]);
    targets[i] = pool.PageId(targets[i]);
  }
  args.sources = memory.UploadIndices(sources, scenario.int64_indices);
  args.destinations = memory.UploadIndices(targets, scenario.int64_indices);
  args.count = static_cast<int32_t>(sources.size());
  QUIRE_RETURN_IF_ERROR(memory.Finish());
  QUIRE_RETURN_IF_ERROR(harness.backend().CopyPages(args, harness.stream()));
  return Explained(scenario, pool.Compare(memory));
}

}  // namespace quire::conformance
