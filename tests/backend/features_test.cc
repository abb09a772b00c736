// Declared features, and what the host backends do for those that came after the default set.

#include "quire/features.h"

#include <gtest/gtest.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <thread>
#include <vector>

#include "backend/kv_format.h"
#include "quire/interrupt.h"
#include "quire/registry.h"
#include "tests/backend/status_matchers.h"
#include "tests/backend/valid_call.h"

namespace quire {
namespace {

using absl::StatusCode;

// Overrides only what version 0.1's AttentionBackend had, and takes whatever it is given.
class EarlierBackend : public AttentionBackend {
 public:
  std::string_view name() const override { return "earlier"; }
  Device& device() const override { return inner_->device(); }
  absl::Status Supports(const AttentionConfig&) const override { return absl::OkStatus(); }
  absl::StatusOr<size_t> WorkspaceBytes(const AttentionConfig&, const BatchLimits&) const override {
    return 0;
  }
  absl::StatusOr<std::unique_ptr<Plan>> Prepare(const AttentionConfig& config,
                                                const BatchLimits& limits, Workspace workspace,
                                                Stream stream) override {
    return inner_->Prepare(config, limits, workspace, stream);
  }
  absl::Status WriteKv(const WriteKvArgs&, Stream) override { return absl::OkStatus(); }
  absl::Status CopyPages(const CopyPagesArgs&, Stream) override { return absl::OkStatus(); }
  absl::Status Merge(const MergeArgs&, Stream) override { return absl::OkStatus(); }

 private:
  std::unique_ptr<AttentionBackend> inner_ = CreateBackend("reference").value();
};

class BareBackend final : public EarlierBackend {
 public:
  FeatureSet Features() const override { return {}; }
};

template <typename Backend>
std::unique_ptr<AttentionBackend> CreateChecked(const std::string& name) {
  static const absl::Status registered =
      RegisterBackend(name, [](const BackendOptions&) { return std::make_unique<Backend>(); });
  EXPECT_EQ(registered, absl::OkStatus());
  return CreateBackend(name).value();
}

absl::Status Attend(AttentionBackend& backend, const ValidCall& call) {
  std::vector<std::byte> workspace(backend.WorkspaceBytes(call.config, call.limits).value_or(0));
  const auto plan =
      backend.Prepare(call.config, call.limits, {workspace.data(), workspace.size()}, {});
  if (!plan.ok()) return plan.status();
  const absl::Status scheduled = (*plan)->Schedule(call.batch, {});
  return scheduled.ok() ? (*plan)->Attend(call.args, {}) : scheduled;
}

constexpr std::array<uint64_t, 3> kChains = {0b1, 0b1, 0b11};
constexpr std::array<float, 2> kPerHead = {0.5, 0.25};

struct Use {
  const char* name;
  void (*apply)(ValidCall&);
};

void ExpectRefused(AttentionBackend& backend, const Use& use) {
  ValidCall call;
  call.output.fill(7);
  use.apply(call);
  EXPECT_TRUE(Fails(Attend(backend, call), StatusCode::kUnimplemented, use.name));
  EXPECT_EQ(call.output[0], 7) << use.name;
  EXPECT_EQ(Attend(*CreateBackend("cpu").value(), call), absl::OkStatus()) << use.name;
}

constexpr auto kDefaultUses = std::to_array<Use>({
    {"window", [](ValidCall& c) { c.config.window.left = 2; }},
    {"batch_invariant", [](ValidCall& c) { c.config.batch_invariant = true; }},
    {"q_lens", [](ValidCall& c) { c.batch.q_lens = c.other.data(); }},
    {"kv_starts", [](ValidCall& c) { c.batch.kv_starts = c.other.data(); }},
    {"tree_mask", [](ValidCall& c) { c.batch.tree_mask = kChains.data(); }},
    {"soft_cap", [](ValidCall& c) { c.args.soft_cap = 1; }},
    {"sinks", [](ValidCall& c) { c.args.sinks = kPerHead.data(); }},
    {"alibi_slopes", [](ValidCall& c) { c.args.alibi_slopes = kPerHead.data(); }},
    {"append", [](ValidCall& c) { c.args.append = {c.rows, c.rows}; }},
});

TEST(FeaturesTest, ABackendThatDeclaresNothingKeepsTheOptionsOfItsTime) {
  const auto backend = CreateChecked<EarlierBackend>("earlier");
  for (const Use& use : kDefaultUses) {
    ValidCall call;
    use.apply(call);
    EXPECT_EQ(Attend(*backend, call), absl::OkStatus()) << use.name;
  }
}

TEST(FeaturesTest, ABackendThatDeclaresNothingRefusesLaterFeaturesByName) {
  const auto backend = CreateChecked<EarlierBackend>("earlier");
  ExpectRefused(*backend, {"tree_mask with a window", [](ValidCall& c) {
                             c.batch.tree_mask = kChains.data();
                             c.config.window.left = 2;
                           }});
  ExpectRefused(*backend, {"or alibi_slopes", [](ValidCall& c) {
                             c.batch.tree_mask = kChains.data();
                             c.args.alibi_slopes = kPerHead.data();
                           }});
  ExpectRefused(*backend, {"beyond max_kv_len", [](ValidCall& c) { c.limits.max_kv_len = 7; }});
  ExpectRefused(*backend, {"key_ranges", [](ValidCall& c) {
                             c.batch.key_ranges = {c.other.data(), c.other.data()};
                           }});
  ExpectRefused(*backend,
                {"output_scale", [](ValidCall& c) { c.args.output_scale = kPerHead.data(); }});
  ExpectRefused(*backend, {"selection", [](ValidCall& c) {
                             c.config.selection.max_entries = 1;
                             c.args.selection.entries.data = c.other.data();
                           }});
}

TEST(FeaturesTest, ABackendThatDeclaresNothingRefusesPackedFormatsByName) {
  const auto backend = CreateChecked<EarlierBackend>("earlier");
  for (const PackedFormat& format : kPackedFormatTable) {
    const AttentionConfig config = {.query_heads = 16,
                                    .kv_heads = 1,
                                    .key_dim = format.key.elements(),
                                    .value_dim = format.value_dim,
                                    .latent = true,
                                    .kv_type = DType::kFloat8E4M3,
                                    .kv_format = format.format};
    const char* name = format.is_index ? "top_keys" : "kv_format";
    for (const absl::Status& status : {backend->Supports(config), backend->WriteKv({config}, {}),
                                       backend->CopyPages({config}, {})}) {
      EXPECT_TRUE(Fails(status, StatusCode::kUnimplemented, name));
    }
  }
}

TEST(FeaturesTest, EachUndeclaredOptionIsRefusedByName) {
  const auto backend = CreateChecked<BareBackend>("bare");
  EXPECT_EQ(Attend(*backend, ValidCall()), absl::OkStatus());
  for (const Use& use : kDefaultUses) ExpectRefused(*backend, use);
}

// One sequence of one head whose queries and keys are 0, so that a row averages what it sees.
class HostBackendTest : public testing::TestWithParam<const char*> {
 protected:
  static constexpr int kDim = 8;

