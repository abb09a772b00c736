#include "backend/checked_backend.h"

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>
#include <utility>

#include "backend/batch_validation.h"
#include "backend/feature_table.h"
#include "backend/host_batch.h"
#include "backend/kv_format.h"
#include "quire/validation.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace quire {
namespace {

bool IsEmpty(const Batch& batch) { return batch.num_sequences == 0 || batch.num_tokens == 0; }

absl::Status NotScheduled() {
  return absl::FailedPreconditionError("no batch is scheduled; call Schedule first");
}

// Spares every implementation the degenerate limits.
BatchLimits Normalized(const BatchLimits& limits) {
  const int32_t max_tokens = std::max(limits.max_tokens, 1);
  return {.max_sequences = std::max(limits.max_sequences, 1),
          .max_tokens = max_tokens,
          .max_query_len = std::clamp(limits.max_query_len, 1, max_tokens),
          .max_kv_len = std::max(limits.max_kv_len, 1)};
}

class CheckedPlan final : public Plan {
 public:
  CheckedPlan(std::unique_ptr<Plan> plan, const AttentionBackend& backend, FeatureSet lacking,
              const AttentionConfig& config, const BatchLimits& limits)
      : plan_(std::move(plan)),
        backend_name_(backend.name()),
        lacking_(lacking),
        device_(&backend.device()),
        config_(config),
        limits_(limits),
        default_scale_(static_cast<float>(1 / std::sqrt(config.key_dim))),
        on_host_(device_->info().kind == DeviceKind::kHost) {}

  absl::Status Schedule(const Batch& batch, Stream stream) override {
    QUIRE_RETURN_IF_ERROR(CheckBatch(batch, stream));
    if (!IsEmpty(batch)) QUIRE_RETURN_IF_ERROR(plan_->Schedule(batch, stream));
    batch_ = batch;
    return absl::OkStatus();
  }

  absl::Status Attend(const AttendArgs& args, Stream stream) override {
    if (!batch_) return NotScheduled();
    QUIRE_RETURN_IF_ERROR(CheckArgs(*batch_, args, stream));
    return IsEmpty(*batch_) ? absl::OkStatus() : plan_->Attend(WithScale(args), stream);
  }

  absl::Status AttendOnce(const Batch& batch, const AttendArgs& args, Stream stream) override {
    QUIRE_RETURN_IF_ERROR(CheckBatch(batch, stream));
    QUIRE_RETURN_IF_ERROR(CheckArgs(batch, args, stream));
    return IsEmpty(batch) ? absl::OkStatus() : plan_->AttendOnce(batch, WithScale(args), stream);
  }

  absl::Status TopKeys(const TopKeysArgs& args, Stream stream) override {
    if (!batch_) return NotScheduled();
    QUIRE_RETURN_IF_ERROR(ValidateTopKeysArgs(config_, *batch_, args));
    if (IsEmpty(*batch_)) return absl::OkStatus();
    QUIRE_RETURN_IF_ERROR(CheckMemory(*batch_, args, stream));
    return plan_->TopKeys(args, stream);
  }

  std::string Describe() const override { return plan_->Describe(); }

 private:
  absl::Status CheckBatch(const Batch& batch, Stream stream) {
    // After a failure, Attend must not run the previous step's batch on this step's tensors.
    batch_.reset();
    checked_pages_ = std::numeric_limits<int64_t>::max();  // The cache is not known yet.
    QUIRE_RETURN_IF_ERROR(
        on_host_ ? ValidateBatch(*device_, config_, limits_, batch, checked_pages_, stream)
                 : ValidateBatchShape(config_, limits_, batch));
    return CheckFeatures(
        backend_name_, lacking_,
        {.config = config_, .batch = batch, .has_keys_beyond_limit = HasKeysBeyondLimit(batch)});
  }

  absl::Status CheckArgs(const Batch& batch, const AttendArgs& args, Stream stream) {
    QUIRE_RETURN_IF_ERROR(ValidateAttendArgs(config_, batch, args));
    QUIRE_RETURN_IF_ERROR(CheckFeatures(backend_name_, lacking_, {config_, batch, args}));
    if (IsEmpty(batch)) return absl::OkStatus();
    if (on_host_ && batch.key_ranges && args.append.keys.data != nullptr) {
      QUIRE_RETURN_IF_ERROR(ValidateAppendedPages(config_, batch, args.cache.num_pages));
    }
    return CheckMemory(batch, args, stream);
  }

  template <typename Args>
  absl::Status CheckMemory(const Batch& batch, const Args& args, Stream stream) {
    if (on_host_ && args.cache.num_pages < checked_pages_) {
      QUIRE_RETURN_IF_ERROR(
          ValidateBatch(*device_, config_, limits_, batch, args.cache.num_pages, stream));
      checked_pages_ = args.cache.num_pages;
    }
    if (!checked_addresses_) QUIRE_RETURN_IF_ERROR(ValidateAddresses(*device_, args));
    checked_addresses_ = true;
    return absl::OkStatus();
  }

