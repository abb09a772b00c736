// A fixture that runs a test with each instruction set that is compiled and that this machine has.

#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "gtest/gtest.h"
#include "hwy/targets.h"
#include "kernels/cpu/simd.h"

namespace quire::cpu {

// Hides every target that Highway ranks above `target`, or none with 0.
inline void LimitInstructionSet(int64_t target) {
  hwy::DisableTargets(target == 0 ? 0 : target - 1);
}

inline std::vector<int64_t> InstructionSets() {
  std::vector<int64_t> found;
  std::string last;
  const int64_t supported = hwy::SupportedTargets();
  for (int bit = HWY_HIGHEST_TARGET_BIT_SCALAR; bit >= 0; --bit) {
    const int64_t target = int64_t{1} << bit;
    if ((supported & target) == 0) continue;
    LimitInstructionSet(target);
    if (last != BestSimd().name) found.push_back(target);
    last = BestSimd().name;
  }
  LimitInstructionSet(0);
  return found;
}

class InstructionSetTest : public testing::TestWithParam<int64_t> {
 public:
  static std::string Name(const testing::TestParamInfo<int64_t>& info) {
    return hwy::TargetName(info.param);
  }

 protected:
  void SetUp() override { LimitInstructionSet(GetParam()); }
  void TearDown() override { LimitInstructionSet(0); }
};

}  // namespace quire::cpu
