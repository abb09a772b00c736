// One row of attention in float64, and the accuracy rule that judges a kernel's row against it.

#pragma once

#include <optional>
#include <span>
#include <vector>

#include "quire/types.h"

namespace quire {

// One query head of one token, and the keys that it sees. Elements are the stored ones, widened.
struct RowProblem {
  std::span<const float> query = {};
  std::span<const float* const> keys = {};    // Each has query.size() elements.
  std::span<const float* const> values = {};  // One per key, each of value_dim elements.
  int value_dim = 0;
  double scale = 1;        // The softmax scale, times an FP8 cache's key scale.
  double value_scale = 1;  // An FP8 cache's value scale.
  double soft_cap = 0;
  std::span<const double> biases = {};  // Optional, one per key: added after the cap.
  std::optional<double> sink = {};
};

struct RowResult {
  std::vector<double> output;
  double lse = 0;  // -inf without keys or a sink.
};

RowResult ExactRow(const RowProblem& problem);

// -inf without keys. The sink is no score.
double LargestScore(const RowProblem& problem);

struct RowVerdict {
  RowResult exact;
  double error = 0;      // The largest of the row. Infinite if an element is not finite.
  double tolerance = 0;  // What the rule allows, or a lower bound on it that `error` is within.
  bool output_ok = false;
  bool lse_ok = true;

  bool ok() const { return output_ok && lse_ok; }
};

// The accuracy rule: a row may err by twice as much as plain attention does when its scores,
// weights and output are each rounded to `output_type`, plus a floor of two roundings at the row's
// magnitude. docs/semantics.md has the formula.
RowVerdict JudgeRow(const RowProblem& problem, DType output_type, std::span<const float> output,
                    std::optional<float> lse = {});

}  // namespace quire
