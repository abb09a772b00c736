#include "backend/cpu/cpu_backend.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <string>

#include "absl/strings/str_format.h"
#include "backend/cpu/attend.h"
#include "backend/cpu/cache_writer.h"
#include "backend/cpu/index_plan.h"
#include "backend/cpu/schedule.h"
#include "backend/cpu/tensors.h"
#include "backend/host_batch.h"
#include "kernels/cpu/rows.h"
#include "kernels/cpu/simd.h"
#include "kernels/cpu/thread_pool.h"
#include "util/errors.h"

namespace quire::cpu {
namespace {

constexpr int kMaxThreads = 1024;

class CpuPlan final : public Plan {
 public:
  CpuPlan(const PlanSpec& spec, Workspace workspace, ThreadPool& pool)
      : schedule_(spec, workspace.data), pool_(pool) {}

  absl::Status Schedule(const Batch& batch, Stream /*stream*/) override {
    schedule_.Divide(batch);
    return absl::OkStatus();
  }

  absl::Status Attend(const AttendArgs& args, Stream /*stream*/) override {
    return cpu::Attend(schedule_, args, pool_);
  }

  std::string Describe() const override {
    const Simd& simd = *schedule_.spec().simd;
    const bool in_pairs = PrefillBody(simd, ShapeOf(schedule_.spec().config)) == Body::kPairPrefill;
    return absl::StrFormat("cpu %s%s%s x%d", simd.name, in_pairs ? "+" : "",
                           in_pairs ? simd.pair_unit->name : "", pool_.threads());
  }

 private:
  cpu::Schedule schedule_;
  ThreadPool& pool_;
};

// Both parts are read before anything is written, since the output may be one of them.
void MergeRow(const Simd& simd, const MergeArgs& args, int64_t token, int64_t head) {
  const auto lse_at = [&](const auto& lse) {
    return lse.data + token * lse.token_stride + head * lse.head_stride;
  };
  std::array<float, kMaxDim> values;
  std::array<float, kMaxDim> total;
  Mass mass;
  for (const PartialAttention* part : {&args.first, &args.second}) {
    const float lse = *lse_at(part->lse);
    if (std::isinf(lse)) continue;
    simd.widen(ElementOf(args.type), RowAt(part->output, args.type, token, head), args.dim,
               values.data());
    Accumulate({.maximum = lse, .sum = 1}, values.data(), args.dim, mass, total.data());
  }
  StoreOutput(simd, mass, 1, args.dim, total.data(), ElementOf(args.type),
              RowAt(args.output, args.type, token, head));
  if (args.lse.data != nullptr) {
    *lse_at(args.lse) = mass.empty() ? args.empty_lse : mass.LogSumExp();
  }
}

class CpuBackend final : public AttentionBackend {
 public:
  CpuBackend(const BackendOptions& options, const Simd& simd)
      : simd_(simd),
        kv_splits_(options.kv_splits),
        pool_(options.threads > 0 ? options.threads : device_->info().processors) {}

  std::string_view name() const override { return "cpu"; }
  Device& device() const override { return *device_; }
  FeatureSet Features() const override {
    return kDefaultFeatures + FeatureSet{Feature::kTreeDepths,    Feature::kKeysBeyondLimit,
                                         Feature::kKeyRanges,     Feature::kSelection,
                                         Feature::kPackedFormats, Feature::kTopKeys,
                                         Feature::kFp8Output};
  }

  absl::Status Supports(const AttentionConfig& config) const override {
    if (std::max(config.key_dim, config.value_dim) <= kMaxDim) return absl::OkStatus();
    return Unimplemented("key_dim is %d and value_dim %d, but cpu takes at most %d; use reference",
                         config.key_dim, config.value_dim, kMaxDim);
  }

  absl::StatusOr<size_t> WorkspaceBytes(const AttentionConfig& config,
                                        const BatchLimits& limits) const override {
    if (IsIndex(config)) return IndexWorkspaceBytes(Spec(config, limits));
    return Schedule::WorkspaceBytes(Spec(config, limits));
  }

  absl::StatusOr<std::unique_ptr<Plan>> Prepare(const AttentionConfig& config,
                                                const BatchLimits& limits, Workspace workspace,
                                                Stream /*stream*/) override {
    if (IsIndex(config)) return MakeIndexPlan(Spec(config, limits), workspace, pool_);
    return std::make_unique<CpuPlan>(Spec(config, limits), workspace, pool_);
  }

  absl::Status WriteKv(const WriteKvArgs& args, Stream /*stream*/) override {
    const AttentionConfig& config = args.config;
    pool_.RunRanges(args.num_tokens, int64_t{config.kv_heads} * config.key_dim,
                    [&](int64_t first, int64_t end) {
                      for (int64_t token = first; token < end; ++token) {
                        WriteToken(simd_, config, args.cache, args.source, token,
                                   LocateSlot(config, args.cache, args.slots[token]));
                      }
                    });
    return absl::OkStatus();
  }

  absl::Status CopyPages(const CopyPagesArgs& args, Stream /*stream*/) override {
    for (int64_t i = 0; i < args.count; ++i) {
      CopyPage(args.config, args.cache, args.sources[i], args.destinations[i]);
    }
    return absl::OkStatus();
  }

  absl::Status Merge(const MergeArgs& args, Stream /*stream*/) override {
    if (args.dim > kMaxDim) {
      return Unimplemented("dim is %d, but cpu takes at most %d; use reference", args.dim, kMaxDim);
    }
    pool_.RunRanges(args.num_tokens, int64_t{args.heads} * args.dim,
                    [&](int64_t first, int64_t end) {
                      for (int64_t token = first; token < end; ++token) {
                        for (int64_t head = 0; head < args.heads; ++head) {
                          MergeRow(simd_, args, token, head);
                        }
                      }
                    });
    return absl::OkStatus();
  }

 private:
  PlanSpec Spec(const AttentionConfig& config, const BatchLimits& limits) const {
    return {.simd = &simd_,
            .config = config,
            .limits = limits,
            .threads = pool_.threads(),
            .kv_splits = kv_splits_};
  }

  Simd simd_;
  std::unique_ptr<Device> device_ = OpenHostDevice();
  int kv_splits_;
  ThreadPool pool_;
};

}  // namespace
}  // namespace quire::cpu

namespace quire {

absl::StatusOr<std::unique_ptr<AttentionBackend>> CreateCpuBackend(const BackendOptions& options) {
  return CreateCpuBackendWith(cpu::BestSimd(), options);
}

absl::StatusOr<std::unique_ptr<AttentionBackend>> CreateCpuBackendWith(
    const cpu::Simd& simd, const BackendOptions& options) {
  if (options.threads > cpu::kMaxThreads) {
    return InvalidArgument("threads is %d; use at most %d, or 0 for one on each core",
                           options.threads, cpu::kMaxThreads);
  }
  return std::make_unique<cpu::CpuBackend>(options, simd);
}

}  // namespace quire
