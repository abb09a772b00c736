// Runs a test of quire.h on the CPU and on the GPU, with no other header of the project.
//
// Queries are zero, so every visible key weighs the same and an output is the mean of the values.

#pragma once

#include <bit>
#include <cstdint>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "quire.h"

namespace quire::capi_test {

inline constexpr int kDim = 64;

// Calls a function of quire.h, adding its last argument.
template <typename Function, typename... Values>
testing::AssertionResult Succeeds(Function function, Values... values) {
  quire_error error = {};
  const quire_status status = function(values..., &error);
  if (status == QUIRE_OK) return testing::AssertionSuccess();
  return testing::AssertionFailure() << "status " << status << ": " << error.message;
}

template <typename Function, typename... Values>
testing::AssertionResult Fails(quire_status expected, const std::string& words, Function function,
                               Values... values) {
  quire_error error = {};
  const quire_status status = function(values..., &error);
  if (status == expected && std::string(error.message).find(words) != std::string::npos) {
    return testing::AssertionSuccess();
  }
  return testing::AssertionFailure() << "status " << status << ": " << error.message;
}

// One head of kDim bfloat16 values.
inline quire_config OneHead() {
  return {.struct_size = sizeof(quire_config),
          .query_heads = 1,
          .kv_heads = 1,
          .key_dim = kDim,
          .query_type = QUIRE_BFLOAT16,
          .causal = 1};
}

class BackendTest : public testing::TestWithParam<const char*> {
 protected:
  void SetUp() override {
    quire_error error;
    const quire_status status = quire_backend_create(GetParam(), nullptr, &backend_, &error);
    if (status == QUIRE_UNAVAILABLE) GTEST_SKIP() << error.message;
    ASSERT_EQ(status, QUIRE_OK) << error.message;
  }

  void TearDown() override {
    // The backend goes first, since handles may be destroyed in any order.
    quire_backend_destroy(backend_);
    for (quire_buffer* buffer : buffers_) quire_buffer_destroy(buffer);
  }

  void* Allocate(size_t bytes) {
    EXPECT_TRUE(Succeeds(quire_buffer_create, backend_, bytes, &buffers_.emplace_back()));
    return quire_buffer_data(buffers_.back());
  }

  void Copy(void* destination, const void* source, size_t bytes) {
    EXPECT_TRUE(Succeeds(quire_copy, backend_, destination, source, bytes, nullptr));
    EXPECT_TRUE(Succeeds(quire_synchronize, backend_, nullptr));
  }

  template <typename Element>
  void* Upload(const std::vector<Element>& values) {
    void* data = Allocate(values.size() * sizeof(Element));
    Copy(data, values.data(), values.size() * sizeof(Element));
    return data;
  }

  quire_indices Indices(const std::vector<int32_t>& values) { return {.data = Upload(values)}; }

  // One token for each of `values`, which fills it.
  quire_rows Tokens(const std::vector<float>& values) {
    std::vector<uint16_t> bits;
    for (const float value : values)
      bits.insert(bits.end(), kDim, std::bit_cast<uint32_t>(value) >> 16);
    return {.data = Upload(bits), .token_stride = kDim, .head_stride = kDim};
  }

  float ValueOf(const quire_rows& rows, int token) {
    uint16_t bits = 0;
    Copy(&bits, static_cast<const uint16_t*>(rows.data) + token * kDim, sizeof(bits));
    return std::bit_cast<float>(uint32_t{bits} << 16);
  }

  quire_backend* backend_ = nullptr;

 private:
  std::vector<quire_buffer*> buffers_;
};

inline auto Backends() { return testing::Values("cpu", "cuda"); }

inline std::string BackendName(const testing::TestParamInfo<const char*>& info) {
  return info.param;
}

}  // namespace quire::capi_test
