// What a session has said of its layers through ConfigureLayer.

#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "absl/status/status.h"
#include "absl/status/statusor.h"
#include "model/model_shape.h"
#include "quire/v1/attention.pb.h"

namespace quire {

// Not thread-safe.
class LayerSettings {
 public:
  explicit LayerSettings(const ModelShape& model);  // It outlives the settings.

  absl::Status Validate(const v1::ConfigureLayer& request) const;
  // REQUIRES: Validate(request) is OK.
  void Set(const v1::ConfigureLayer& request);

  // What `layer` attends with, until the next Set: the model's scale and cap are filled in, and so
  // are the FP8 scales of borrowed keys. Refuses a layer that has no attention or lacks its sinks.
  absl::StatusOr<const v1::ConfigureLayer*> Find(int32_t layer) const;

  // Equal for two sessions only if all their settings are, since a layer's output makes the next
  // one's keys. Empty for the model's own, so that such a session takes a library's exports.
  const std::string& Key() const;

 private:
  absl::Status CheckAttends(int32_t layer) const;
  v1::ConfigureLayer WithDefaults(v1::ConfigureLayer settings, int32_t layer) const;

  const ModelShape& model_;
  std::vector<v1::ConfigureLayer> layers_;
  mutable std::optional<std::string> key_;  // Made when it is asked for, and not for each layer.
};

}  // namespace quire
