// Derives a model's attention from its Hugging Face config.json.

#include <algorithm>
#include <cmath>
#include <initializer_list>
#include <utility>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "model/config_fields.h"
#include "model/model_shape.h"
#include "util/status_macros.h"
#include "util/text_file.h"

namespace quire {
namespace {

constexpr int32_t kMaxHeads = 4096;
constexpr int32_t kMaxDim = 1 << 20;
constexpr int32_t kMaxWindow = 1 << 30;

using Names = std::initializer_list<const char*>;

// A file leaves out what its family takes for granted.
void AddFamilyDefaults(const std::string& family, ConfigFields& fields) {
  const auto add = [&](std::initializer_list<std::pair<const char*, const char*>> defaults) {
    for (const auto& [name, value] : defaults) fields.SetDefault(name, value);
  };
  const bool gemma3 = family == "gemma3" || family == "gemma3_text";
  if (family == "gemma2" || gemma3) {
    add({{"num_hidden_layers", "26"},
         {"num_attention_heads", "8"},
         {"num_key_value_heads", "4"},
         {"head_dim", "256"},
         {"query_pre_attn_scalar", "256"},
         {"sliding_window", "4096"},
         {"sliding_window_pattern", gemma3 ? "6" : "2"}});
  }
  if (family == "gemma2") add({{"attn_logit_softcapping", "50"}});
  if (family == "gpt_oss") {
    add({{"head_dim", "64"}, {"sliding_window", "128"}, {"sliding_window_pattern", "2"}});
  }
  if (family == "cohere2") add({{"sliding_window", "4096"}, {"sliding_window_pattern", "4"}});
  if (family.starts_with("qwen")) add({{"use_sliding_window", "false"}});
  if (family == "falcon" || family == "gpt_bigcode") add({{"multi_query", "true"}});
}

// Serving such a model as if it had plain attention would give wrong sizes and wrong results.
absl::Status RefuseOtherAttention(const ConfigFields& fields) {
  for (const auto& [name, what] : std::initializer_list<std::pair<const char*, const char*>>{
           {"attention_chunk_size", "chunked attention"},
           {"index_topk", "sparse attention"},
           {"attn_layer_period", "layers without attention"},
           {"hybrid_override_pattern", "layers without attention"},
           {"full_attention_interval", "linear attention"}}) {
    if (fields.Has(name)) {
      return absl::UnimplementedError(absl::StrFormat(
          "%s means that the model has %s; only full, sliding-window and latent attention are "
          "supported",
          name, what));
    }
  }
  return absl::OkStatus();
}

// `spellings` are the names that different families give to one number.
std::optional<int32_t> Count(ConfigFields& fields, Names spellings, int32_t max) {
  for (const char* name : spellings) {
    if (fields.Has(name)) return fields.Integer(name, 1, max);
  }
  return std::nullopt;
}

absl::StatusOr<int32_t> RequiredCount(ConfigFields& fields, Names spellings, int32_t max) {
  const std::optional<int32_t> count = Count(fields, spellings, max);
  QUIRE_RETURN_IF_ERROR(fields.status());
  if (count) return *count;
  return absl::InvalidArgumentError(absl::StrFormat(
      "%s is missing; give the config.json of a decoder model", *spellings.begin()));
}

// DeepSeek multiplies its scale by the square of YaRN's magnitude correction.
double YarnGain(ConfigFields& fields) {
  const std::string rope = fields.Has("rope_scaling.factor") ? "rope_scaling." : "rope_parameters.";
  const double factor = std::max(fields.Number(rope + "factor").value_or(1), 1.0);
  const double strength = fields.Number(rope + "mscale_all_dim").value_or(0);
  return std::pow(1 + 0.1 * strength * std::log(factor), 2);
}

absl::Status ReadLatentHeads(ConfigFields& fields, ModelGroup& group) {
  QUIRE_ASSIGN_OR_RETURN(const int32_t rank, RequiredCount(fields, {"kv_lora_rank"}, kMaxDim));
  QUIRE_ASSIGN_OR_RETURN(const int32_t rope, RequiredCount(fields, {"qk_rope_head_dim"}, kMaxDim));
  QUIRE_ASSIGN_OR_RETURN(const int32_t rest, RequiredCount(fields, {"qk_nope_head_dim"}, kMaxDim));
  group.config.latent = true;
  group.config.kv_heads = 1;
  group.config.key_dim = rank + rope;
  group.config.value_dim = rank;
  group.scale = static_cast<float>(YarnGain(fields) / std::sqrt(rest + rope));
  return absl::OkStatus();
}

absl::Status ReadGroupedHeads(ConfigFields& fields, ModelGroup& group) {
  AttentionConfig& config = group.config;
  const bool one_kv_head = fields.Flag("multi_query").value_or(false) &&
                           !fields.Flag("new_decoder_architecture").value_or(false);
  config.kv_heads = one_kv_head ? 1
                                : Count(fields, {"num_key_value_heads", "num_kv_heads"}, kMaxHeads)
                                      .value_or(config.query_heads);
  if (config.query_heads % config.kv_heads != 0) {
    return absl::InvalidArgumentError(
        absl::StrFormat("num_attention_heads is %d, but must be a multiple of "
                        "num_key_value_heads, which is %d",
                        config.query_heads, config.kv_heads));
  }

  if (const std::optional<int32_t> dim = Count(fields, {"head_dim"}, kMaxDim)) {
    config.key_dim = *dim;
  } else {
    QUIRE_ASSIGN_OR_RETURN(const int32_t width,
                           RequiredCount(fields, {"hidden_size", "n_embd", "d_model"}, kMaxDim));
    if (width % config.query_heads != 0) {
      return absl::InvalidArgumentError(
          absl::StrFormat("hidden_size %d does not divide among %d heads; add head_dim", width,
                          config.query_heads));
    }
    config.key_dim = width / config.query_heads;
  }
  config.value_dim = Count(fields, {"v_head_dim"}, kMaxDim).value_or(config.key_dim);
  const double divisor = fields.Number("query_pre_attn_scalar").value_or(config.key_dim);
  group.scale =
      static_cast<float>(fields.Number("attention_multiplier").value_or(1 / std::sqrt(divisor)));
  return absl::OkStatus();
}

// With more ranks than KV heads, several ranks hold a copy of one head.
absl::Status KeepOneRank(int32_t ranks, AttentionConfig& config) {
  if (ranks < 1 || config.query_heads % ranks != 0 ||
      (config.kv_heads % ranks != 0 && ranks % config.kv_heads != 0)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "a tensor-parallel size of %d does not divide %d query heads and %d KV heads; choose one "
        "that does",
        ranks, config.query_heads, config.kv_heads));
  }
  config.query_heads /= ranks;
  config.kv_heads = std::max(1, config.kv_heads / ranks);
  return absl::OkStatus();
}

