// Highway includes this file once for each instruction set.

#include "bench/harness/host_probes.h"

#include <atomic>
#include <cstdint>

// Vectors of these sets have no size, so they cannot be held in an array.
#define HWY_DISABLED_TARGETS (HWY_SVE | HWY_SVE2 | HWY_SVE_256 | HWY_SVE2_128 | HWY_RVV)

// clang-format off
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "bench/harness/host_probes.cc"
#include "hwy/foreach_target.h"  // Must come before highway.h.
#include "hwy/highway.h"
// clang-format on

HWY_BEFORE_NAMESPACE();
namespace quire::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

// Both probes return what they computed, so that the compiler cannot leave the work out.
uint32_t SumWords(const uint32_t* words, size_t count) {
  const hn::ScalableTag<uint32_t> tag;
  auto sum = hn::Zero(tag);
  for (size_t i = 0; i + hn::Lanes(tag) <= count; i += hn::Lanes(tag)) {
    sum = hn::Add(sum, hn::Load(tag, words + i));
  }
  return hn::GetLane(hn::SumOfLanes(tag, sum));
}

float MultiplyAdd(int64_t steps, double* flops) {
  // Enough independent sums to cover the latency of two pipelines, and few enough for 16 registers.
  constexpr int kChains = 12;
  const hn::ScalableTag<float> tag;
  const auto half = hn::Set(tag, 0.5F);
  decltype(hn::Zero(tag)) sums[kChains];
  for (int chain = 0; chain < kChains; ++chain) sums[chain] = hn::Set(tag, chain + 2.0F);
  for (int64_t step = 0; step < steps; ++step) {
#pragma GCC unroll 12
    for (auto& sum : sums) sum = hn::MulAdd(sum, half, half);
  }
  auto total = hn::Zero(tag);
  for (const auto& sum : sums) total = hn::Add(total, sum);
  *flops = 2.0 * steps * kChains * hn::Lanes(tag);
  return hn::GetLane(total);
}

}  // namespace quire::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace quire {

HWY_EXPORT(SumWords);
HWY_EXPORT(MultiplyAdd);

void ReadOnHost(cpu::ThreadPool& pool, const void* data, size_t bytes) {
  constexpr int64_t kLineWords = 16;
  const auto* words = static_cast<const uint32_t*>(data);
  pool.RunRanges(
      bytes / sizeof(uint32_t) / kLineWords, kLineWords, [&](int64_t first, int64_t end) {
        HWY_DYNAMIC_DISPATCH(SumWords)(words + first * kLineWords, (end - first) * kLineWords);
      });
}

double MultiplyOnHost(cpu::ThreadPool& pool, int rounds) {
  constexpr int64_t kStepsPerRound = 16384;
  std::atomic<double> total = 0;
  pool.Run(pool.threads(), [&](int64_t /*task*/, int /*thread*/) {
    double flops = 0;
    HWY_DYNAMIC_DISPATCH(MultiplyAdd)(rounds * kStepsPerRound, &flops);
    total += flops;
  });
  return total;
}

}  // namespace quire
#endif
