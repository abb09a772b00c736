#include "bench/harness/runner.h"

#include <algorithm>
#include <cmath>
#include <optional>
#include <utility>

#include "absl/cleanup/cleanup.h"
#include "absl/strings/str_format.h"
#include "bench/harness/case_layout.h"
#include "bench/harness/row_check.h"
#include "util/status_macros.h"

namespace quire {
namespace {

// Calls rotate through this much cache, so that the processor's own caches cannot serve them.
constexpr double kRotationBytes = 256 << 20;
constexpr double kMaxCopies = 512;

// A host needs about a tenth of a second for this much, and a case is run 16 times or more.
constexpr double kHostFlopsPerThread = 3e9;
constexpr double kQuickHostShare = 1.0 / 16;

constexpr double kUsableMemoryShare = 0.8;
constexpr int kSchedulesPerGraph = 16;

// A step has this many layers, each with a cache of its own and this much to read before it. The
// reads take turns on two blocks, which together are twice the largest L2 of any GPU.
constexpr int kStepLayers = 32;
constexpr size_t kLayerWeightBytes = 128 << 20;
constexpr int kStepRounds = 9;

bool IsRefusal(const absl::Status& status) {
  return absl::IsUnimplemented(status) || absl::IsResourceExhausted(status);
}

}  // namespace

TimingMethod MethodFor(const RunOptions& options, const DeviceInfo& device) {
  TimingMethod method = {.cancelled = options.cancelled};
  if (options.quick) {
    method.rounds = 3;
    method.graph_us = 1000;
  }
  if (options.rounds > 0) method.rounds = options.rounds;
  if (options.quick || device.kind == DeviceKind::kHost) method.rest = {};
  return method;
}

CaseRunner::CaseRunner(AttentionBackend& backend, RunOptions options)
    : backend_(backend), device_(backend.device()), options_(std::move(options)) {}

CaseResult CaseRunner::Run(const Workload& workload) {
  CaseResult result = ResultFor(workload);
  if (const absl::Status status = Measure(workload, result); !status.ok()) {
    (IsRefusal(status) ? result.skipped : result.failed) = std::string(status.message());
  }
  return result;
}

absl::StatusOr<int> CaseRunner::CountCopies(const Workload& workload) const {
  double copies = std::ceil(kRotationBytes / CacheBytesRead(workload));
  if (device_.info().kind == DeviceKind::kHost) {
    const double share = options_.quick ? kQuickHostShare : 1;
    const double limit = kHostFlopsPerThread * device_.info().processors * share;
    const double flops = Flops(workload);
    if (flops > limit) {
      return absl::ResourceExhaustedError(
          absl::StrFormat("too large for this CPU: %.1f GFLOP a call, and the limit is %.1f",
                          flops / 1e9, limit / 1e9));
    }
    // A case with so much arithmetic to a byte does not wait for memory in any event.
    copies = std::min(copies * share, limit / flops);
  }
  return static_cast<int>(std::clamp(copies, 1.0, workload.as_step ? kStepLayers : kMaxCopies));
}

absl::StatusOr<TimingMethod> CaseRunner::MethodOf(const Workload& workload) {
  TimingMethod method = MethodFor(options_, device_.info());
  // On the host, calls never overlap, and reading the weights would only add its noise.
  if (!workload.as_step || device_.info().kind == DeviceKind::kHost) return method;
  const Stream stream = stream_->get();
  if (!options_.quick && options_.rounds == 0) method.rounds = kStepRounds;
  method.spacer = [this, stream](int call) {
    return device_.ReadProbe(weights_.get() + call % 2 * kLayerWeightBytes, kLayerWeightBytes,
                             stream);
  };
  if (!weights_) {
    QUIRE_ASSIGN_OR_RETURN(weights_, device_.Allocate(2 * kLayerWeightBytes));
    QUIRE_RETURN_IF_ERROR(device_.Fill(weights_.get(), 0x5A, 2 * kLayerWeightBytes, stream));
  }
  QUIRE_RETURN_IF_ERROR(method.spacer(0));  // What a first call sets up must stay out of the graph.
  return method;
}

absl::StatusOr<const NormalData*> CaseRunner::DataOf(DType type) {
  if (!data_.contains(type)) {
    QUIRE_ASSIGN_OR_RETURN(NormalData data, NormalData::Create(type, device_, stream_->get()));
    data_.emplace(type, std::move(data));
  }
  return &data_.at(type);
}

absl::Status CaseRunner::GrowArena(size_t bytes) {
  if (bytes <= arena_bytes_) return absl::OkStatus();
  QUIRE_ASSIGN_OR_RETURN(const size_t free_bytes, device_.FreeBytes());
  size_t limit = kUsableMemoryShare * (free_bytes + arena_bytes_);
  if (options_.max_bytes > 0) limit = std::min(limit, options_.max_bytes);
  if (bytes > limit) {
    return absl::ResourceExhaustedError(
        absl::StrFormat("too large for this device: it needs %d MiB, and %d are available",
                        bytes >> 20, limit >> 20));
  }
  arena_.reset();
  arena_bytes_ = 0;
  QUIRE_ASSIGN_OR_RETURN(arena_, device_.Allocate(bytes));
  arena_bytes_ = bytes;
  return absl::OkStatus();
}

absl::Status CaseRunner::Measure(const Workload& workload, CaseResult& result) {
  const AttentionConfig& config = workload.config;
  QUIRE_RETURN_IF_ERROR(ValidateWorkload(workload));
  QUIRE_RETURN_IF_ERROR(backend_.Supports(config));
  QUIRE_ASSIGN_OR_RETURN(const int copies, CountCopies(workload));
  CaseLayout layout(workload, options_.kv_limit);
  QUIRE_ASSIGN_OR_RETURN(result.workspace_bytes, backend_.WorkspaceBytes(config, layout.limits));

  if (!stream_) {
    QUIRE_ASSIGN_OR_RETURN(stream_, device_.CreateStream());
  }
  const Stream stream = stream_->get();
  QUIRE_ASSIGN_OR_RETURN(const NormalData* query_data, DataOf(QueryTypeOf(config)));
  // A packed cache is made from unrounded numbers.
  const DType cache_type = FormatOf(config).packed() ? DType::kFloat32 : config.kv_type;
  QUIRE_ASSIGN_OR_RETURN(const NormalData* cache_data, DataOf(cache_type));
  StagedCase staged(workload, layout, copies, result.workspace_bytes, *query_data, *cache_data);
  QUIRE_RETURN_IF_ERROR(GrowArena(staged.bytes()));
  layout.ShufflePages(workload);
  QUIRE_RETURN_IF_ERROR(staged.Upload(arena_.get(), device_, stream));
  QUIRE_RETURN_IF_ERROR(CheckAndTime(staged, result));
  if (workload.as_step) result.us += result.schedule_us / kStepLayers;
  result.gb_per_s = BytesMoved(workload) / result.us / 1e3;
  result.tflop_per_s = Flops(workload) / result.us / 1e6;
  return absl::OkStatus();
}

absl::Status CaseRunner::CheckAndTime(const StagedCase& staged, CaseResult& result) {
  const Workload& workload = staged.workload();
  const Stream stream = stream_->get();
  QUIRE_ASSIGN_OR_RETURN(
      const std::unique_ptr<Plan> plan,
      backend_.Prepare(workload.config, staged.layout().limits, staged.workspace(), stream));
  // An early return must not leave kernels running in memory that the next case will use.
  const absl::Cleanup drain = [&] { device_.Synchronize(stream).IgnoreError(); };
  const Batch batch = staged.batch();
  const auto schedule = [&](int) { return plan->Schedule(batch, stream); };
  const auto attend = [&](int copy) {
    if (IsIndex(workload.config)) return plan->TopKeys(staged.IndexArgs(copy), stream);
    return workload.one_call ? plan->AttendOnce(batch, staged.Args(copy), stream)
                             : plan->Attend(staged.Args(copy), stream);
  };
  // All ones is NaN in every output type, and -1 in a list, so a row that is never written cannot
  // pass.
  const auto poison = [&] {
    return device_.Fill(staged.output(), 0xFF, staged.output_bytes(), stream);
  };

  QUIRE_RETURN_IF_ERROR(poison());
  if (!workload.one_call) QUIRE_RETURN_IF_ERROR(schedule(0));
  QUIRE_RETURN_IF_ERROR(attend(staged.last_copy()));
  result.kernel = plan->Describe();
  std::optional<RowCheck> rows;
  if (options_.check) {
    rows.emplace(staged);
    QUIRE_RETURN_IF_ERROR(rows->Compare(device_, stream));
    QUIRE_RETURN_IF_ERROR(poison());
  }

  QUIRE_ASSIGN_OR_RETURN(TimingMethod method, MethodOf(workload));
  QUIRE_ASSIGN_OR_RETURN(result.us,
                         TimeCalls(device_, stream, staged.last_copy() + 1, attend, method));
  if (rows) {
    // A replay ends with the last copy. This catches state that one call leaves for the next.
    QUIRE_RETURN_IF_ERROR(rows->Compare(device_, stream));
    result.check = rows->verdict();
  }
  if (workload.one_call) return absl::OkStatus();
  method.rest = {};
  method.spacer = nullptr;
  QUIRE_ASSIGN_OR_RETURN(result.schedule_us,
                         TimeCalls(device_, stream, kSchedulesPerGraph, schedule, method));
  return absl::OkStatus();
}

}  // namespace quire
