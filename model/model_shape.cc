#include "model/model_shape.h"

#include <algorithm>
#include <filesystem>
#include <system_error>

#include "absl/strings/match.h"
#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "absl/strings/str_join.h"
#include "util/status_macros.h"
#include "util/text_file.h"

namespace quire {
namespace {

constexpr size_t kMaxConfigBytes = 4 << 20;

// The fields of each model's config.json that bear on attention.
struct Preset {
  const char* name;
  const char* config;
};

constexpr const char* kGptOss120b = R"({"model_type": "gpt_oss", "num_hidden_layers": 36,
    "num_attention_heads": 64, "num_key_value_heads": 8})";
constexpr const char* kGemma3 = R"({"model_type": "gemma3_text", "num_hidden_layers": 62,
    "num_attention_heads": 32, "num_key_value_heads": 16, "head_dim": 128,
    "query_pre_attn_scalar": 168, "sliding_window": 1024})";

constexpr Preset kPresets[] = {
    {"tiny", R"({"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2,
        "head_dim": 64})"},
    {"tiny-hybrid", R"({"model_type": "gpt_oss", "num_hidden_layers": 2, "num_attention_heads": 4,
        "num_key_value_heads": 2, "sliding_window": 32})"},
    {"tiny-mla", R"({"num_hidden_layers": 2, "num_attention_heads": 4, "kv_lora_rank": 512,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64})"},
    {"llama-3-8b", R"({"num_hidden_layers": 32, "num_attention_heads": 32,
        "num_key_value_heads": 8, "head_dim": 128})"},
    {"deepseek-v3", R"({"num_hidden_layers": 61, "num_attention_heads": 128, "kv_lora_rank": 512,
        "qk_nope_head_dim": 128, "qk_rope_head_dim": 64,
        "rope_scaling": {"factor": 40, "mscale_all_dim": 1}})"},
    {"gpt-oss", kGptOss120b},
    {"gpt-oss-20b", R"({"model_type": "gpt_oss", "num_hidden_layers": 24,
        "num_attention_heads": 64, "num_key_value_heads": 8})"},
    {"gpt-oss-120b", kGptOss120b},
    {"gemma-3", kGemma3},
    {"gemma-3-27b", kGemma3},
};

// As in "layers 0-4, 6". Evenly spaced ones are "layers 1, 3, ..., 35".
std::string Layers(const std::vector<int32_t>& layers) {
  if (layers.size() == 1) return absl::StrCat("layer ", layers[0]);
  const int32_t step = layers[1] - layers[0];
  const auto uneven = [step](int32_t layer, int32_t next) { return next - layer != step; };
  if (step > 1 && layers.size() > 4 && std::ranges::adjacent_find(layers, uneven) == layers.end()) {
    return absl::StrFormat("layers %d, %d, ..., %d", layers[0], layers[1], layers.back());
  }
  std::vector<std::string> runs;
  for (size_t first = 0, last = 0; first < layers.size(); first = ++last) {
    while (last + 1 < layers.size() && layers[last + 1] == layers[last] + 1) ++last;
    runs.push_back(first == last ? absl::StrCat(layers[first])
                                 : absl::StrCat(layers[first], "-", layers[last]));
  }
  return "layers " + absl::StrJoin(runs, ", ");
}

std::string Describe(const ModelGroup& group) {
  const AttentionConfig& config = group.config;
  std::string text = config.latent
                         ? absl::StrFormat("%d heads, latent", config.query_heads)
                         : absl::StrFormat("%d/%d heads,", config.query_heads, config.kv_heads);
  absl::StrAppend(&text, " dim ", config.key_dim);
  if (config.value_dim != config.key_dim) absl::StrAppend(&text, "/", config.value_dim);
  if (config.window.left >= 0) absl::StrAppend(&text, ", window ", config.window.left + 1);
  absl::StrAppendFormat(&text, ", scale %.4g", group.scale);
  if (group.soft_cap > 0) absl::StrAppend(&text, ", soft cap ", group.soft_cap);
  if (group.has_sinks) text += ", sinks";
  return text;
}

}  // namespace

int32_t ModelShape::num_layers() const {
  size_t count = borrowed_keys.size() + without_attention.size();
  for (const ModelGroup& group : groups) count += group.layers.size();
  return static_cast<int32_t>(count);
}

bool ModelShape::Attends(int32_t layer) const {
  return layer >= 0 && layer < num_layers() && std::ranges::count(without_attention, layer) == 0;
}

std::vector<int32_t> ModelShape::AttentionLayers() const {
  std::vector<int32_t> layers;
  for (int32_t layer = 0; layer < num_layers(); ++layer) {
    if (Attends(layer)) layers.push_back(layer);
  }
  return layers;
}

int32_t ModelShape::KeysOf(int32_t layer) const {
  const auto borrowed = borrowed_keys.find(layer);
  return borrowed == borrowed_keys.end() ? layer : borrowed->second;
}

const ModelGroup& ModelShape::GroupOf(int32_t layer) const {
  return *std::ranges::find_if(groups, [owner = KeysOf(layer)](const ModelGroup& group) {
    return std::ranges::count(group.layers, owner) > 0;
  });
}

std::string Describe(const ModelShape& model) {
  std::string text = absl::StrFormat("%s: %d layers", Printable(model.name), model.num_layers());
  for (const ModelGroup& group : model.groups) {
    absl::StrAppend(&text, "\n  ", Layers(group.layers), ": ", Describe(group));
  }
  std::map<int32_t, std::vector<int32_t>> borrowers;
  for (const auto& [layer, owner] : model.borrowed_keys) borrowers[owner].push_back(layer);
  for (const auto& [owner, layers] : borrowers) {
    absl::StrAppend(&text, "\n  ", Layers(layers), ": the keys of layer ", owner);
  }
  if (!model.without_attention.empty()) {
    absl::StrAppend(&text, "\n  ", Layers(model.without_attention), ": no attention");
  }
  if (!model.placeholder_ids.empty()) {
    absl::StrAppend(&text, "\n  placeholder ids: ", absl::StrJoin(model.placeholder_ids, ", "));
  }
  return text;
}

std::vector<std::string> ModelPresets() {
  std::vector<std::string> names;
  for (const Preset& preset : kPresets) names.emplace_back(preset.name);
  return names;
}

absl::StatusOr<ModelShape> LoadModel(const std::string& model, const ModelOptions& options) {
  for (const Preset& preset : kPresets) {
    if (absl::EqualsIgnoreCase(model, preset.name)) {
      return ParseModelConfig(preset.config, preset.name, options);
    }
  }
  std::error_code error;
  std::filesystem::path path = model;
  if (!std::filesystem::exists(path, error) && !error) {
    return absl::NotFoundError(
        absl::StrFormat("the model \"%s\" is neither a file nor built in; give a config.json or "
                        "one of %s",
                        Printable(model), absl::StrJoin(ModelPresets(), ", ")));
  }
  if (std::filesystem::is_directory(path, error)) path /= "config.json";
  QUIRE_ASSIGN_OR_RETURN(const std::string text, ReadTextFile(path, kMaxConfigBytes));
  return ParseModelConfig(text, model, options);
}

}  // namespace quire
