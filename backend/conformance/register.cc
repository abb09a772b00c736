// Presents the cases to GoogleTest.

#include <gtest/gtest.h>

#include <cstdio>
#include <cstdlib>
#include <functional>
#include <memory>
#include <utility>

#include "backend/conformance/cases.h"
#include "quire/conformance.h"

namespace quire {
namespace {

using conformance::Case;
using conformance::Harness;

class FunctionTest final : public testing::Test {
 public:
  explicit FunctionTest(std::function<void()> body) : body_(std::move(body)) {}

  void TestBody() override { body_(); }

 private:
  std::function<void()> body_;
};

// GoogleTest keeps its tests until statics are destroyed, which is too late to release a device.
class HarnessOwner final : public testing::Environment {
 public:
  explicit HarnessOwner(std::unique_ptr<Harness> harness) : harness_(std::move(harness)) {}

  void TearDown() override { harness_->Close(); }

 private:
  std::unique_ptr<Harness> harness_;
};

void Register(const std::string& suite, const std::string& name, std::function<void()> body) {
  testing::RegisterTest(
      suite.c_str(), name.c_str(), nullptr, nullptr, __FILE__, __LINE__,
      [body = std::move(body)]() -> testing::Test* { return new FunctionTest(body); });
}

void RunCase(const Case& test, Harness& harness, bool may_refuse_options) {
  absl::Status status = harness.Open();
  if (status.ok()) {
    if (const absl::Status supported = harness.backend().Supports(test.config);
        absl::IsUnimplemented(supported)) {
      GTEST_SKIP() << supported.message();
    }
    status = test.run(harness);
  }
  if (status.ok()) return;
  if (conformance::IsSkip(status) || (may_refuse_options && absl::IsUnimplemented(status))) {
    GTEST_SKIP() << status.message();
  }
  ADD_FAILURE() << status.message();
  if (absl::IsDataLoss(status) || absl::IsDataLoss(harness.Synchronize())) {
    const testing::TestInfo& info = *testing::UnitTest::GetInstance()->current_test_info();
    std::printf("[  FAILED  ] %s.%s ruined the device, so no later test can run\n",
                info.test_suite_name(), info.name());
    std::fflush(stdout);
    std::_Exit(EXIT_FAILURE);
  }
}

}  // namespace

void RegisterConformanceTests(const ConformanceTarget& target) {
  const std::string& suite = target.suite.empty() ? target.backend : target.suite;
  auto owned = std::make_unique<Harness>(target.backend, target.options);
  Harness& harness = *owned;
  if (const absl::Status status = harness.Open(); !status.ok()) {
    Register(suite, "Opens", [suite, status] {
      if (absl::IsUnavailable(status)) GTEST_SKIP() << suite << " is not run: " << status.message();
      FAIL() << status;
    });
    return;
  }
  testing::AddGlobalTestEnvironment(new HarnessOwner(std::move(owned)));
  for (const Case& test : conformance::AllCases()) {
    if (test.work > target.max_work) continue;
    Register(suite, test.name, [&test, &harness, may_refuse = target.may_refuse_options] {
      RunCase(test, harness, may_refuse);
    });
  }
}

}  // namespace quire
