// Both ends of the Benchmark RPC, which runs the harness of `quire bench` on a server's device.

#pragma once

#include <span>
#include <string>

#include "absl/status/status.h"
#include "bench/harness/result.h"
#include "bench/harness/runner.h"
#include "bench/harness/selection.h"
#include "cli/server_flags.h"

namespace quire {

struct BenchmarkContext;
namespace v1 {
class BenchmarkRequest;
}  // namespace v1

// The server's BenchmarkRunner.
absl::Status ServeBenchmark(const v1::BenchmarkRequest& request, const BenchmarkContext& context);

// Of `options`, only check and quick travel. `cases` is what `selection` gives on this side.
// Sets `commit` to the server's before the observer hears anything.
absl::Status RunRemotely(const TargetFlags& target, const CaseSelection& selection,
                         const RunOptions& options, std::span<const Workload> cases,
                         const RunObserver& observer, std::string& commit);

}  // namespace quire