// For each layer, how many keys a query sees, its own included; 0 for all of them.
absl::StatusOr<std::vector<int32_t>> ReadWindows(ConfigFields& fields, int32_t layers) {
  const int32_t window = fields.Flag("use_sliding_window").value_or(true)
                             ? fields.Integer("sliding_window", 0, kMaxWindow).value_or(0)
                             : 0;
  const std::vector<std::string> types = fields.List("layer_types");
  std::vector<int32_t> windows(layers, window);
  if (types.empty()) {
    const std::optional<int32_t> period =
        Count(fields, {"_sliding_window_pattern", "sliding_window_pattern"}, kMaxModelLayers);
    const int32_t first = fields.Integer("max_window_layers", 0, kMaxModelLayers).value_or(0);
    for (int32_t layer = 0; layer < layers; ++layer) {
      if (layer < first || (period && (layer + 1) % *period == 0)) windows[layer] = 0;
    }
    return windows;
  }

  if (std::ssize(types) < layers) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "layer_types has %d entries, but num_hidden_layers is %d", types.size(), layers));
  }
  for (int32_t layer = 0; layer < layers; ++layer) {
    if (types[layer] == "full_attention") {
      windows[layer] = 0;
    } else if (types[layer] != "sliding_attention") {
      return absl::UnimplementedError(absl::StrFormat(
          "layer_types[%d] is \"%s\"; only full_attention and sliding_attention are supported",
          layer, Printable(types[layer].substr(0, 80))));
    } else if (window == 0) {
      QUIRE_RETURN_IF_ERROR(fields.status());
      return absl::InvalidArgumentError(absl::StrFormat(
          "layer_types[%d] is sliding_attention, but no sliding_window is in use; add one", layer));
    }
  }
  return windows;
}

