// Linked into every GoogleTest program. With QUIRE_REQUIRE_GPU=1, a run that skipped tests fails
// unless the `cuda` backend works, so that a run on a GPU cannot pass by not finding it.

#include <cstdlib>
#include <string_view>

#include "gtest/gtest.h"
#include "quire/registry.h"

namespace quire {
namespace {

class RequireGpu : public testing::Environment {
 public:
  // Afterwards, so that the tests start CUDA themselves.
  void TearDown() override {
    const char* setting = std::getenv("QUIRE_REQUIRE_GPU");
    if (setting == nullptr || std::string_view(setting) != "1") return;
    if (testing::UnitTest::GetInstance()->skipped_test_count() == 0) return;
    const auto backend = CreateBackend("cuda");
    EXPECT_TRUE(backend.ok()) << "QUIRE_REQUIRE_GPU is 1, but " << backend.status().message();
  }
};

const testing::Environment* const kRequireGpu = testing::AddGlobalTestEnvironment(new RequireGpu);

}  // namespace
}  // namespace quire
