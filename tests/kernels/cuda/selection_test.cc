#include "backend/cuda/selection.h"

#include <string>

#include "backend/cuda/workspace.h"
#include "gmock/gmock.h"
#include "gtest/gtest.h"
#include "tests/kernels/cuda/host_plan.h"

namespace quire {
namespace {

constexpr AttentionConfig kLlama = {
    .query_heads = 32, .kv_heads = 8, .key_dim = 128, .value_dim = 128};
constexpr AttentionConfig kWideHeads = {
    .query_heads = 2, .kv_heads = 2, .key_dim = 256, .value_dim = 256};
constexpr AttentionConfig kLatent = {
    .query_heads = 128, .kv_heads = 1, .key_dim = 576, .value_dim = 512, .latent = true};

TEST(Selection, EveryKernelFitsItsCard) {
  for (const GpuBudget& gpu : {kH200, kA100, kSm86, GpuBudget{132, kSm86.shared_bytes, true}}) {
    for (const AttentionConfig& config : {kLlama, kWideHeads, kLatent}) {
      const KernelSelection selection = SelectKernels(config, {4, 256, 256, 256}, gpu).value();
      EXPECT_LE(selection.narrow_shared_bytes, gpu.shared_bytes);
      if (selection.wide == WideKernel::kNone) continue;
      EXPECT_LE(selection.wide_tile.shared_bytes(), gpu.shared_bytes);
      EXPECT_TRUE(gpu.hopper || selection.wide == WideKernel::kSm80Prefill);
    }
  }
}

TEST(Selection, NamesTheShapeAndTheLimitIfNothingFits) {
  const auto selection = SelectKernels(kLatent, {1, 1, 1, 1}, {.sms = 8, .shared_bytes = 49152});
  EXPECT_THAT(std::string(selection.status().message()),
              testing::AllOf(testing::HasSubstr("key_dim 576"), testing::HasSubstr("49152")));
}

TEST(Selection, ASmallDecodeIsOneLaunchAtAnyKvLimit) {
  for (const int32_t kv_limit : {16, 131072}) {
    const KernelSelection selection = SelectKernels(kLlama, {4, 4, 1, kv_limit}, kH200).value();
    EXPECT_EQ(selection.Describe(), "gqa decode");
    EXPECT_TRUE(selection.fuses_append);
  }
}

TEST(Selection, WorkspaceDoesNotGrowWithTheKvLimit) {
  const auto bytes = [](int32_t kv_limit) {
    const BatchLimits limits = {256, 256, 1, kv_limit};
    return LayOutWorkspace(kLlama, limits, *SelectKernels(kLlama, limits, kH200), nullptr)->bytes;
  };
  EXPECT_EQ(bytes(1 << 20), bytes(1 << 12));
  EXPECT_LT(bytes(1 << 20), 64 << 20);
}

}  // namespace
}  // namespace quire
