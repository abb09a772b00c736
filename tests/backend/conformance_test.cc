// Runs the conformance suite on every built-in backend. Each target is one GoogleTest suite, so
// --gtest_filter='cuda.*' selects one, and --gtest_filter='cuda*.*Smoke*' suits compute-sanitizer.

#include "quire/conformance.h"

#include <gtest/gtest.h>

#include <cstdint>
#include <limits>

int main(int argc, char** argv) {
  constexpr int64_t kUnlimited = std::numeric_limits<int64_t>::max();
  constexpr size_t kSharedBytesOfSm86 = 101'376;

  testing::InitGoogleTest(&argc, argv);
  for (quire::ConformanceTarget target : std::initializer_list<quire::ConformanceTarget>{
           {.backend = "reference"},
           {.backend = "cpu", .max_work = 2'000'000'000},
           {.backend = "cuda", .max_work = kUnlimited},
           {"cuda", "cuda_sm80", {.force_sm80 = true}, kUnlimited},
           {"cuda",
            "cuda_sm80_99k",
            {.force_sm80 = true, .max_shared_bytes = kSharedBytesOfSm86},
            kUnlimited}}) {
    target.may_refuse_options = false;
    quire::RegisterConformanceTests(target);
  }
  return RUN_ALL_TESTS();
}
