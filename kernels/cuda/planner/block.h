// The survey and the planner are written against a Block, so that the same code runs on a GPU and
// in a test:
//
//   ForEach(n, visit)       calls visit(i) for each i < n in any order, and returns when all have
//   Sum(n, value)           the sum of value(i), for any type with + whose zero is {}
//   Scan(n, value, store)   also calls store(i, the sum of those before i)
//   Add, Raise              atomic, and return the old value

#pragma once

#include <cstdint>

#include "kernels/cuda/portable.h"

namespace quire::cuda {

inline constexpr int kPlannerThreads = 512;
inline constexpr int kPlannerStaticBytes = 2048;  // Of shared memory, besides the tables.

// Makes Sum find a minimum.
struct Least {
  int32_t value = INT32_MAX;

  QUIRE_PORTABLE Least operator+(const Least& other) const { return {Min(value, other.value)}; }
};

}  // namespace quire::cuda
