// Workloads and arrival times that are drawn from a seed.

#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "bench/load/request.h"

namespace quire::load {

// Both ends are included.
struct TokenRange {
  int32_t least = 0;
  int32_t most = 0;
};

struct SyntheticOptions {
  int64_t requests = 64;
  TokenRange input = {128, 1024};
  TokenRange output = {16, 128};
  int32_t shared_prefix = 0;  // Leading tokens that all prompts have in common.
  uint64_t seed = 0;
};

// Lengths are uniform over their ranges, and every arrival is 0.
std::vector<Request> SyntheticRequests(const SyntheticOptions& options);

// Replaces the arrivals with a Poisson process of exactly `rate` requests a second from first to
// last. One seed gives the same pattern at every rate.
void DrawArrivals(double rate, uint64_t seed, std::span<Request> requests);

}  // namespace quire::load