  AttendArgs WithScale(AttendArgs args) const {
    args.scale = args.scale.value_or(default_scale_);
    return args;
  }

  bool HasKeysBeyondLimit(const Batch& batch) const {
    if (!on_host_ || !lacking_.contains(Feature::kKeysBeyondLimit)) return false;
    for (int32_t s = 0; s < batch.num_sequences; ++s) {
      if (HostSequence(config_, batch, s).kv_len() > limits_.max_kv_len) return true;
    }
    return false;
  }

  std::unique_ptr<Plan> plan_;
  std::string_view backend_name_;
  FeatureSet lacking_;
  Device* device_;
  AttentionConfig config_;
  BatchLimits limits_;
  float default_scale_;
  bool on_host_;

  std::optional<Batch> batch_;
  int64_t checked_pages_ = 0;  // The batch is known to fit a cache of this many pages.
  bool checked_addresses_ = false;
};

class CheckedBackend final : public AttentionBackend {
 public:
  explicit CheckedBackend(std::unique_ptr<AttentionBackend> backend)
      : backend_(std::move(backend)), lacking_(AllFeatures() - backend_->Features()) {}

  std::string_view name() const override { return backend_->name(); }
  Device& device() const override { return backend_->device(); }
  FeatureSet Features() const override { return backend_->Features(); }

  absl::Status Supports(const AttentionConfig& config) const override {
    QUIRE_RETURN_IF_ERROR(ValidateConfig(config));
    return Computes(config);
  }

  absl::StatusOr<size_t> WorkspaceBytes(const AttentionConfig& config,
                                        const BatchLimits& limits) const override {
    QUIRE_RETURN_IF_ERROR(Supports(config));
    QUIRE_RETURN_IF_ERROR(ValidateLimits(limits));
    // Only a plan needs it: an index cache is written without one.
    if (IsIndex(config) && config.selection.max_entries == 0) {
      return InvalidArgument("selection.max_entries is 0; give the k of TopKeys, at least 1");
    }
    return backend_->WorkspaceBytes(config, Normalized(limits));
  }

  absl::StatusOr<std::unique_ptr<Plan>> Prepare(const AttentionConfig& config,
                                                const BatchLimits& limits, Workspace workspace,
                                                Stream stream) override {
    QUIRE_ASSIGN_OR_RETURN(const size_t needed, WorkspaceBytes(config, limits));
    if (const size_t offered = workspace.data == nullptr ? 0 : workspace.bytes; offered < needed) {
      return InvalidArgument("workspace has %d bytes, but these limits need %d; allocate that many",
                             offered, needed);
    }
    if (reinterpret_cast<uintptr_t>(workspace.data) % kWorkspaceAlignment != 0) {
      return InvalidArgument("workspace is at %p; align it to %d bytes", workspace.data,
                             kWorkspaceAlignment);
    }
    if (needed > 0 && !device().CanAccess(workspace.data)) {
      return InvalidArgument("workspace is at %p, which device %d cannot access; allocate it there",
                             workspace.data, device().info().index);
    }
    QUIRE_ASSIGN_OR_RETURN(std::unique_ptr<Plan> plan,
                           backend_->Prepare(config, Normalized(limits), workspace, stream));
    return std::make_unique<CheckedPlan>(std::move(plan), *backend_, lacking_, config, limits);
  }

  absl::Status WriteKv(const WriteKvArgs& args, Stream stream) override {
    QUIRE_RETURN_IF_ERROR(ValidateWriteKvArgs(args));
    QUIRE_RETURN_IF_ERROR(Computes(args.config));
    if (args.num_tokens == 0 || args.cache.num_pages == 0) return absl::OkStatus();
    return backend_->WriteKv(args, stream);
  }

  absl::Status CopyPages(const CopyPagesArgs& args, Stream stream) override {
    QUIRE_RETURN_IF_ERROR(ValidateCopyPagesArgs(args));
    QUIRE_RETURN_IF_ERROR(Computes(args.config));
    if (args.count == 0 || args.cache.num_pages == 0) return absl::OkStatus();
    return backend_->CopyPages(args, stream);
  }

  absl::Status Merge(const MergeArgs& args, Stream stream) override {
    QUIRE_RETURN_IF_ERROR(ValidateMergeArgs(args));
    return args.num_tokens == 0 ? absl::OkStatus() : backend_->Merge(args, stream);
  }

 private:
  absl::Status Computes(const AttentionConfig& config) const {
    QUIRE_RETURN_IF_ERROR(CheckFeatures(name(), lacking_, {config}));
    return backend_->Supports(config);
  }

  std::unique_ptr<AttentionBackend> backend_;
  FeatureSet lacking_;
};

}  // namespace

std::unique_ptr<AttentionBackend> WithValidation(std::unique_ptr<AttentionBackend> implementation) {
  return std::make_unique<CheckedBackend>(std::move(implementation));
}

}  // namespace quire
