#include "kernels/cpu/pair_unit.h"

#include <algorithm>

#ifdef __x86_64__
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace quire::cpu {
namespace {

#ifdef __x86_64__

struct Capabilities {
  explicit Capabilities(unsigned subleaf) {
    constexpr unsigned kExtendedFeatures = 7;
    __get_cpuid_count(kExtendedFeatures, subleaf, &eax, &ebx, &ecx, &edx);
  }

  unsigned eax = 0;
  unsigned ebx = 0;
  unsigned ecx = 0;
  unsigned edx = 0;
};

// Linux saves the tile registers only for a process that has asked it to.
bool MayUseTiles() {
  constexpr int kRequestPermission = 0x1023;  // ARCH_REQ_XCOMP_PERM, which older headers lack.
  constexpr int kTileData = 18;
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
}

std::vector<const PairUnit*> FindPairUnits() {
  constexpr unsigned kTilesOfBf16 = (1U << 22) | (1U << 24);
  constexpr unsigned kVectorsOfBf16 = 1U << 5;
  std::vector<const PairUnit*> units;
  if ((Capabilities(0).edx & kTilesOfBf16) == kTilesOfBf16 && MayUseTiles()) units.push_back(&kAmx);
  if ((Capabilities(1).eax & kVectorsOfBf16) != 0) units.push_back(&kAvx512Bf16);
  return units;
}

// Intel's vector dot products of bf16 are slower than its fp32 multiply-adds of the same numbers.
bool BeatsFloats(const PairUnit* unit) { return unit == &kAmx || __builtin_cpu_is("amd"); }

#else

std::vector<const PairUnit*> FindPairUnits() { return {}; }
bool BeatsFloats(const PairUnit* /*unit*/) { return false; }

#endif

}  // namespace

const std::vector<const PairUnit*>& PairUnits() {
  static const auto* const kUnits = new std::vector(FindPairUnits());
  return *kUnits;
}

const PairUnit* BestPairUnit() {
  const auto best = std::ranges::find_if(PairUnits(), BeatsFloats);
  return best == PairUnits().end() ? nullptr : *best;
}

}  // namespace quire::cpu
