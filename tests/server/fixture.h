// A small service for each test.

#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include <condition_variable>
#include <functional>
#include <future>
#include <memory>
#include <mutex>
#include <string>

#include "server/service.h"
#include "tests/kv_cache/test_backend.h"
#include "tests/server/checked_client.h"
#include "tests/server/local_session.h"
#include "tests/server/scripted_transport.h"

#define ASSERT_OK(...) ASSERT_EQ(::quire::AsStatus(__VA_ARGS__), absl::OkStatus())
#define EXPECT_OK(...) EXPECT_EQ(::quire::AsStatus(__VA_ARGS__), absl::OkStatus())

namespace quire {

using Code = absl::StatusCode;

inline absl::Status AsStatus(const absl::Status& status) { return status; }
template <typename Value>
absl::Status AsStatus(const absl::StatusOr<Value>& result) {
  return result.status();
}

// Whether `result` failed with `code` and a message that has `text` in it.
testing::AssertionResult Fails(const absl::Status& result, Code code, const std::string& text = {});
template <typename Value>
testing::AssertionResult Fails(const absl::StatusOr<Value>& result, Code code,
                               const std::string& text = {}) {
  return Fails(result.status(), code, text);
}

// Polls for up to half a minute.
bool Eventually(const std::function<bool()>& condition);

// 64 pages of 4 tokens for each group of a built-in model.
ServiceOptions SmallOptions(const std::string& model = "tiny",
                            ModelOptions shape = {.page_size = 4}, int32_t pages = 64);

// One bf16 head of 8 over `keys` keys, whose output is 2 everywhere.
v1::AttendRequest SmallAttendRequest(int32_t keys = 2);

// Service::Attend, with messages at both ends.
absl::Status AttendOnce(Service& service, const Call& call, const v1::AttendRequest& request,
                        v1::AttendResponse& response);

// Runs `call` on another thread. Only the code crosses, since the thread sanitizer cannot see a
// Status's reference count.
std::future<Code> Async(std::function<absl::Status()> call);

// Holds kernels until the test lets them go. It starts open. Thread-safe.
class Gate {
 public:
  void Close();
  // Each kernel that is waiting, and each later one, ends with `code`.
  void Open(Code code = Code::kOk);
  // For a backend's hook.
  absl::Status Pass();
  // Kernels that have come to the gate.
  int arrivals() const;

 private:
  mutable std::mutex mutex_;
  std::condition_variable opened_;
  bool open_ = true;
  Code code_ = Code::kOk;
  int arrivals_ = 0;
};

class ServiceFixture : public testing::Test {
 protected:
  void TearDown() override { gate.Open(); }

  // Creates the service from `options`. False if `device` is absent.
  bool Start(TestDevice device = TestDevice::kHost);

  std::unique_ptr<ClientSession> Open(const std::string& tenant = {});
  absl::Status Attend(const Call& call = {});
  v1::GetStatsResponse stats() const { return service->GetStats(); }

  ServiceOptions options = SmallOptions();
  Gate gate;
  std::unique_ptr<AttentionBackend> backend;
  std::unique_ptr<Service> service;
};

}  // namespace quire