  void Prepare(int q_len, int kv_len, Window window = {}, const uint64_t* tree_mask = nullptr) {
    const AttentionConfig config = {.query_heads = 1,
                                    .kv_heads = 1,
                                    .key_dim = kDim,
                                    .value_dim = kDim,
                                    .query_type = DType::kFloat32,
                                    .kv_type = DType::kFloat32,
                                    .table_form = PageTableForm::kRagged,
                                    .window = window};
    const BatchLimits limits = {1, q_len, q_len, kv_len};
    workspace_.resize(backend_->WorkspaceBytes(config, limits).value());
    plan_ = backend_->Prepare(config, limits, {workspace_.data(), workspace_.size()}, {}).value();
    Schedule(q_len, kv_len, tree_mask);
  }

  void Schedule(int q_len, int kv_len, const uint64_t* tree_mask = nullptr) {
    offsets_[1] = kv_len;
    output_.assign(static_cast<size_t>(q_len) * kDim, -1);
    const Batch batch = {.num_sequences = 1,
                         .num_tokens = q_len,
                         .pages = {.offsets = offsets_.data()},
                         .tree_mask = tree_mask};
    ASSERT_EQ(plan_->Schedule(batch, {}), absl::OkStatus());
  }

  // `values` has a row for each key, or one for all with a stride of 0.
  absl::Status Attend(std::vector<float> values, int64_t stride) {
    std::vector<float> zeros(output_.size());
    return plan_->Attend({.query = DenseRows<const void>(zeros.data(), 1, kDim),
                          .cache = {.keys = {.data = zeros.data(), .head_stride = kDim},
                                    .values = {values.data(), 0, stride, kDim},
                                    .num_pages = offsets_[1]},
                          .output = DenseRows<void>(output_.data(), 1, kDim)},
                         {});
  }

  float OutputOf(size_t query) const { return output_[query * kDim]; }

 private:
  std::unique_ptr<AttentionBackend> backend_ = CreateBackend(GetParam(), {.threads = 3}).value();
  std::vector<std::byte> workspace_;
  std::unique_ptr<Plan> plan_;
  std::array<int32_t, 2> offsets_ = {};
  std::vector<float> output_;
};

TEST_P(HostBackendTest, AWindowFollowsADraftsDepthAndNotItsRow) {
  // A root at 10, its three children at 11, and a child of the first of those at 12.
  constexpr std::array<uint64_t, 5> kTree = {0b1, 0b11, 0b101, 0b1001, 0b10011};
  std::vector<float> values;
  for (const int position : {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 11, 11, 12}) {
    values.insert(values.end(), kDim, static_cast<float>(position));
  }
  Prepare(5, 15, {.left = 3, .right = 0}, kTree.data());
  ASSERT_EQ(Attend(values, kDim), absl::OkStatus());
  for (const size_t sibling : {1, 2, 3}) EXPECT_FLOAT_EQ(OutputOf(sibling), 9.5);
  EXPECT_FLOAT_EQ(OutputOf(4), 10.5);
}

TEST_P(HostBackendTest, AnInterruptEndsOneHugeSequenceAndLeavesThePlanUsable) {
  Prepare(4096, 1 << 22);  // Minutes of work, of which one task has seconds.
  int asked = 0;
  {
    const InterruptScope scope([&, caller = std::this_thread::get_id()] {
      EXPECT_EQ(std::this_thread::get_id(), caller);
      return ++asked == 3;
    });
    EXPECT_TRUE(Fails(Attend(std::vector<float>(kDim, 2), 0), StatusCode::kCancelled, "interrupt"));
  }
  EXPECT_EQ(asked, 3);
  Schedule(2, 100);
  ASSERT_EQ(Attend(std::vector<float>(kDim, 2), 0), absl::OkStatus());
  EXPECT_FLOAT_EQ(OutputOf(1), 2);
}

INSTANTIATE_TEST_SUITE_P(Each, HostBackendTest, testing::Values("reference", "cpu"),
                         [](const auto& info) { return std::string(info.param); });

}  // namespace
}  // namespace quire
