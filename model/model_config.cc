#include "model/model_config.h"

#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "model/families.h"
#include "util/errors.h"
#include "util/printable.h"
#include "util/status_macros.h"

namespace quire {
namespace {

// The fields of each model's config.json that bear on attention.
struct Preset {
  const char* name;
  const char* fields;
};

constexpr const char* kGptOss120b =
    "model_type=gpt_oss num_hidden_layers=36 num_attention_heads=64";
constexpr const char* kGemma3 =
    "model_type=gemma3_text num_hidden_layers=62 num_attention_heads=32 num_key_value_heads=16 "
    "head_dim=128 query_pre_attn_scalar=168 sliding_window=1024 image_token_id=262144";

constexpr Preset kPresets[] = {
    {"tiny", "num_hidden_layers=2 num_attention_heads=4 num_key_value_heads=2 head_dim=64"},
    {"tiny-hybrid",
     "model_type=gpt_oss num_hidden_layers=2 num_attention_heads=4 num_key_value_heads=2 "
     "sliding_window=32"},
    {"tiny-mla",
     "num_hidden_layers=2 num_attention_heads=4 kv_lora_rank=512 qk_nope_head_dim=128 "
     "qk_rope_head_dim=64"},
    {"tiny-linear",
     "num_hidden_layers=4 num_attention_heads=4 num_key_value_heads=2 head_dim=64 "
     "layer_types=linear_attention,full_attention"},
    {"tiny-shared",
     "model_type=gemma3n_text num_hidden_layers=4 num_attention_heads=4 head_dim=64 "
     "sliding_window=32 num_kv_shared_layers=2 "
     "layer_types=sliding_attention,full_attention,sliding_attention,full_attention"},
    {"tiny-vision",
     "num_hidden_layers=2 num_attention_heads=4 num_key_value_heads=2 head_dim=64 "
     "image_token_id=9"},
    {"tiny-chunks",
     "model_type=llama4_text num_hidden_layers=2 num_attention_heads=4 num_key_value_heads=2 "
     "head_dim=64 attention_chunk_size=32 no_rope_layer_interval=2"},
    {"llama-3-8b", "model_type=llama num_key_value_heads=8"},
    {"deepseek-v3",
     "model_type=deepseek_v3 num_hidden_layers=61 num_attention_heads=128 kv_lora_rank=512 "
     "qk_nope_head_dim=128 qk_rope_head_dim=64 rope_scaling.type=yarn rope_scaling.factor=40 "
     "rope_scaling.mscale_all_dim=1"},
    {"gpt-oss", kGptOss120b},
    {"gpt-oss-20b", "model_type=gpt_oss num_hidden_layers=24 num_attention_heads=64"},
    {"gpt-oss-120b", kGptOss120b},
    {"gemma-3", kGemma3},
    {"gemma-3-27b", kGemma3},
};

absl::Status CheckLayer(const LayerShape& shape, int32_t layer) {
  if (shape.query_heads % shape.kv_heads != 0) {
    return InvalidArgument(
        "num_attention_heads is %d, but must be a multiple of num_key_value_heads, which is %d",
        shape.query_heads, shape.kv_heads);
  }
  if (shape.kind == LayerKind::kWindow && shape.window == 0) {
    return InvalidArgument(
        "layer %d is sliding_attention, but no sliding_window is in use; add one", layer);
  }
  if (shape.kind == LayerKind::kChunk && shape.chunk == 0) {
    return InvalidArgument(
        "layer %d is chunked_attention, but no attention_chunk_size is in use; add one", layer);
  }
  if (!std::isnormal(static_cast<float>(shape.scale))) {
    return InvalidArgument(
        "the softmax scale comes to %g; check scale, query_pre_attn_scalar, attention_multiplier "
        "and rope_scaling",
        shape.scale);
  }
  return absl::OkStatus();
}

// One rank's share, without its layers. With more ranks than KV heads, several hold a copy of one.
absl::StatusOr<ModelGroup> ToGroup(const LayerShape& shape, const ModelOptions& options) {
  const int32_t ranks = options.tensor_parallel;
  if (ranks < 1 || shape.query_heads % ranks != 0 ||
      (shape.kv_heads % ranks != 0 && ranks % shape.kv_heads != 0)) {
    return InvalidArgument(
        "a tensor-parallel size of %d does not divide %d query heads and %d KV heads; choose one "
        "that does",
        ranks, shape.query_heads, shape.kv_heads);
  }
  const int32_t chunk = shape.kind == LayerKind::kChunk ? shape.chunk : 0;
  const int32_t left = (shape.kind == LayerKind::kWindow ? shape.window : chunk) - 1;
  return ModelGroup{.config = {.query_heads = shape.query_heads / ranks,
                               .kv_heads = std::max(1, shape.kv_heads / ranks),
                               .key_dim = shape.key_dim,
                               .value_dim = shape.value_dim,
                               .latent = shape.latent,
                               .query_type = options.query_type,
                               .kv_type = options.kv_type.value_or(options.query_type),
                               .page_size = options.page_size,
                               .window = {.left = left}},
                    .scale = static_cast<float>(shape.scale),
                    .soft_cap = static_cast<float>(shape.soft_cap),
                    .has_sinks = shape.has_sinks,
                    .chunk = chunk,
                    .sees_spans = shape.sees_spans};
}

// Adds the next layer, which attends as `alike` does.
absl::Status AddLayer(ModelGroup alike, std::optional<int32_t> keys_from, ModelShape& model) {
  const int32_t layer = model.num_layers();
  auto group = std::ranges::find_if(model.groups, [&](const ModelGroup& known) {
    return known.config == alike.config && known.scale == alike.scale &&
           known.soft_cap == alike.soft_cap && known.has_sinks == alike.has_sinks &&
           known.chunk == alike.chunk && known.sees_spans == alike.sees_spans;
  });
  if (!keys_from) {
    if (group == model.groups.end()) group = model.groups.insert(group, std::move(alike));
    group->layers.push_back(layer);
  } else if (group != model.groups.end() && std::ranges::count(group->layers, *keys_from) > 0) {
    model.borrowed_keys[layer] = *keys_from;
  } else {
    return InvalidArgument(
        "layer %d has keys_from %d, but must name an earlier layer that attends alike and stores "
        "its own keys",
        layer, *keys_from);
  }
  return absl::OkStatus();
}

absl::StatusOr<ModelShape> ReadShape(ConfigFields fields, const ModelOptions& options) {
  QUIRE_ASSIGN_OR_RETURN(ModelLayers read, ReadLayers(std::move(fields)));
  if (std::ssize(read.layers) > kMaxModelLayers) {
    return InvalidArgument("the model has more than %d layers, which is the limit",
                           kMaxModelLayers);
  }
  if (options.layers < 0 || options.layers > std::ssize(read.layers)) {
    return InvalidArgument("%d layers were asked for, but the model has %d; ask for fewer",
                           options.layers, read.layers.size());
  }
  if (options.layers > 0) read.layers.resize(options.layers);

  ModelShape model = {.name = {}, .placeholder_ids = std::move(read.placeholder_ids)};
  for (const LayerShape& shape : read.layers) {
    if (shape.kind == LayerKind::kNoAttention) {
      model.without_attention.push_back(model.num_layers());
      continue;
    }
    QUIRE_RETURN_IF_ERROR(CheckLayer(shape, model.num_layers()));
    QUIRE_ASSIGN_OR_RETURN(ModelGroup group, ToGroup(shape, options));
    if (model.placeholder_ids.empty()) group.sees_spans = false;
    QUIRE_RETURN_IF_ERROR(AddLayer(std::move(group), shape.keys_from, model));
  }
  if (model.groups.empty()) {
    return InvalidArgument("none of its %s%d layers has attention, so there is nothing to serve",
                           options.layers > 0 ? "first " : "", read.layers.size());
  }
  return model;
}

}  // namespace

absl::StatusOr<ModelShape> ReadModel(ConfigFields fields, const std::string& name,
                                     const ModelOptions& options) {
  absl::StatusOr<ModelShape> model = ReadShape(std::move(fields), options);
  if (!model.ok()) {
    return absl::Status(model.status().code(),
                        absl::StrCat(Printable(name), ": ", model.status().message()));
  }
  model->name = name;
  return model;
}

std::optional<ConfigFields> FindPreset(std::string_view name) {
  for (const Preset& preset : kPresets) {
    if (!absl::EqualsIgnoreCase(std::string(name), preset.name)) continue;
    ConfigFields fields;
    fields.AddDefaults(preset.fields);
    return fields;
  }
  return std::nullopt;
}

std::vector<std::string> ModelPresets() {
  std::vector<std::string> names;
  for (const Preset& preset : kPresets) names.emplace_back(preset.name);
  return names;
}

}  // namespace quire
