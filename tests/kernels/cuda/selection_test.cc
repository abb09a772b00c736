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

TEST(Selection, EveryCardGetsKernelsThatItCanRun) {
  for (const cuda::Arch& arch : cuda::kArchs) {
    const cuda::Gpu gpu = {arch, 100};
    for (const AttentionConfig& config : {kLlama, kWideHeads, kLatent}) {
      const KernelSelection selection = SelectKernels(config, {4, 256, 256, 256}, gpu).value();
      EXPECT_TRUE(selection.narrow || selection.wide);
      for (const ChosenKernel& kernel : {selection.narrow, selection.wide}) {
        EXPECT_LE(kernel.tile.shared_bytes, gpu.shared_bytes);
        EXPECT_TRUE(!kernel || gpu.Has(kernel.spec->needs));
      }
    }
  }
}

TEST(Selection, NamesTheShapeAndTheLimitIfNothingFits) {
  cuda::Gpu gpu = kSm86;
  gpu.shared_bytes = 49152;
  const auto selection = SelectKernels(kLatent, {1, 1, 1, 1}, gpu);
  EXPECT_THAT(std::string(selection.status().message()),
              testing::AllOf(testing::HasSubstr("key_dim 576"), testing::HasSubstr("49152")));
}

TEST(Selection, ASmallDecodeIsOneLaunchAtAnyKvLimit) {
  for (const int32_t kv_limit : {16, 131072}) {
    const KernelSelection selection = SelectKernels(kLlama, {4, 4, 1, kv_limit}, kH200).value();
    EXPECT_EQ(selection.Describe(), "sm90 decode");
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
