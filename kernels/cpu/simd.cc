// Highway includes this file once for each target, and with it the headers that end in -inl.h.

#include "kernels/cpu/simd.h"

#include "hwy/detect_compiler_arch.h"

// Each target costs build time, and the bodies need a vector length known at compile time. What
// remains is AVX-512, AVX2 or NEON, and portable code for processors with none of them.
#if HWY_ARCH_X86
#define HWY_DISABLED_TARGETS (~(HWY_AVX3 | HWY_AVX2 | HWY_EMU128 | HWY_SCALAR))
#elif HWY_ARCH_ARM_A64
#define HWY_DISABLED_TARGETS (~(HWY_NEON | HWY_EMU128 | HWY_SCALAR))
#else
#define HWY_DISABLED_TARGETS (~(HWY_EMU128 | HWY_SCALAR))
#endif

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "kernels/cpu/simd.cc"
#include "hwy/foreach_target.h"  // Must come before highway.h.
#include "hwy/highway.h"
// clang-format on

#include "kernels/cpu/convert-inl.h"
#include "kernels/cpu/decode-inl.h"
#include "kernels/cpu/index-inl.h"
#include "kernels/cpu/pair_prefill-inl.h"
#include "kernels/cpu/prefill-inl.h"

HWY_BEFORE_NAMESPACE();
namespace quire::cpu::HWY_NAMESPACE {

const Simd* Routines() {
  static const Simd kRoutines = {.name = hwy::TargetName(HWY_TARGET),
                                 .lanes = kLanes,
                                 .panel_rows = kPanelRows,
                                 .decode = &Decode,
                                 .prefill = &Prefill,
#if HWY_TARGET == HWY_AVX3
                                 .pair_prefill = &PairPrefill,
                                 .pair_unit = BestPairUnit(),
#endif
                                 .score_index = &ScoreIndex,
                                 .widen = &Widen,
                                 .narrow = &Narrow};
  return &kRoutines;
}

}  // namespace quire::cpu::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace quire::cpu {

HWY_EXPORT(Routines);

const Simd& BestSimd() { return *HWY_DYNAMIC_DISPATCH(Routines)(); }

}  // namespace quire::cpu
#endif
