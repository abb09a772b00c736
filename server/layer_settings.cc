#include "server/layer_settings.h"

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "server/operands.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace quire {

LayerSettings::LayerSettings(const ModelShape& model) : model_(model), layers_(model.num_layers()) {
  for (const int32_t layer : model.AttentionLayers()) layers_[layer] = WithDefaults({}, layer);
}

absl::Status LayerSettings::Validate(const v1::ConfigureLayer& request) const {
  const int32_t layer = request.layer();
  QUIRE_RETURN_IF_ERROR(CheckAttends(layer));
  if (model_.KeysOf(layer) != layer &&
      request.key_scales_size() + request.value_scales_size() > 0) {
    return InvalidArgument(
        "layer %d borrows the keys of layer %d; give key_scales and value_scales to that one",
        layer, model_.KeysOf(layer));
  }
  return ValidateLayer(request, model_.GroupOf(layer).config);
}

void LayerSettings::Set(const v1::ConfigureLayer& request) {
  layers_[request.layer()] = WithDefaults(request, request.layer());
  for (const auto& [layer, source] : model_.borrowed_keys) {
    *layers_[layer].mutable_key_scales() = layers_[source].key_scales();
    *layers_[layer].mutable_value_scales() = layers_[source].value_scales();
  }
  key_.reset();
}

absl::StatusOr<const v1::ConfigureLayer*> LayerSettings::Find(int32_t layer) const {
  QUIRE_RETURN_IF_ERROR(CheckAttends(layer));
  if (model_.GroupOf(layer).has_sinks && layers_[layer].scores().sinks().empty()) {
    return absl::FailedPreconditionError(absl::StrFormat(
        "layer %d has sinks; supply them through ConfigureLayer before the first Admit", layer));
  }
  return &layers_[layer];
}

const std::string& LayerSettings::Key() const {
  if (key_) return *key_;
  std::string& key = key_.emplace();
  for (const int32_t layer : model_.AttentionLayers()) {
    const std::string encoded = layers_[layer].SerializeAsString();
    if (encoded == WithDefaults({}, layer).SerializeAsString()) continue;
    absl::StrAppend(&key, encoded.size(), ":", encoded);
  }
  return key;
}

absl::Status LayerSettings::CheckAttends(int32_t layer) const {
  if (model_.Attends(layer)) return absl::OkStatus();
  if (layer >= 0 && layer < std::ssize(layers_)) {
    return InvalidArgument("layer is %d, which has no attention in this model; leave it out",
                           layer);
  }
  return InvalidArgument("layer is %d, but must be from 0 to %d", layer, layers_.size() - 1);
}

v1::ConfigureLayer LayerSettings::WithDefaults(v1::ConfigureLayer settings, int32_t layer) const {
  const ModelGroup& group = model_.GroupOf(layer);
  settings.DiscardUnknownFields();
  settings.set_layer(layer);
  v1::ScoreOptions& scores = *settings.mutable_scores();
  if (!scores.has_scale()) scores.set_scale(group.scale);
  if (!scores.has_soft_cap()) scores.set_soft_cap(group.soft_cap);
  return settings;
}

}  // namespace quire
