#include "proto/convert.h"

#include <algorithm>
#include <vector>

#include "absl/strings/str_format.h"
#include "util/errors.h"
#include "util/status_macros.h"

namespace quire {
namespace {

absl::Status CheckLayerNumbers(const ModelShape& model) {
  std::vector<int32_t> storing;
  for (const ModelGroup& group : model.groups) {
    storing.insert(storing.end(), group.layers.begin(), group.layers.end());
  }
  std::vector<int32_t> layers = storing;
  layers.insert(layers.end(), model.without_attention.begin(), model.without_attention.end());
  for (const auto& [layer, source] : model.borrowed_keys) {
    if (std::find(storing.begin(), storing.end(), source) == storing.end()) {
      return InvalidArgument("model.borrowed_keys[%d] is %d, which stores no keys", layer, source);
    }
    layers.push_back(layer);
  }
  std::sort(layers.begin(), layers.end());
  for (int32_t layer = 0; layer < std::ssize(layers); ++layer) {
    if (layers[layer] != layer) {
      return InvalidArgument("model must name each of layers 0 to %d once", layers.size() - 1);
    }
  }
  return absl::OkStatus();
}

}  // namespace

v1::DataType ToProto(DType type) {
  switch (type) {
    case DType::kFloat16:
      return v1::DATA_TYPE_FLOAT16;
    case DType::kBFloat16:
      return v1::DATA_TYPE_BFLOAT16;
    case DType::kFloat32:
      return v1::DATA_TYPE_FLOAT32;
    case DType::kFloat8E4M3:
      return v1::DATA_TYPE_FLOAT8_E4M3;
  }
  return v1::DATA_TYPE_UNSPECIFIED;
}

v1::AttentionShape ToProto(const AttentionConfig& config) {
  v1::AttentionShape shape;
  shape.set_query_heads(config.query_heads);
  shape.set_kv_heads(config.kv_heads);
  shape.set_key_dim(config.key_dim);
  shape.set_value_dim(config.value_dim);
  shape.set_latent(config.latent);
  shape.set_data_type(ToProto(config.query_type));
  shape.set_causal(config.causal);
  if (config.window.left >= 0) shape.set_window_left(config.window.left);
  if (config.window.right >= 0) shape.set_window_right(config.window.right);
  return shape;
}

v1::Model ToProto(const ModelShape& model) {
  v1::Model message;
  message.set_name(model.name);
  for (const ModelGroup& group : model.groups) {
    v1::LayerGroup& entry = *message.add_groups();
    *entry.mutable_shape() = ToProto(group.config);
    entry.set_cache_type(ToProto(group.config.kv_type));
    entry.set_page_size(group.config.page_size);
    entry.set_scale(group.scale);
    entry.set_soft_cap(group.soft_cap);
    entry.set_has_sinks(group.has_sinks);
    entry.set_chunk(group.chunk);
    entry.set_sees_spans(group.sees_spans);
    entry.set_batch_invariant(group.config.batch_invariant);
    entry.mutable_layers()->Add(group.layers.begin(), group.layers.end());
  }
  message.mutable_borrowed_keys()->insert(model.borrowed_keys.begin(), model.borrowed_keys.end());
  *message.mutable_without_attention() = {model.without_attention.begin(),
                                          model.without_attention.end()};
  *message.mutable_placeholder_ids() = {model.placeholder_ids.begin(), model.placeholder_ids.end()};
  return message;
}

absl::StatusOr<DType> FromProto(v1::DataType type, const std::string& field) {
  if (type == v1::DATA_TYPE_UNSPECIFIED) return DType::kBFloat16;
  for (DType known : {DType::kFloat16, DType::kBFloat16, DType::kFloat32, DType::kFloat8E4M3}) {
    if (ToProto(known) == type) return known;
  }
  return absl::InvalidArgumentError(
      absl::StrFormat("%s is %d, which is not a value of DataType", field, static_cast<int>(type)));
}

absl::StatusOr<AttentionConfig> FromProto(const v1::AttentionShape& shape) {
  QUIRE_ASSIGN_OR_RETURN(const DType type, FromProto(shape.data_type(), "shape.data_type"));
  return AttentionConfig{.query_heads = shape.query_heads(),
                         .kv_heads = shape.kv_heads(),
                         .key_dim = shape.key_dim(),
                         .value_dim = shape.value_dim() == 0 ? shape.key_dim() : shape.value_dim(),
                         .latent = shape.latent(),
                         .query_type = type,
                         .kv_type = type,
                         .causal = shape.causal(),
                         .window = {.left = shape.has_window_left() ? shape.window_left() : -1,
                                    .right = shape.has_window_right() ? shape.window_right() : -1}};
}

absl::StatusOr<ModelShape> FromProto(const v1::Model& model) {
  ModelShape shape = {
      .name = model.name(),
      .without_attention = {model.without_attention().begin(), model.without_attention().end()},
      .placeholder_ids = {model.placeholder_ids().begin(), model.placeholder_ids().end()}};
  for (const auto& [layer, source] : model.borrowed_keys()) shape.borrowed_keys[layer] = source;
  std::sort(shape.without_attention.begin(), shape.without_attention.end());
  for (const v1::LayerGroup& entry : model.groups()) {
    ModelGroup group = {.layers = {entry.layers().begin(), entry.layers().end()},
                        .scale = entry.scale(),
                        .soft_cap = entry.soft_cap(),
                        .has_sinks = entry.has_sinks(),
                        .chunk = entry.chunk(),
                        .sees_spans = entry.sees_spans()};
    QUIRE_ASSIGN_OR_RETURN(group.config, FromProto(entry.shape()));
    QUIRE_ASSIGN_OR_RETURN(group.config.kv_type, FromProto(entry.cache_type(), "cache_type"));
    group.config.page_size = entry.page_size();
    group.config.batch_invariant = entry.batch_invariant();
    shape.groups.push_back(std::move(group));
  }
  QUIRE_RETURN_IF_ERROR(CheckLayerNumbers(shape));
  return shape;
}

void SetStatus(const absl::Status& status, v1::SessionResponse& response) {
  response.set_code(static_cast<int32_t>(status.code()));
  response.set_message(std::string(status.message()));
  if (!status.ok()) response.clear_result();
}

absl::Status StatusOf(const v1::SessionResponse& response) {
  return {static_cast<absl::StatusCode>(response.code()), response.message()};
}

}  // namespace quire