// What all layers have in common, which is everything but the window.
absl::StatusOr<ModelGroup> ReadLayerShape(ConfigFields& fields, const ModelOptions& options) {
  ModelGroup group = {.config = {.query_type = options.query_type,
                                 .kv_type = options.kv_type.value_or(options.query_type),
                                 .page_size = options.page_size}};
  QUIRE_ASSIGN_OR_RETURN(group.config.query_heads,
                         RequiredCount(fields, {"num_attention_heads", "n_head"}, kMaxHeads));
  QUIRE_RETURN_IF_ERROR(fields.Has("kv_lora_rank") ? ReadLatentHeads(fields, group)
                                                   : ReadGroupedHeads(fields, group));
  QUIRE_RETURN_IF_ERROR(fields.status());
  if (!std::isnormal(group.scale)) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "the softmax scale comes to %g; check query_pre_attn_scalar, attention_multiplier and "
        "rope_scaling",
        group.scale));
  }
  QUIRE_RETURN_IF_ERROR(KeepOneRank(options.tensor_parallel, group.config));
  group.soft_cap = static_cast<float>(fields.Number("attn_logit_softcapping").value_or(0));
  group.has_sinks = fields.Text("model_type") == "gpt_oss";
  return group;
}

absl::StatusOr<std::vector<ModelGroup>> ReadGroups(std::string_view text,
                                                   const ModelOptions& options) {
  QUIRE_ASSIGN_OR_RETURN(ConfigFields fields, ConfigFields::Parse(text));
  AddFamilyDefaults(fields.Text("model_type").value_or(""), fields);
  QUIRE_RETURN_IF_ERROR(RefuseOtherAttention(fields));
  QUIRE_ASSIGN_OR_RETURN(const ModelGroup common, ReadLayerShape(fields, options));
  QUIRE_ASSIGN_OR_RETURN(const int32_t layers,
                         RequiredCount(fields, {"num_hidden_layers", "n_layer"}, kMaxModelLayers));
  QUIRE_ASSIGN_OR_RETURN(std::vector<int32_t> windows, ReadWindows(fields, layers));
  QUIRE_RETURN_IF_ERROR(fields.status());
  if (options.layers < 0 || options.layers > layers) {
    return absl::InvalidArgumentError(absl::StrFormat(
        "%d layers were asked for, but the model has %d; ask for fewer", options.layers, layers));
  }
  if (options.layers > 0) windows.resize(options.layers);

  std::vector<ModelGroup> groups;
  for (int32_t layer = 0; layer < std::ssize(windows); ++layer) {
    const Window window = {.left = windows[layer] - 1};
    auto group = std::find_if(groups.begin(), groups.end(),
                              [&](const ModelGroup& seen) { return seen.config.window == window; });
    if (group == groups.end()) {
      group = groups.insert(group, common);
      group->config.window = window;
    }
    group->layers.push_back(layer);
  }
  return groups;
}

}  // namespace

absl::StatusOr<ModelShape> ParseModelConfig(std::string_view text, const std::string& name,
                                            const ModelOptions& options) {
  absl::StatusOr<std::vector<ModelGroup>> groups = ReadGroups(text, options);
  if (!groups.ok()) {
    return absl::Status(groups.status().code(),
                        absl::StrCat(Printable(name), ": ", groups.status().message()));
  }
  // A path may hold any bytes, but the name goes into protobuf and JSON strings.
  return ModelShape{.name = DecodeText(name).value_or(""), .groups = *std::move(groups)};
}

}  // namespace quire
