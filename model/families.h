// The kinds of model whose config.json Quire reads.

#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "absl/status/statusor.h"
#include "model/config_fields.h"
#include "model/layers.h"

namespace quire {

struct ModelLayers {
  Layers layers;
  std::vector<int32_t> placeholder_ids;
};

// Reads a config by the rules of its model_type, or as a stated shape if it has none.
// Unimplemented for a type that no table lists.
absl::StatusOr<ModelLayers> ReadLayers(ConfigFields fields);

// Every model_type that ReadLayers takes.
std::vector<std::string> ModelTypes();

}  // namespace quire
