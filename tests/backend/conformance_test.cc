// Runs the conformance suite on every built-in backend. Each target is one GoogleTest suite, so
// --gtest_filter='cuda.*' selects one, and --gtest_filter='cuda*.*Smoke*' suits compute-sanitizer.
// Most of the time goes to the host, so GTEST_TOTAL_SHARDS processes can share one GPU.

#include "quire/conformance.h"

#include <gtest/gtest.h>

#include <cstdint>
#include <limits>
#include <vector>

namespace {

// A Hopper card has every feature, and so can stand in for each of the others.
std::vector<quire::ConformanceTarget> CudaTargets() {
  constexpr quire::GpuFeatures kNotInBlackwell = {.wgmma = true};
  constexpr quire::GpuFeatures kNotInAda = {
      .early_launch = true, .tensor_copies = true, .wgmma = true, .clusters = true};
  constexpr quire::GpuFeatures kNotInAmpere = {true, true, true, true, true};
  const auto card = [](const char* suite, quire::GpuFeatures without, size_t shared_bytes) {
    return quire::ConformanceTarget{
        .backend = "cuda",
        .suite = suite,
        .options = {.max_shared_bytes = shared_bytes, .without = without},
        .max_work = std::numeric_limits<int64_t>::max()};
  };
  return {card("cuda", {}, 0),
          card("cuda_sm100", kNotInBlackwell, 232'448),
          card("cuda_sm120", kNotInBlackwell, 101'376),
          card("cuda_sm89", kNotInAda, 101'376),
          card("cuda_sm80", kNotInAmpere, 166'912),
          card("cuda_sm86", kNotInAmpere, 101'376)};
}

}  // namespace

int main(int argc, char** argv) {
  testing::InitGoogleTest(&argc, argv);
  std::vector<quire::ConformanceTarget> targets = {{.backend = "reference"},
                                                   {.backend = "cpu", .max_work = 2'000'000'000}};
  for (const quire::ConformanceTarget& target : CudaTargets()) targets.push_back(target);
  for (quire::ConformanceTarget& target : targets) {
    target.may_refuse_options = false;
    quire::RegisterConformanceTests(target);
  }
  return RUN_ALL_TESTS();
}
