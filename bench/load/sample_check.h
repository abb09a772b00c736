// Judges sampled output rows against float64 attention over the stand-in model's tensors.

#pragma once

#include <array>
#include <vector>

#include "backend/reference/exact_row.h"
#include "bench/load/stand_in_model.h"
#include "bench/load/target.h"

namespace quire::load {

// It works from the request alone and never asks the cache, so a prefix hit on the wrong pages
// shows as a wrong row.
class SampleChecker {
 public:
  explicit SampleChecker(const StandInModel& model);  // `model` outlives this.

  RowVerdict Judge(const Sample& sample) const;

 private:
  const StandInModel& model_;
  // One period and one more row, so that no row wraps.
  std::vector<float> queries_;
  std::vector<std::array<std::vector<float>, 2>> stored_;  // By group and role, as a cache has it.
};

}  // namespace quire::load
