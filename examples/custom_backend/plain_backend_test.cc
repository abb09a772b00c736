// Holds the backend to Quire's conformance suite, and shows it at work under Quire's cache.

#include "plain_backend.h"

#include <gtest/gtest.h>
#include <quire/conformance.h>
#include <quire/paged_kv_cache.h>

#include <cstdint>
#include <iostream>
#include <vector>

TEST(PlainBackendTest, ServesThePagedCache) {
  constexpr int kDim = 8;
  constexpr uint16_t kOne = 0x3F80;
  constexpr uint16_t kHalf = 0x3F00;
  const auto backend = quire::CreateBackend("plain").value();
  const quire::LayerGroup group = {
      .config = {.query_heads = 1, .kv_heads = 1, .key_dim = kDim, .value_dim = kDim},
      .layers = {0},
      .num_pages = 1};
  const auto cache = quire::PagedKvCache::Create(*backend, {.groups = {group}}).value();
  const quire::TokenId tokens[] = {7, 8};
  const quire::SequenceId sequence = cache->Admit(tokens).value().sequence;
  const quire::StepId step = cache->BeginStep({{sequence, tokens}}).value();

  // With equal scores, a query averages the values up to its own: first 1, then 1 and 0.
  const std::vector<uint16_t> zeros(2 * kDim);
  std::vector<uint16_t> values = zeros;
  std::vector<uint16_t> output = zeros;
  values[0] = kOne;
  const auto rows = [](const std::vector<uint16_t>& tensor) {
    return quire::DenseRows<const void>(tensor.data(), 1, kDim);
  };
  const quire::AttendArgs args = {.query = rows(zeros),
                                  .output = quire::DenseRows<void>(output.data(), 1, kDim),
                                  .append = {.keys = rows(zeros), .values = rows(values)}};
  ASSERT_EQ(cache->Attend(step, /*layer=*/0, args), absl::OkStatus());
  EXPECT_EQ(output[0], kOne);
  EXPECT_EQ(output[kDim], kHalf);
}

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  const absl::Status registered = quire::RegisterBackend("plain", example::CreatePlainBackend);
  if (!registered.ok()) {
    std::cerr << registered << '\n';
    return 1;
  }
  quire::RegisterConformanceTests({.backend = "plain", .may_refuse_options = false});
  return RUN_ALL_TESTS();
}
