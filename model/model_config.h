// Derives a model's shape from the fields of its config, however they were parsed.

#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "absl/status/statusor.h"
#include "model/config_fields.h"
#include "model/model_shape.h"

namespace quire {

// `name` names the shape, and the config in errors.
absl::StatusOr<ModelShape> ReadModel(ConfigFields fields, const std::string& name,
                                     const ModelOptions& options);

// The config of one of ModelPresets(), in any letter case.
std::optional<ConfigFields> FindPreset(std::string_view name);

}  // namespace quire
