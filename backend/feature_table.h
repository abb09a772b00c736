// Each feature's name, and the arguments that need it.

#pragma once

#include <span>
#include <string_view>

#include "absl/status/status.h"
#include "quire/features.h"
#include "quire/types.h"

namespace quire {

// As much of a call as is known. The rest keeps its defaults, which need no feature.
struct FeatureUse {
  const AttentionConfig& config;
  const Batch& batch = kNoBatch;
  const AttendArgs& args = kNoArgs;
  bool has_keys_beyond_limit = false;  // Only a host can tell.

  static constexpr Batch kNoBatch = {};
  static constexpr AttendArgs kNoArgs = {};
};

struct FeatureRow {
  Feature feature;
  const char* name;  // As errors and docs/support.md give it.
  bool (*is_needed)(const FeatureUse&);
};

std::span<const FeatureRow> FeatureTable();
FeatureSet AllFeatures();

// Unimplemented, with its name, if `use` needs one of the features that `backend` lacks.
absl::Status CheckFeatures(std::string_view backend, FeatureSet lacking, const FeatureUse& use);

}  // namespace quire
