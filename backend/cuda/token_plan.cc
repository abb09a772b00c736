#include "backend/cuda/token_plan.h"

#include <algorithm>
#include <string>

#include "backend/cuda/arguments.h"
#include "backend/cuda/shape.h"
#include "backend/cuda/token_shares.h"
#include "backend/cuda/workspace.h"
#include "kernels/cuda/planner/block.h"
#include "util/status_macros.h"

namespace quire {
namespace {

class ListingPlan : public TokenPlan {
 public:
  ListingPlan(const CudaTarget& target, const AttentionConfig& config, const BatchLimits& limits,
              const ChosenKernel& kernel, void* workspace)
      : target_(target),
        config_(config),
        limits_(limits),
        kernel_(kernel),
        launch_(LaunchOf(kernel, ShapeOf(config), 0)),
        carver_(workspace) {
    TakeForChecks(carver_, limits, planner_);
    carver_.Take(planner_.tokens, limits.max_tokens);
    params_ = {.work = planner_.work,
               .shape = ShapeOf(config),
               .converts_fp8 = target.gpu.Has(cuda::kFp8Conversion),
               .first_fault = target.faults->address()};
  }

  size_t workspace_bytes() const final { return carver_.bytes(); }
  std::string Describe() const final { return kernel_.spec->name; }

  absl::Status LoadKernels() const final {
    return target_.Load({{launch_.kernel, target_.device_shared_bytes},
                         {cuda::SurveyKernel(), 0},
                         {cuda::TokensKernel(), 0},
                         {cuda::AppendKernel(), 0},
                         {cuda::MergeSparseKernel(), 0}});
  }

 protected:
  absl::Status ListTokens(Stream stream) const {
    Launcher launcher(target_, stream);
    launcher.RunSurvey(planner_);
    launcher.Run({cuda::TokensKernel(), cuda::CeilDiv(planner_.batch.tokens, cuda::kPlannerThreads),
                  cuda::kPlannerThreads},
                 planner_);
    return launcher.status();
  }

  // NOLINTBEGIN(misc-non-private-member-variables-in-classes): for the two plans below.
  const CudaTarget& target_;
  AttentionConfig config_;
  BatchLimits limits_;
  ChosenKernel kernel_;
  cuda::Launch launch_;
  Carver carver_;
  cuda::PlannerParams planner_ = {};
  cuda::AttendParams params_ = {};
  // NOLINTEND(misc-non-private-member-variables-in-classes)
};

class SparsePlan final : public ListingPlan {
 public:
  SparsePlan(const CudaTarget& target, const AttentionConfig& config, const BatchLimits& limits,
             const ChosenKernel& kernel, void* workspace)
      : ListingPlan(target, config, limits, kernel, workspace),
        shares_(config, limits, kernel.tile, target.gpu, target.kv_splits),
        sparse_{.kv_heads = cuda::Divisor(config.kv_heads), .packing = PackingOf(config)} {
    carver_.Take(params_.work.partial_totals, shares_.partial_rows());
    carver_.Take(params_.work.partial_outputs, shares_.partial_rows() * config.value_dim);
  }

  absl::Status Schedule(const Batch& batch, Stream stream) override {
    QUIRE_RETURN_IF_ERROR(target_.faults->Take());
    if (batch.num_tokens != batch_.num_tokens) sparse_.split = shares_.Split(batch.num_tokens);
    batch_ = batch;
    TranslateBatch(config_, limits_, batch, planner_, params_);
    const bool is_listed = !config_.selection.slots || batch.q_offsets || batch.q_lens;
    sparse_.tokens = is_listed ? planner_.tokens : nullptr;
    sparse_.even_tokens = cuda::Divisor(std::max(params_.batch.even_tokens, 1));
    launch_.blocks =
        std::min(sparse_.split.pieces, kernel_.tile.is_persistent ? shares_.blocks() : INT32_MAX);
    return is_listed ? ListTokens(stream) : absl::OkStatus();
  }

  absl::Status Attend(const AttendArgs& args, Stream stream) override {
    QUIRE_RETURN_IF_ERROR(target_.faults->Take());
    QUIRE_RETURN_IF_ERROR(TranslateAttend(config_, batch_, args, params_));
    QUIRE_RETURN_IF_ERROR(TranslateLists(config_, args, params_, sparse_));
    Launcher launcher(target_, stream);
    if (params_.append.keys.data != nullptr) {
      launcher.Run(target_.AppendLaunch(params_), params_, sparse_.packing);
    }
    launcher.Run(launch_, params_, sparse_);
    if (sparse_.split.parts.value() > 1) {
      const int warps =
          batch_.num_tokens * config_.query_heads * MergeWarps(params_.shape, sparse_.split);
      launcher.Run(
          {cuda::MergeSparseKernel(), cuda::CeilDiv(warps, cuda::kSimpleThreads / cuda::kWarpSize),
           cuda::kSimpleThreads},
          params_, sparse_);
    }
    return launcher.status();
  }

 private:
  SparseShares shares_;
  cuda::SparseParams sparse_;
  Batch batch_;
};

class IndexerPlan final : public ListingPlan {
 public:
  IndexerPlan(const CudaTarget& target, const AttentionConfig& config, const BatchLimits& limits,
              const ChosenKernel& kernel, void* workspace)
      : ListingPlan(target, config, limits, kernel, workspace),
        shares_(config, limits, kernel.tile, target.gpu),
        indexer_{.tokens = planner_.tokens} {
    carver_.Take(indexer_.scratch, shares_.scratch_words());
  }

  absl::Status Schedule(const Batch& batch, Stream stream) override {
    QUIRE_RETURN_IF_ERROR(target_.faults->Take());
    TranslateBatch(config_, limits_, batch, planner_, params_);
    launch_.blocks = shares_.Divide(batch.num_tokens, indexer_);
    return ListTokens(stream);
  }

  absl::Status Attend(const AttendArgs& /*args*/, Stream /*stream*/) override {
    return absl::FailedPreconditionError("this plan is an indexer's; call TopKeys");
  }

  absl::Status TopKeys(const TopKeysArgs& args, Stream stream) override {
    QUIRE_RETURN_IF_ERROR(target_.faults->Take());
    cuda::IndexerParams indexer = indexer_;
    QUIRE_RETURN_IF_ERROR(TranslateTopKeys(config_, args, params_, indexer));
    Launcher launcher(target_, stream);
    if (indexer.pass == cuda::IndexerPass::kScoresFirstStretch) {
      cuda::Launch on_every_sm = launch_;
      on_every_sm.blocks = target_.gpu.sms;
      launcher.Run(on_every_sm, params_, indexer);
      indexer.pass = cuda::IndexerPass::kAfterFirstStretch;
    }
    launcher.Run(launch_, params_, indexer);
    return launcher.status();
  }

 private:
  IndexerShares shares_;
  cuda::IndexerParams indexer_;
};

}  // namespace

absl::StatusOr<std::unique_ptr<TokenPlan>> MakeTokenPlan(const CudaTarget& target,
                                                         const AttentionConfig& config,
                                                         const BatchLimits& limits,
                                                         void* workspace) {
  QUIRE_RETURN_IF_ERROR(CheckRowCounts(config, limits));
  QUIRE_ASSIGN_OR_RETURN(const ChosenKernel kernel, MainKernel(config, target.gpu));
  if (kernel.spec->role == cuda::Role::kIndexer) {
    return std::make_unique<IndexerPlan>(target, config, limits, kernel, workspace);
  }
  return std::make_unique<SparsePlan>(target, config, limits, kernel, workspace);
}

}  // namespace quire
