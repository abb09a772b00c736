// The C functions for models.

#include <cstddef>
#include <optional>
#include <span>
#include <string>
#include <utility>

#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "capi/boundary.h"
#include "capi/convert.h"
#include "capi/structs.h"
#include "model/families.h"
#include "model/model_config.h"
#include "quire.h"
#include "util/errors.h"
#include "util/printable.h"
#include "util/status_macros.h"

using quire::capi::Call;

struct quire_model {
  quire::ModelShape shape;
  std::string description;
};

namespace {

absl::StatusOr<quire::ConfigFields> ToFields(const char* name, const quire_field* given,
                                             size_t count) {
  if (given == nullptr) {
    if (std::optional<quire::ConfigFields> preset = quire::FindPreset(name)) return *preset;
    return absl::NotFoundError(absl::StrFormat("no preset is named \"%s\"; there are %s",
                                               quire::Printable(name),
                                               absl::StrJoin(quire::ModelPresets(), ", ")));
  }
  quire::ConfigFields fields;
  for (const quire_field& field : std::span(given, count)) {
    if (field.name == nullptr) {
      return quire::InvalidArgument("fields[%d].name is null", &field - given);
    }
    fields.Add(field.name, field.value ? std::optional(field.value) : std::nullopt);
  }
  return fields;
}

quire_model_layer ToLayer(const quire::ModelShape& model, int32_t index) {
  if (!model.Attends(index)) return {};
  const quire::ModelGroup& group = model.GroupOf(index);
  return {.struct_size = sizeof(quire_model_layer),
          .query_heads = group.config.query_heads,
          .kv_heads = group.config.kv_heads,
          .key_dim = group.config.key_dim,
          .value_dim = group.config.value_dim,
          .latent = group.config.latent ? 1 : 0,
          .window_left = group.config.window.left,
          .scale = group.scale,
          .soft_cap = group.soft_cap,
          .has_sinks = group.has_sinks ? 1 : 0,
          .keys_from = model.KeysOf(index),
          .chunk = group.chunk};
}

}  // namespace

quire_status quire_model_create(const char* name, const quire_field* fields, size_t num_fields,
                                const quire_model_options* options, quire_model** model,
                                quire_error* error) {
  return Call(error, {{"name", name}, {"model", model}}, [&]() -> absl::Status {
    QUIRE_ASSIGN_OR_RETURN(const auto given, quire::capi::ReadInput("options", options));
    QUIRE_ASSIGN_OR_RETURN(quire::ConfigFields config, ToFields(name, fields, num_fields));
    QUIRE_ASSIGN_OR_RETURN(
        const quire::ModelShape shape,
        quire::ReadModel(std::move(config), name,
                         {.layers = given.layers,
                          .tensor_parallel = quire::capi::OrDefault(given.tensor_parallel, 1)}));
    *model = new quire_model{shape, Describe(shape)};
    return absl::OkStatus();
  });
}

void quire_model_destroy(quire_model* model) { delete model; }

int32_t quire_model_num_layers(const quire_model* model) {
  return model != nullptr ? model->shape.num_layers() : 0;
}

quire_status quire_model_get_layer(const quire_model* model, int32_t index,
                                   quire_model_layer* layer, quire_error* error) {
  return Call(error, {{"model", model}, {"layer", layer}}, [&] {
    if (index < 0 || index >= model->shape.num_layers()) {
      return quire::InvalidArgument("index is %d, but the layers are 0 to %d", index,
                                    model->shape.num_layers() - 1);
    }
    const quire_model_layer found = ToLayer(model->shape, index);
    if (found.chunk != 0 && layer->struct_size <= offsetof(quire_model_layer, chunk)) {
      return quire::Unimplemented(
          "layer %d attends in chunks, for which a struct_size of %d has no room; build with a "
          "later quire.h",
          index, layer->struct_size);
    }
    return quire::capi::WriteOutput("layer", found, layer);
  });
}

const int32_t* quire_model_placeholder_ids(const quire_model* model, size_t* count) {
  if (count != nullptr) *count = model != nullptr ? model->shape.placeholder_ids.size() : 0;
  return model != nullptr ? model->shape.placeholder_ids.data() : nullptr;
}

const char* quire_model_describe(const quire_model* model) {
  return model != nullptr ? model->description.c_str() : "";
}

const char* quire_model_types() {
  static const auto* const kTypes = new std::string(absl::StrJoin(quire::ModelTypes(), " "));
  return kTypes->c_str();
}
