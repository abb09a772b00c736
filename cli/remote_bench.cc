#include "cli/remote_bench.h"

#include <algorithm>

#include "client/client.h"
#include "proto/convert.h"
#include "server/benchmark_runner.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace quire {
namespace {

constexpr size_t kMaxWorkloadsBytes = 1 << 20;

v1::BenchmarkResponse ToResponse(const CaseResult& result) {
  v1::BenchmarkResponse response;
  response.set_name(result.name);
  response.set_suite(result.suite);
  response.set_skipped(result.skipped);
  response.set_failed(result.failed);
  if (!result.measured()) return response;
  response.set_us(result.us);
  response.set_schedule_us(result.schedule_us);
  response.set_gb_per_s(result.gb_per_s);
  response.set_tflop_per_s(result.tflop_per_s);
  response.set_workspace_bytes(result.workspace_bytes);
  response.set_kernel(result.kernel);
  if (result.check) {
    response.set_error(result.check->error);
    response.set_ok(result.check->ok);
  }
  return response;
}

CaseResult FromResponse(const v1::BenchmarkResponse& response) {
  CaseResult result = {.name = response.name(),
                       .suite = response.suite(),
                       .skipped = response.skipped(),
                       .failed = response.failed(),
                       .us = response.us(),
                       .schedule_us = response.schedule_us(),
                       .gb_per_s = response.gb_per_s(),
                       .tflop_per_s = response.tflop_per_s(),
                       .workspace_bytes = static_cast<size_t>(response.workspace_bytes()),
                       .kernel = response.kernel()};
  if (response.has_ok()) result.check = {.error = response.error(), .ok = response.ok()};
  return result;
}

}  // namespace

absl::Status ServeBenchmark(const v1::BenchmarkRequest& request, const BenchmarkContext& context) {
  if (request.workloads().size() > kMaxWorkloadsBytes) {
    return InvalidArgument("workloads has %d bytes, and a server takes %d; send fewer cases",
                           request.workloads().size(), kMaxWorkloadsBytes);
  }
  CaseSelection selection = {.workloads = request.workloads(),
                             .suites = {request.suites().begin(), request.suites().end()},
                             .filter = request.filter()};
  if (request.data_type() != v1::DATA_TYPE_UNSPECIFIED) {
    QUIRE_ASSIGN_OR_RETURN(selection.dtype, FromProto(request.data_type(), "data_type"));
  }
  QUIRE_ASSIGN_OR_RETURN(const std::vector<Workload> cases, SelectWorkloads(selection));
  CaseRunner runner(context.backend, {.check = request.check(),
                                      .quick = request.quick(),
                                      .max_bytes = context.max_bytes,
                                      .cancelled = context.should_stop});
  for (const Workload& workload : cases) {
    const CaseResult result = runner.Run(workload);
    if (context.should_stop()) return absl::CancelledError("the benchmark was cancelled");
    context.emit(ToResponse(result));
    // The server must learn of a fault that has left its device unusable.
    if (!result.measured()) QUIRE_RETURN_IF_ERROR(context.backend.device().Synchronize({}));
  }
  return absl::OkStatus();
}

absl::Status RunRemotely(const TargetFlags& target, const CaseSelection& selection,
                         const RunOptions& options, std::span<const Workload> cases,
                         const RunObserver& observer, std::string& commit) {
  v1::BenchmarkRequest request;
  request.mutable_suites()->Assign(selection.suites.begin(), selection.suites.end());
  request.set_filter(selection.filter);
  request.set_workloads(selection.workloads);
  if (selection.dtype) request.set_data_type(ToProto(*selection.dtype));
  request.set_check(options.check);
  request.set_quick(options.quick);

  QUIRE_ASSIGN_OR_RETURN(const ClientOptions client_options, target.Options());
  QUIRE_ASSIGN_OR_RETURN(const std::unique_ptr<Client> client, Client::Connect(client_options));
  commit = client->commit();
  observer.on_open(client->info().backend(), client->info().device());
  return client->Benchmark(request, [&](const v1::BenchmarkResponse& response) {
    CaseResult result = FromResponse(response);
    const auto known = std::ranges::find(cases, result.name, &Workload::name);
    if (known != cases.end()) result.baseline = known->baseline;
    observer.on_result(std::move(result));
    return true;
  });
}

}  // namespace quire
