// What the tests of the cache share: a fixture for every backend, and expected failures.

#pragma once

#include <gtest/gtest.h>

#include <cstdint>
#include <memory>
#include <ostream>
#include <string>
#include <utility>
#include <vector>

#include "absl/status/status.h"
#include "quire/registry.h"
#include "tests/kv_cache/checked_cache.h"
#include "tests/kv_cache/test_backend.h"

namespace quire {

inline const absl::Status kOk = absl::OkStatus();

// Equals a status with this code, and with this text in its message.
struct Fails {
  absl::StatusCode code;
  std::string text;

  friend bool operator==(const absl::Status& status, const Fails& expected) {
    return status.code() == expected.code &&
           std::string(status.message()).find(expected.text) != std::string::npos;
  }
  friend std::ostream& operator<<(std::ostream& out, const Fails& expected) {
    return out << absl::Status(expected.code, "..." + expected.text + "...");
  }
};

inline Fails Invalid(std::string text) {
  return {absl::StatusCode::kInvalidArgument, std::move(text)};
}
inline Fails Exhausted(std::string text) {
  return {absl::StatusCode::kResourceExhausted, std::move(text)};
}

class CacheTest : public testing::TestWithParam<std::string> {
 protected:
  void SetUp() override {
    auto backend = GetParam() == "simulated" ? MakeTestBackend(TestDevice::kSimulatedGpu)
                                             : CreateBackend(GetParam());
    if (absl::IsUnavailable(backend.status())) GTEST_SKIP() << backend.status().message();
    backend_ = std::move(backend).value();
    stream_ = backend_->device().CreateStream().value();
  }

  CheckedCache Make(std::vector<LayerGroup> groups, int32_t host_pages = 0) {
    return {*backend_, TestOptions(std::move(groups), host_pages), stream_->get()};
  }

  std::unique_ptr<AttentionBackend> backend_;
  std::unique_ptr<OwnedStream> stream_;
};

}  // namespace quire
