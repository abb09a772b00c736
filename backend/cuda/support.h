#pragma once

#include <string>
#include <vector>

#include "absl/status/status.h"
#include "quire/types.h"

namespace quire {

// Whether the `cuda` backend computes `config`. Needs neither a toolkit nor a device, so that an
// engine can ask before it touches one. REQUIRES: `config` is valid.
absl::Status CudaSupports(const AttentionConfig& config);

// What the catalog has for one generation of cards.
struct CardSupport {
  int capability = 0;
  std::string names;
  std::vector<std::string> features;
  std::vector<std::string> kernels;
  bool has_been_run = false;
};

std::vector<CardSupport> CudaCards();

}  // namespace quire
